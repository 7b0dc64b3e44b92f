"""The public ops. Weight norm is `g * v / |v|`, with one norm and one gain a filter."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from . import checks, reference
from .autograd.head import critic_head, generator_head
from .checks import Ints
from .dispatch import is_traced, run_layers
from .layout import image_size, looks_planar
from .plan.geometry import Geometry, conv_geometry, same_padding
from .specs import Bound, CriticTerms, Layer, Norm

__all__ = ["critic_loss", "generator_loss", "wn_conv1d", "wn_conv2d", "wn_linear"]


def wn_conv2d(
    x: Tensor,
    v: Tensor,
    g: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    negative_slope: float | None = None,
) -> Tensor:
    """`F.leaky_relu(F.conv2d(x, g * v / |v|, bias, ...), negative_slope)`; None: no activation."""
    return _wn_conv(2, x, v, g, bias, stride, padding, dilation, groups, negative_slope)


def wn_conv1d(
    x: Tensor,
    v: Tensor,
    g: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    negative_slope: float | None = None,
) -> Tensor:
    """`F.leaky_relu(F.conv1d(x, g * v / |v|, bias, ...), negative_slope)`; None: no activation."""
    return _wn_conv(1, x, v, g, bias, stride, padding, dilation, groups, negative_slope)


def wn_linear(
    x: Tensor,
    v: Tensor,
    g: Tensor,
    bias: Tensor | None = None,
    negative_slope: float | None = None,
) -> Tensor:
    """`F.leaky_relu(F.linear(x, g * v / |v|, bias), negative_slope)`; None: no activation."""
    checks.values("x", x)
    checks.parameters(v, g, bias, dimensions=2)
    outputs, inputs = v.shape
    if bias is not None and bias.shape in ((), (1,)):  # which `F.linear` broadcasts
        bias = bias.expand(outputs)
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"x must end in {inputs} features, but has shape {tuple(x.shape)}")
    layer = Layer(
        Geometry(inputs, outputs, is_linear=True), checks.slope(negative_slope), v, g, bias
    )
    y = run_layers(x.reshape(-1, inputs, 1, 1), [layer], planar_output=True)
    return y.view(*x.shape[:-1], outputs)


def critic_loss(
    real_scores: Tensor,
    fake_scores: Tensor,
    r1: Tensor | None = None,
    *,
    bound: Bound = "linear",
    gamma: float = 0.5,
    multiplier: Tensor | float | None = None,
    dv_weight: float = 1.0,
    r1_weight: float = 1.0,
    norm: Norm = "rms",
) -> CriticTerms:
    """The critic's loss and its terms, from raw scores and each real sample's R1.

    Every element of the scores counts as one score. `multiplier` defaults to the bound's own.
    """
    objective = checks.objective(bound, gamma, dv_weight, r1_weight, norm)
    checks.scores("real_scores", real_scores)
    checks.scores("fake_scores", fake_scores)
    checks.same_device("fake_scores", fake_scores, "real_scores", real_scores)
    checks.same_dtype("fake_scores", fake_scores, "real_scores", real_scores)
    if r1 is not None:
        checks.scores("r1", r1)
        checks.same_device("r1", r1, "real_scores", real_scores)
        if r1.ndim > 1:
            raise ValueError(f"r1 must hold one value a sample, but has shape {tuple(r1.shape)}")
    if isinstance(multiplier, Tensor):
        checks.same_device("multiplier", multiplier, "real_scores", real_scores)
        if multiplier.ndim or multiplier.requires_grad:
            raise ValueError("multiplier must be a number, or a 0-d tensor without requires_grad")
    else:
        multiplier = checks.multiplier(multiplier, bound)
    head = reference.critic_loss if is_traced() else critic_head
    return head(real_scores, fake_scores, r1, multiplier, objective)


def generator_loss(fake_scores: Tensor, *, bound: Bound = "linear") -> Tensor:
    """`-bound(fake_scores).mean()`."""
    checks.one_of("bound", bound, checks.BOUNDS)
    checks.scores("fake_scores", fake_scores)
    return (reference.generator_loss if is_traced() else generator_head)(fake_scores, bound)


def _wn_conv(
    axes: int,
    x: Tensor,
    v: Tensor,
    g: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    negative_slope: float | None,
) -> Tensor:
    checks.values("x", x)
    checks.parameters(v, g, bias, dimensions=axes + 2)
    if x.ndim not in (axes + 1, axes + 2):
        raise ValueError(
            f"x must have {axes + 2} dimensions ({axes + 1} unbatched), not shape {tuple(x.shape)}"
        )
    stride = checks.per_axis("stride", stride, axes, least=1)
    dilation = checks.per_axis("dilation", dilation, axes, least=1)
    padding = checks.padding(padding, stride)
    groups = checks.groups(groups, len(v), "v's number of filters")

    images = x if x.ndim == axes + 2 else x.unsqueeze(0)
    images = images if axes == 2 else images.unsqueeze(2)
    planar = axes == 1 or looks_planar(images)
    if isinstance(padding, str):
        padding, extra = same_padding(v.shape[2:], dilation)
        images = _pad_ends(images, extra)
    geometry = conv_geometry(v.shape, stride, padding, dilation, groups)
    checks.conv_input(images.shape[1], image_size(images), geometry)

    y = run_layers(images, [Layer(geometry, checks.slope(negative_slope), v, g, bias)], planar)
    y = y if axes == 2 else y.squeeze(2)
    return y if x.ndim == axes + 2 else y.squeeze(0)


def _pad_ends(images: Tensor, extra: Sequence[int]) -> Tensor:
    if not any(extra):
        return images
    return F.pad(images, [side for amount in reversed(extra) for side in (0, amount)])

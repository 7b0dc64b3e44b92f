"""The public ops. Weight norm is `g * v / |v|`, with one norm and one gain a filter."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import checks, reference
from .autograd.head import critic_head, generator_head
from .checks import Ints
from .dispatch import is_traced, run_plan, traced_layer
from .layout import as_images, from_images, looks_planar
from .plan.geometry import Geometry, conv_geometry, same_padding
from .plan.plans import Output, Plan, plan_of
from .plan.steps import ConvStep
from .specs import Bound, CriticTerms, Layer, Norm

__all__ = [
    "critic_loss",
    "generator_loss",
    "wn_conv1d",
    "wn_conv2d",
    "wn_conv3d",
    "wn_conv_transpose1d",
    "wn_conv_transpose2d",
    "wn_linear",
]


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
    return _wn_conv(2, x, v, g, bias, stride, padding, dilation, groups, None, negative_slope)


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
    return _wn_conv(1, x, v, g, bias, stride, padding, dilation, groups, None, negative_slope)


def wn_conv3d(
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
    """`F.leaky_relu(F.conv3d(x, g * v / |v|, bias, ...), negative_slope)`; None: no activation."""
    return _wn_conv(3, x, v, g, bias, stride, padding, dilation, groups, None, negative_slope)


def wn_conv_transpose2d(
    x: Tensor,
    v: Tensor,
    g: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    negative_slope: float | None = None,
) -> Tensor:
    """`wn_conv2d` for `F.conv_transpose2d`. As in torch, each input channel has a norm."""
    options = stride, padding, dilation, groups, (output_padding,), negative_slope
    return _wn_conv(2, x, v, g, bias, *options)


def wn_conv_transpose1d(
    x: Tensor,
    v: Tensor,
    g: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    negative_slope: float | None = None,
) -> Tensor:
    """`wn_conv1d` for `F.conv_transpose1d`. As in torch, each input channel has a norm."""
    options = stride, padding, dilation, groups, (output_padding,), negative_slope
    return _wn_conv(1, x, v, g, bias, *options)


def wn_linear(
    x: Tensor,
    v: Tensor,
    g: Tensor,
    bias: Tensor | None = None,
    negative_slope: float | None = None,
) -> Tensor:
    """`F.leaky_relu(F.linear(x, g * v / |v|, bias), negative_slope)`; None: no activation."""
    checks.float_tensor("x", x)
    checks.parameters(v, g, bias)
    layer = _described(0, v, g, bias, (negative_slope,))
    inputs, outputs = layer.step.geometry[:2]
    if bias is not None and bias.shape in ((), (1,)):  # which `F.linear` broadcasts
        bias = bias.expand(outputs)
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"x must end in {inputs} features, but has shape {tuple(x.shape)}")
    if x.ndim == 2:
        return _run(layer, x, v, g, bias, True)
    checks.values("x", x)
    return _run(layer, x.reshape(-1, inputs), v, g, bias, True).view(*x.shape[:-1], outputs)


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


class _Described(NamedTuple):
    """A layer whose arguments have been checked."""

    step: ConvStep
    end_padding: tuple[int, ...]  # what padding="same" needs on top, if anything
    plan: Plan | None = None  # outside traces


def _checked(axes: int, v: torch.Size, g: torch.Size, biased: bool, *options: Any) -> _Described:
    checks.filter_shapes(v, g, axes + 2)
    slope = checks.slope(options[-1])
    if axes == 0:
        return _Described(ConvStep(Geometry(v[1], v[0], is_linear=True), slope, True, biased), ())
    (stride, padding, dilation, groups), extra = _conv_options(v, *options[:4])
    output_padding = None
    if options[4] is not None:
        output_padding = checks.output_padding(options[4][0], options[1], stride, dilation)
    geometry = conv_geometry(v, stride, padding, dilation, groups)
    return _Described(ConvStep(geometry, slope, True, biased, output_padding), extra)


def _conv_options(
    v: torch.Size, stride: Ints, padding: Ints | str, dilation: Ints, groups: int
) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """The four by axis, and a `_Described.end_padding`."""
    stride = checks.per_axis("stride", stride, len(v) - 2, least=1)
    dilation = checks.per_axis("dilation", dilation, len(v) - 2, least=1)
    padding = checks.padding(padding, stride)
    groups = checks.groups(groups, v[0], "v's number of filters")
    extra: tuple[int, ...] = ()
    if isinstance(padding, str):
        padding, extra = same_padding(v[2:], dilation)
    return (stride, padding, dilation, groups), extra if any(extra) else ()


@lru_cache(1024, typed=True)
def _planned(axes: int, *arguments: Any) -> _Described:
    layer = _checked(axes, *arguments)
    output = Output(0, axes + 2, None if axes > 1 else True)
    return layer._replace(plan=plan_of((layer.step,), (output,)))


def _described(
    axes: int, v: Tensor, g: Tensor, bias: Tensor | None, options: tuple[Any, ...]
) -> _Described:
    arguments: Any = axes, v.shape, g.shape, bias is not None, *options
    if is_traced():
        return _checked(*arguments)
    try:
        return _planned(*arguments)
    except TypeError:  # a list, a symbolic size, or a fault that is found again
        return _planned.__wrapped__(*arguments)


def _run(
    layer: _Described, x: Tensor, v: Tensor, g: Tensor, bias: Tensor | None, planar: bool | None
) -> Tensor:
    if layer.plan is not None:
        return run_plan(layer.plan, x, (v, g) if bias is None else (v, g, bias))[0]
    images, (geometry, slope, *_) = as_images(x), layer.step
    if geometry.frames:
        stride, padding, dilation = geometry.options
        weight = reference.weight_norm(v, g)
        y = F.conv3d(x, weight, bias, stride, padding, dilation, geometry.groups)
        return reference.activated(y, slope)
    planar = looks_planar(images) if planar is None else planar
    return from_images(
        traced_layer(images, layer.step, Layer(geometry, slope, v, g, bias), planar), x.ndim
    )


def _wn_conv(
    axes: int, x: Tensor, v: Tensor, g: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    checks.float_tensor("x", x)
    checks.parameters(v, g, bias)
    layer, planar = _described(axes, v, g, bias, options), None if axes > 1 else True
    if x.ndim == axes + 2 and not layer.end_padding:
        return _run(layer, x, v, g, bias, planar)
    checks.values("x", x)
    y = _run(layer, _pad_ends(_batched(x, axes), layer.end_padding), v, g, bias, planar)
    return y if x.ndim == axes + 2 else y.squeeze(0)


def _batched(x: Tensor, axes: int) -> Tensor:
    if x.ndim not in (axes + 1, axes + 2):
        raise ValueError(
            f"x must have {axes + 2} dimensions ({axes + 1} unbatched), not shape {tuple(x.shape)}"
        )
    return x if x.ndim == axes + 2 else x.unsqueeze(0)


def _pad_ends(images: Tensor, extra: Sequence[int]) -> Tensor:
    if not any(extra):
        return images
    return F.pad(images, [side for amount in reversed(extra) for side in (0, amount)])

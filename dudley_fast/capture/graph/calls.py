"""What a rewritten graph calls. `unit` is None unless the closed form is being taken."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...autograd.linearised import Rectify, constant_term
from ...dispatch import run_layers
from ...plan.geometry import Geometry, conv_geometry
from ...specs import Layer


def geometry_of(v: Tensor, options: Any) -> Geometry:
    if v.ndim == 2:
        return Geometry(v.shape[1], v.shape[0], is_linear=True)
    return conv_geometry(v.shape, *options)


def as_layer(v: Tensor, g: Tensor | None, bias: Tensor | None, options: Any, slope: Any) -> Layer:
    if bias is not None and (bias.ndim != 1 or not bias.is_contiguous()):
        bias = bias.flatten().contiguous()
    return Layer(geometry_of(v, options), slope, v, g, bias)


def fused(
    x: Tensor,
    unit: Tensor | None,
    links: Sequence[Any],
    planar: bool,
    escapes: bool,
    from_outside: bool,
) -> Tensor:
    images = x if x.ndim == 4 else x.unsqueeze(2) if x.ndim == 3 else x[:, :, None, None]
    y = run_layers(images, [as_layer(*link) for link in links], planar, escapes, unit, from_outside)
    return y if x.ndim == 4 else y.squeeze(2) if x.ndim == 3 else y.flatten(1)


def rectified(
    x: Tensor, unit: Tensor | None, slope: float, in_place: bool, escapes: bool
) -> Tensor:
    if unit is None:
        return F.leaky_relu(x, slope, in_place) if slope else F.relu(x, in_place)
    y: Tensor = Rectify.apply(x, slope, escapes)
    return y


def clamped(x: Tensor, unit: Tensor | None, name: str, bounds: Sequence[float | None]) -> Tensor:
    clamp = getattr(F, name, None) or getattr(torch, name)
    y: Tensor = clamp(x, *bounds)
    if unit is None:
        return y
    # torch decides which way a value on a bound counts.
    (passed,) = torch.autograd.grad(y, x, torch.ones_like(y))
    return torch.where(passed != 0, x, constant_term(y.detach(), x, unit))


def biased(y: Tensor, unit: Tensor | None, bias: Tensor, later_axes: int) -> Tensor:
    term: Any = constant_term(bias.to(y.dtype).view((*bias.shape, *[1] * later_axes)), y, unit)
    total: Tensor = y + term.expand_as(y)  # a bias that is too long must raise, not widen `y`
    return total

"""What a rewritten graph calls. `unit` is None unless the closed form is being taken."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from ... import reference
from ...autograd.linearised import Rectify, by_row, constant_term
from ...plan.geometry import Geometry, conv_geometry
from ...plan.plans import Output, Plan, plan_of
from ...plan.resampling import Axis, Resampling
from ...plan.steps import ConvStep, Gains


def step_of(v: Tensor, options: Any, slope: float | None, normed: bool, biased: bool) -> ConvStep:
    """`options` are a `Link`'s."""
    if v.ndim == 2:
        return ConvStep(Geometry(v.shape[1], v.shape[0], is_linear=True), slope, normed, biased)
    output_padding: Any = (0, *options[4])[-2:] if options[4:] else None
    return ConvStep(conv_geometry(v.shape, *options[:4]), slope, normed, biased, output_padding)


def planned(
    layers: Sequence[Any], outputs: Sequence[Any], from_outside: bool, source_slope: Any
) -> Plan:
    """Called at capture, unless a weight's shape or a conv's options vary between calls."""
    steps = []
    for v, options, covers, slope, normed, biased, residual, shortcut, blur, *gains in layers:
        step = step_of(v, options, slope, normed, biased)
        step = step._replace(residual=residual, shortcut=shortcut, gains=Gains(*gains))
        if blur is not None:
            step = step._replace(blur=Resampling(Axis(*blur[0]), Axis(*blur[1]), blur[2]))
        if covers is not None:
            sides = dict(zip(("in_channels", "kernel_h", "kernel_w"), covers, strict=True))
            step = step._replace(geometry=step.geometry._replace(**sides))
        steps.append(step)
    return plan_of(tuple(steps), tuple(starmap(Output, outputs)), from_outside, source_slope)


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
    slopes: Any = y.grad_fn  # torch decides which way a value on a bound counts
    with torch.no_grad():
        passed = slopes(torch.ones_like(y))
    result: Tensor = Clamped.apply(x, by_row(unit, x), y.detach(), passed)
    return result


class Clamped(Function):
    """`y`, as x where that has `passed`, and elsewhere as a constant times the unit."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, unit: Tensor, y: Tensor, passed: Tensor) -> Tensor:
        constants = torch.addcmul(y, y, passed, value=-1).nan_to_num_(0.0, 0.0, 0.0)
        ctx.factors, ctx.unit_dtype = (passed, constants), unit.dtype
        ctx.set_materialize_grads(False)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        factors, ctx.factors = ctx.factors, None  # as in `OpenStack`, it counts once
        if factors is None or dy is None:
            return None, None, None, None
        passed, constants = factors
        d_unit = (
            (dy * constants).reshape(len(dy) if dy.ndim else 1, -1).sum(1, dtype=ctx.unit_dtype)
        )
        return reference.gated(dy, passed, 0), d_unit, None, None


def biased(y: Tensor, unit: Tensor | None, bias: Tensor, later_axes: int) -> Tensor:
    term: Any = constant_term(bias.to(y.dtype).view((*bias.shape, *[1] * later_axes)), y, unit)
    total: Tensor = y + term.expand_as(y)  # a bias that is too long must raise, not widen `y`
    return total

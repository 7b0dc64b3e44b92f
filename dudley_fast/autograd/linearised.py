"""The four passes of `r1.py` for a piecewise linear network of any shape.

Multiply every additive constant by `unit`, a one for each sample. The score h is then homogeneous
in (x, unit), so by Euler's theorem, and for as long as no mask flips,

    h = <g, x> + s,    where g = dh/dx and s = dh/d(unit).

So h's gradients may be sent back through g and s, where those of any penalty on g go too. That one
trip through the backward graph is the tangent pass with the weight gradients, and the forward graph
is never walked again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import reference
from ..layout import channels_last
from ..specs import Epilogue, Layer
from . import primitives
from .engine import (
    Grads,
    autocast_dtype,
    backward_pass,
    fuses_backward,
    wanted_grads,
    without_autocast,
)
from .loss_scale import LossScale
from .saved import for_tangent, restored, restored_stages, save, save_for_tangent
from .schedule import (
    Plan,
    Stage,
    flat_parameters,
    forward_pass,
    projected,
    tangent_pass,
    through,
    wanted_work,
    with_deltas,
)
from .stack import differentiate_stages, gated, plan_for, sites_and_weights


def linearised_call(
    network: Callable[..., Sequence[Any]], inputs: Sequence[Any], source: int
) -> tuple[Any, ...]:
    """The outputs of `network(unit, *inputs)`, which reads no tensor with a gradient but those.

    The first output must be homogeneous in input number `source`, and give each sample one score
    of its own. No other output may depend on that input.
    """
    x, operands = inputs[source], list(inputs)
    operands[source] = None
    scale = LossScale() if (autocast_dtype(x) or x.dtype) == torch.float16 else None
    if scale:
        operands = scale.around_inputs(operands)
    operands[source] = x.detach().requires_grad_()
    wide = torch.promote_types(x.dtype, torch.float32)
    unit = torch.ones(len(x), dtype=wide, device=x.device, requires_grad=True)
    h, *outputs = network(unit, *operands)
    g, s = torch.autograd.grad(
        h, (operands[source], unit), torch.ones_like(h), create_graph=True, allow_unused=True
    )
    if scale:
        g, s, *outputs = scale.around_outputs(g, s, outputs)
    return Linearised.apply(h.detach(), x, g, s), *outputs


def selected(scores: Tensor) -> Tensor:
    """Drops their gradient where they are 0. The closed form would multiply it by zeros."""
    return scores.masked_fill(scores == 0, 0)


def by_row(unit: Tensor, like: Tensor) -> Tensor:
    """`unit` for each row of `like`, of which a sample may have several."""
    rows = len(like) // len(unit) if like.ndim else 1
    return unit if rows == 1 else unit.repeat_interleave(rows)


def constant_term(value: Tensor | float, partner: Tensor, unit: Tensor | None) -> Tensor | float:
    """`value`, which is added or joined to `partner`, made homogeneous."""
    if unit is None or (isinstance(value, Tensor) and value.numel() == 0):
        return value
    factors = by_row(unit, partner).view(*partner.shape[:1], *[1] * (partner.ndim - 1))
    dtype = torch.result_type(partner, value)
    if not isinstance(value, Tensor):
        return (factors * value).to(dtype) if math.isfinite(value) else value
    # An infinite mask is its own multiple, and would meet the zero gradients of what it hides.
    return (value + (factors - 1) * value.nan_to_num(0.0, 0.0, 0.0)).to(dtype)


def selecting_amax(x: Tensor, unit: Tensor | None, dims: Any, keepdim: bool) -> Tensor:
    """torch's own multiplies the losers' tangents by 0, and a masked one's is infinite."""
    if unit is not None:
        x = torch.where(x < x.detach().amax(dims, keepdim=True), -torch.inf, x)
    return x.amax(dims, keepdim)


def open_stack(
    x: Tensor, unit: Tensor, layers: Sequence[Layer], planar_output: bool, escapes: bool
) -> Tensor:
    """`stack`, inside a network that `linearised_call` runs."""
    plan = plan_for(x, layers, planar_output, escapes)
    y: Tensor = OpenStack.apply(plan, layers, x, by_row(unit, x))
    return y


def stock_open_stack(x: Tensor, unit: Tensor, layers: Sequence[Layer]) -> Tensor:
    """`open_stack`, for tensors that no kernel can read."""
    for layer in layers:
        x = reference.stack(x, [layer._replace(slope=None, bias=None)])
        if layer.bias is not None:
            x = x + constant_term(layer.bias.to(x.dtype)[:, None, None], x, unit)
        if layer.slope is not None:
            x = Rectify.apply(x, layer.slope, True)
    return x


class Linearised(Function):
    """Has the value of `scores`, and the derivatives of <g, x> + s."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, x: Tensor, g: Tensor, s: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        save(ctx, x, g, s)
        return scores.clone()

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_scores: Tensor | None) -> Grads:
        if d_scores is None:
            return None, None, None, None
        x, g, s = restored(ctx)
        _, want_x, want_g, want_s = wanted_grads(ctx, (d_scores, x, g, s))
        c = d_scores.reshape(-1, *[1] * (x.ndim - 1))
        return (
            None,
            g * c if want_x else None,
            x * c if want_g else None,
            c.reshape(-1) if want_s else None,
        )


class OpenStack(Function):
    """Its backward pass counts once. After that, only zeros can reach the forward graph."""

    @staticmethod
    @without_autocast
    def forward(ctx: Any, plan: Plan, layers: Sequence[Layer], x: Tensor, unit: Tensor) -> Tensor:
        y, ctx.stages = forward_pass(
            plan, layers, x, keep_masks=True, keep_inputs=False, tangent_follows=True
        )
        ctx.plan, ctx.unit_dtype = plan, unit.dtype
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    @backward_pass
    def backward(ctx: Any, dy: Tensor | None) -> Grads:
        stages, ctx.stages = ctx.stages, None
        if stages is None or dy is None:
            return None, None, None, None
        parameters = flat_parameters([stage.layer for stage in stages])
        return None, None, *Slopes.apply(ctx.plan, stages, ctx.unit_dtype, dy, *parameters)


class Slopes(Function):
    """A stack's share of g and of s. Only the derivatives of s matter, so its value is left 0."""

    @staticmethod
    @without_autocast
    def forward(
        ctx: Any,
        plan: Plan,
        stages: Sequence[Stage],
        unit_dtype: torch.dtype,
        dy: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        stages = with_deltas(plan.backend, stages, dy)
        first = stages[0]
        assert first.kept is not None
        dx = through(plan.backend, first, first.kept, Epilogue(planar=plan.planar_input))
        ctx.plan = plan
        # dy itself is needed only for its history, at orders past the second.
        save_for_tangent(ctx, stages, dy)
        return dx, dy.new_zeros(len(dy), dtype=unit_dtype)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, u: Tensor, c: Tensor) -> Grads:
        plan: Plan = ctx.plan
        stages, (dy,) = restored_stages(ctx)
        if not fuses_backward(ctx):

            def slopes(dy: Tensor, *parameters: Tensor | None) -> tuple[Tensor, Tensor]:
                pairs = zip(stages, plan.layers(parameters), strict=True)
                return recorded_slopes(plan, [s._replace(layer=layer) for s, layer in pairs], dy)

            return None, None, None, *differentiate_stages(ctx, slopes, dy, stages, (u, c))
        want_dy, wanted = wanted_work(ctx, dy, stages)
        ready = for_tangent(ctx, stages, wanted)
        layers = [stage.layer for stage in stages]
        u, partials = tangent_pass(
            plan.backend, ready, u, c.contiguous(), wanted, to_the_end=want_dy
        )
        return None, None, None, u if want_dy else None, *projected(plan.backend, layers, partials)


def recorded_slopes(plan: Plan, stages: Sequence[Stage], dy: Tensor) -> tuple[Tensor, Tensor]:
    s = reference.widened(dy.new_zeros(len(dy)))
    for stage, site, weight in reversed(
        [*zip(stages, *sites_and_weights(plan, stages), strict=True)]
    ):
        dy = gated(plan.backend, stage, channels_last(dy))
        if stage.layer.bias is not None:
            s = s + (reference.widened(dy).sum((2, 3)) * stage.layer.bias).sum(1)
        dy = primitives.input_grad(dy, weight, site, stage.filters)
    return dy, s


class Rectify(Function):
    """LeakyReLU. torch's own would send zeros down the forward graph in a double backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: float, escapes: bool) -> Tensor:
        y = reference.activated(x, slope)
        ctx.slope, ctx.signs = slope, reference.passes(y, slope) if escapes else y.detach()
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    @backward_pass
    def backward(ctx: Any, dy: Tensor | None) -> Grads:
        signs, ctx.signs = ctx.signs, None
        if signs is None or dy is None:
            return None, None, None
        return reference.gated(dy, signs, ctx.slope), None, None

"""The four passes of `whole_chain.py` for a piecewise linear network of any shape.

Multiply every additive constant by `unit`, a one for each sample. The score h is then homogeneous
in (x, unit), so by Euler's theorem, and for as long as no mask flips,

    h = <g, x> + s,    where g = dh/dx and s = dh/d(unit).

So h's gradients may be sent back through g and s, where those of any penalty on g go too. That one
trip through the backward graph is the tangent pass with the weight gradients, and the forward graph
is never walked again.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, reference
from ..binding import Binding
from ..layout import as_images
from ..plan.plans import Plan
from .engine import Grads, autocast_dtype, backward_pass, wanted_grads, without_autocast
from .input_gradient import recorded_input_gradient
from .loss_scale import LossScale
from .operands import layers_of
from .passes import Passes
from .saved import Parameters, restored, save
from .walking import stock_blur, walked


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


def stock_open_results(
    plan: Plan, images: Tensor, parameters: Sequence[Tensor], unit: Tensor
) -> list[Tensor]:
    """Those of an `OpenStack`'s steps, for tensors that no kernel can read."""
    layers = list(map(reference.with_gains_applied, layers_of(plan, parameters)))

    def affine(k: int, x: Tensor) -> Tensor:
        linear, bias = layers[k]._replace(slope=None, bias=None), layers[k].bias
        z = reference.step(x, linear, plan.steps[k].output_padding)
        return z if bias is None else z + constant_term(bias.to(z.dtype)[:, None, None], z, unit)

    def activated(k: int, z: Tensor) -> Tensor:
        return z if plan.slopes[k] is None else Rectify.apply(z, plan.slopes[k], True)

    return walked(plan, images, partial(stock_blur, plan, parameters), affine, activated)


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


class OpenForward:
    """The pass of `OpenStack.forward`. It saves the first three trees of `stack.Forward`."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def __call__(self, x: Tensor, *parameters: Tensor) -> tuple[Any, list[Any]]:
        passes, layers = self.passes, layers_of(self.passes.plan, parameters)
        prepared = passes.for_tangent(layers, passes.filters(parameters, source_learns=False))
        outputs, masks, _ = passes.forward(layers, prepared[0], as_images(x), True, False)
        return outputs, [prepared, passes.plain_weights(parameters, prepared[0]), masks]


class OpenStack(Function):
    """`Stack`, inside a network that `linearised_call` runs.

    Its backward pass counts once. After that, only zeros can reach the forward graph.
    """

    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, binding: Binding, parameters: Sequence[Tensor], x: Tensor, unit: Tensor
    ) -> Any:
        outputs, ctx.saved = binding.run(x, *parameters)
        ctx.passes, ctx.unit_dtype = binding.work.passes, unit.dtype
        ctx.parameters = Parameters(ctx.passes.plan, parameters)
        ctx.set_materialize_grads(False)
        # Aliases, because a mask may be an output, which would then keep its own node alive.
        return tuple([output.detach() for output in outputs])

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *dys: Tensor | None) -> Grads:
        saved, ctx.saved = ctx.saved, None
        if saved is None or all(dy is None for dy in dys):
            return None, None, None, None
        return None, None, *recorded_input_gradient(ctx, saved, dys, ctx.unit_dtype)


apply_open_stack = _torch.direct_apply(OpenStack)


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

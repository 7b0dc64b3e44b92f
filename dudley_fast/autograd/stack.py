"""A plan as one Function. A single layer is a plan of one step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch
from ..binding import Binding, Saved
from ..layout import as_images
from ..plan.steps import SOURCE
from .engine import Grads, will_use, without_autocast
from .features import Features
from .input_gradient import recorded_input_gradient
from .passes import Passes, Tensors, layers_of
from .recorded import recorded_backward, stock_backward
from .saved import Parameters, bound_backward, keep, recalled
from .sharding import lasting


class SharedWeights:
    """For runs of the same steps on the same parameters, which nothing changes in between."""

    def __init__(self) -> None:
        self.prepared: dict[object, Saved] = {}


class Forward:
    """The pass of `Stack.forward`, on x, the parameters, and any filters that are `given`.

    It saves the filters with their biases, the plain weights, the masks, and x with the inputs.
    """

    def __init__(
        self,
        passes: Passes,
        source_learns: bool | None,
        shares: bool = False,
        given: Saved | None = None,
    ) -> None:
        self.passes, self.shares, self.given = passes, shares, given and given.layouts
        # Shared filters serve inputs that are yet to come.
        self.source_learns = source_learns if source_learns is None else source_learns or shares

    def __call__(self, x: Tensor, *tensors: Tensor) -> tuple[Any, list[Any]]:
        passes, plan, records = self.passes, self.passes.plan, self.source_learns is not None
        layers, trees = layers_of(plan, tensors), list[Any]()
        if self.given:
            ((filters, _),) = Saved(self.given, tensors[plan.operand_count :]).trees()
        else:
            filters = passes.filters(layers, self.source_learns)
            trees += [(filters, ())] if records or self.shares else []
        images = as_images(x)
        outputs, masks, inputs = passes.forward(layers, filters, images, records, records)
        if records:
            inputs = [None if each is images else each for each in inputs]  # x is saved once
            trees += [tensors[at] for at in plan.plain_weight_places], masks, (x, inputs)
        return outputs, trees


def backward(
    passes: Passes,
    want_x: bool,
    wanted: Sequence[int],
    dys: Tensors,
    norms: Sequence[Tensor],
    prepared: Any,
    plain_weights: Sequence[Tensor],
    masks: Tensors,
    operands: Any,
) -> tuple[Any, list[Any]]:
    (filters, _), (x, inputs) = prepared, operands
    partials, for_source = {}, {}
    for k, delta in passes.deltas(filters, masks, dys, 0 if want_x else min(wanted)):
        if k in wanted:
            partials[k] = passes.weight_grad(
                k, as_images(x) if inputs[k] is None else inputs[k], delta, with_bias=True
            )
        if k == 0 or passes.plan.steps[k].residual == SOURCE:
            for_source[k] = delta
    dx = passes.source_grad(filters, masks, for_source) if want_x else None
    return (dx, *passes.parameter_grads(wanted, partials, norms, plain_weights)), []


class Stack(Function):
    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, call: tuple[Binding, SharedWeights | None, Any], *operands: Tensor
    ) -> Any:
        """`call` is a `Forward`'s binding, and any shared filters with their key."""
        binding, weights, key = call
        if weights is not None and (given := weights.prepared.get(key)):
            outputs, saved = binding.run(*operands, *given.tensors)
            saved = given.joined(saved)
        else:
            outputs, saved = binding.run(*operands)
            if weights is not None:
                weights.prepared[key] = saved.first(1)
        if binding.work.source_learns is not None:
            ctx.passes = binding.work.passes
            ctx.parameters = Parameters(ctx.passes.plan, operands[1:])
            ctx.features = Features(ctx.passes.plan, outputs) if len(outputs) > 1 else None
            keep(ctx, saved)
        return outputs

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *dys: Tensor | None) -> Grads:
        passes, edges = ctx.passes, ctx.next_functions
        want_x, wanted = will_use(edges[0]), passes.wanted_steps(edges[1:])
        watched = ctx.features and ctx.features.watched()
        if not (want_x or wanted or watched) or not [dy for dy in dys if dy is not None]:
            return (None,) * (1 + len(edges))
        saved = recalled(ctx)
        if not (torch.is_grad_enabled() or watched):
            options, norms = (passes, want_x, wanted), ctx.parameters.norms(wanted)
            if outcome := bound_backward(ctx, backward, options, dys, saved, norms):
                return None, *outcome[0]
            return None, *stock_backward(ctx, saved, dys)
        saved = lasting(ctx, saved) if torch.is_grad_enabled() else saved
        if wanted or watched:
            return None, *recorded_backward(ctx, saved, dys, want_x, wanted)
        if (dx := recorded_input_gradient(ctx, saved.first(3), dys)) is None:
            return None, *stock_backward(ctx, saved, dys)
        return None, dx, *[None] * (len(edges) - 1)


apply_stack = _torch.direct_apply(Stack)
_torch.offer_tensor_hooks(Stack, lambda ctx, y: ctx.features and ctx.features.takes_hooks_of(y))

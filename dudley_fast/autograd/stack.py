"""A plan as one Function. A single layer is a plan of one step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch
from ..binding import NOTHING_SAVED, Binding, Saved
from ..layout import as_images
from ..specs import Pair
from .engine import Grads, added, will_use, without_autocast
from .features import Features
from .input_gradient import recorded_input_gradient
from .norm_sums import norm_before
from .operands import layers_of
from .passes import Passes, Tensors
from .preparing import SharedWeights
from .projecting import parameter_grads, zero_the_biases
from .recorded import recorded_backward, stock_backward
from .saved import Parameters, bound_backward, keep, recalled
from .sharding import lasting
from .siblings import earlier_call_follows, find_earlier_call, left_by_later_call, summed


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
            filters = passes.filters(tensors, self.source_learns)
            trees += [(filters, ())] if records or self.shares else []
        images = as_images(x)
        outputs, masks, inputs = passes.forward(layers, filters, images, records, records)
        if records:
            inputs = [None if each is images else each for each in inputs]  # x is saved once
            trees += passes.plain_weights(tensors, filters), masks, (x, inputs)
        return outputs, trees


def by_step(pairs: Sequence[Pair | None]) -> dict[int, Pair]:
    return {k: pair for k, pair in enumerate(pairs) if pair is not None}


def backward(
    passes: Passes,
    want_x: bool,
    wanted: Sequence[int],
    leaves_pairs: bool,
    dys: Tensors,
    sources: Sequence[Tensor],
    prepared: Any,
    plain_weights: Sequence[Tensor],
    masks: Tensors,
    operands: Any,
    of_tangent: Sequence[Pair | None],
    of_sibling: Sequence[Pair | None],
    norm: Any,
) -> tuple[Any, list[Any]]:
    """One that `leaves_pairs` saves those of the joint steps, in place of their gradients."""
    (filters, _), (x, inputs) = prepared, operands
    partials, for_source, left = {}, {}, list[Pair | None]([None] * len(inputs))
    tangents, siblings = by_step(of_tangent), by_step(of_sibling)
    has_gradients, lowest = any(dy is not None for dy in dys), 0 if want_x else min(wanted)
    for k, delta in passes.deltas(filters, masks, dys, lowest) if has_gradients else ():
        if k in wanted:
            own = as_images(x) if inputs[k] is None else inputs[k], delta
            if leaves_pairs and k in passes.joint_steps:
                left[k] = own
            else:
                also, sibling = tangents.pop(k, None), siblings.pop(k, None)
                partials[k] = passes.weight_grad(k, own, True, also=also, sibling=sibling)
        if k in passes.plan.source_readers:
            for_source[k] = delta
    dx, sums = passes.source_grad(filters, masks, for_source, norm) if want_x else (None, None)
    for k, pair in siblings.items():
        partials[k] = passes.weight_grad(k, pair, True, also=tangents.pop(k, None))
    partials |= {k: passes.weight_grad(k, pair, False) for k, pair in tangents.items()}
    grads = parameter_grads(passes, wanted, partials, sources, plain_weights)
    zero_the_biases(passes, grads, tangents, masks[: len(of_tangent)], x)
    return ((dx, *grads), sums), [left] if leaves_pairs else []


def fused_backward(
    ctx: Any,
    want_x: bool,
    wanted: Sequence[int],
    dys: Tensors,
    held: list[Saved],
    leaves_pairs: bool = False,
) -> Grads | None:
    """`held` has what the node saved, and the two handovers. It may be emptied."""
    options, sources = (ctx.passes, want_x, wanted, leaves_pairs), ctx.parameters.sources(wanted)
    offer, norm = norm_before(ctx) if want_x else (None, NOTHING_SAVED)
    held[3:] = [norm]
    outcome = bound_backward(ctx, backward, options, dys, held, sources)
    if outcome is None:
        return None
    (grads, sums), pairs = outcome
    if offer and grads[0] is not None:
        offer.leave(grads[0], sums)
    if leaves_pairs:
        ctx.to_earlier.leave(pairs)
    return tuple(grads)


def other_backward(
    ctx: Any, want_x: bool, wanted: Sequence[int], dys: Tensors, saved: Saved, watched: bool
) -> Grads:
    """Under `create_graph`, with a watched feature, or for gradients that no kernel can read."""
    if not (torch.is_grad_enabled() or watched):
        return stock_backward(ctx, saved, dys)
    saved = lasting(ctx, saved) if torch.is_grad_enabled() else saved
    if wanted or watched:
        return recorded_backward(ctx, saved, dys, want_x, wanted)
    if (dx := recorded_input_gradient(ctx, saved.first(3), dys)) is None:
        return stock_backward(ctx, saved, dys)
    return dx, *[None] * ctx.passes.plan.operand_count


class Stack(Function):
    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, call: tuple[Binding, SharedWeights | None, Any, Any], *operands: Tensor
    ) -> Any:
        """`call`: a `Forward`'s binding, any shared filters and their key, a list for sums."""
        binding, weights, key, sums = call
        if weights is not None and (given := weights.find(key, operands[0].dtype)):
            outputs, saved = binding.run(*operands, *given.tensors)
            saved = given.joined(saved)
        else:
            outputs, saved = binding.run(*operands)
            if weights is not None:
                weights.prepared[key] = saved.first(1)
        if binding.work.passes.gives_sums:
            outputs, sums[:] = outputs[:-1], outputs[-1:]
        if binding.work.source_learns is not None:
            ctx.passes, ctx.handover = binding.work.passes, None
            ctx.parameters = Parameters(ctx.passes.plan, operands[1:])
            ctx.features = Features(ctx.passes.plan, outputs) if len(outputs) > 1 else None
            keep(ctx, saved)
            find_earlier_call(ctx, operands[1])
        return outputs

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *dys: Tensor | None) -> Grads:
        passes, edges = ctx.passes, ctx.next_functions
        want_x, wanted = will_use(edges[0]), passes.wanted_steps(edges[1:])
        watched = bool(ctx.features and ctx.features.watched())
        of_sibling, later_grads = left_by_later_call(ctx)
        held = [(ctx.handover and ctx.handover.take()) or NOTHING_SAVED, of_sibling]
        owes = held[0] is not NOTHING_SAVED or of_sibling is not NOTHING_SAVED
        has_work = (want_x or wanted or watched) and [dy for dy in dys if dy is not None]
        grads: Grads = (None,) * len(edges)
        if has_work or owes:
            held.insert(0, recalled(ctx))
        if has_work and not (torch.is_grad_enabled() or watched):
            hands_on = bool(wanted) and earlier_call_follows(ctx)
            leaves_pairs = hands_on and not (owes or passes.sums_calls)
            if fused := fused_backward(ctx, want_x, wanted, dys, held, leaves_pairs):
                fused = summed(fused, later_grads)
                if not (hands_on and passes.sums_calls):
                    return None, *fused
                ctx.to_earlier.leave((None, *fused[1:]))
                return None, fused[0], *grads[1:]
        if has_work:
            grads = other_backward(ctx, want_x, wanted, dys, held[0], watched)
        if owes:
            grads = added(grads, fused_backward(ctx, False, wanted, [None] * len(dys), held))
        return None, *added(grads, later_grads)


apply_stack = _torch.direct_apply(Stack)
_torch.offer_tensor_hooks(Stack, lambda ctx, y: ctx.features and ctx.features.takes_hooks_of(y))

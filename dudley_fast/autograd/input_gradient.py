"""A plan's input gradient as a Function, whose backward pass is the tangent pass.

It serves every penalty on an input gradient: a user's own `autograd.grad(create_graph=True)`, the
general `scores_and_r1`, and the closed form of `linearised.py`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch
from ..binding import Saved
from ..layout import as_images
from ..specs import Pair
from .eager import leaves_to_eager
from .engine import Grads, spread, will_use, without_autocast
from .handover import Handover
from .norm_sums import norm_before
from .passes import Passes, Tensors
from .projecting import parameter_grads, zero_the_biases
from .recorded import differentiate_input_gradient
from .saved import bound_backward, keep, recalled_with_extras


def input_gradient(
    passes: Passes,
    unit_dtype: torch.dtype | None,
    dys: Tensors,
    sources: Any,
    prepared: Any,
    plain_weights: Any,
    masks: Tensors,
    norm: Any,
) -> tuple[Any, list[Any]]:
    filters, _ = prepared
    deltas = passes.all_deltas(filters, masks, dys)
    dx, sums = passes.source_grad(filters, masks, dict(enumerate(deltas)), norm)
    # Only the derivatives of the unit's gradient matter, so its value is left 0.
    results = (dx,) if unit_dtype is None else (dx, dx.new_zeros(len(dx), dtype=unit_dtype))
    return (results, sums), [deltas]


def tangent(
    passes: Passes,
    returned: Sequence[tuple[int, torch.Size]],
    wanted: Sequence[int],
    hands_over: bool,
    grads: Tensors,
    sources: Sequence[Tensor],
    prepared: Any,
    plain_weights: Sequence[Tensor],
    masks: Tensors,
    deltas: Sequence[Tensor],
) -> tuple[Any, list[Any]]:
    """`returned` are the steps whose gradients, of these shapes, want gradients in their turn.

    One that `hands_over` saves each weight gradient's pair, and computes none.
    """
    u, c = grads[0], grads[1].contiguous() if grads[1:] and grads[1] is not None else None
    assert u is not None
    shapes, reached = dict(returned), [k for k in wanted if k < len(deltas)]
    highest = max([0, *reached, *(k + 1 for k in shapes)])
    tangents, partials, pairs = [], {}, list[Pair | None]([None] * len(deltas))
    for k, result, entering in passes.tangents(prepared, masks, as_images(u), c, highest):
        if k - 1 in shapes:
            tangents.append(result.reshape(shapes[k - 1]).detach())
        if k in reached and hands_over:
            pairs[k] = entering, deltas[k]
        elif k in reached:
            partials[k] = passes.weight_grad(k, (entering, deltas[k]), c is not None, c)
    d_parameters = parameter_grads(passes, wanted, partials, sources, plain_weights)
    if c is None:
        zero_the_biases(passes, d_parameters, partials, masks[: len(deltas)], u)
    return (tangents, d_parameters), [pairs] if hands_over else []


def recorded_input_gradient(
    source: Any, saved: Saved, dys: Tensors, unit_dtype: torch.dtype | None = None
) -> Any:
    """For the backward pass of the Function `source`. None where no kernel can read `dys`.

    `saved` are its filters, plain weights and masks. With a `unit_dtype`, the result is a pair:
    the input's gradient, and that of the unit of `linearised.py`.
    """
    (offer, norm), options = norm_before(source), (source.passes, unit_dtype)
    with torch.no_grad():
        outcome = bound_backward(source, input_gradient, options, dys, saved.joined(norm))
    if outcome is None:
        return None
    (results, sums), deltas = outcome
    if offer:
        offer.leave(results[0], sums)
    start = len(saved.layouts[0].forms)
    parameters = source.parameters.with_plain(saved.tensors[start:])
    given = [dy for dy in dys if dy is not None]
    steps = [
        o.step for o, dy in zip(source.passes.plan.outputs, dys, strict=True) if dy is not None
    ]
    apply = apply_general if unit_dtype is None else apply_linearised
    handover = None
    # PyTorch's convs take a call for each pair anyway, so waiting would only hold memory.
    if unit_dtype is None and not leaves_to_eager(source.passes.backend, given[0]):
        handover = source.handover = source.handover or Handover(source)
    results = apply((source, saved, results, deltas, steps, handover), *given, *parameters)
    return results[0] if unit_dtype is None else results


class InputGradient(Function):
    @staticmethod
    def forward(ctx: Any, computed: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        """`operands` are the gradients that were given, and the parameters."""
        source, saved, results, deltas, ctx.steps, ctx.handover = computed
        ctx.passes, ctx.parameters = source.passes, source.parameters
        saved, dys = saved.joined(deltas), operands[: len(ctx.steps)]
        # The gradients themselves are needed only for their history, at orders past the second.
        keep(ctx, saved._replace(tensors=(*saved.tensors, *dys)))
        ctx.set_materialize_grads(len(results) > 1)
        outputs: tuple[Tensor, ...] = results
        return outputs

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        passes, edges, count = ctx.passes, ctx.next_functions, len(ctx.steps)
        if grads[0] is None:
            return (None,) * (1 + len(edges))
        saved, dys = recalled_with_extras(ctx)
        if not torch.is_grad_enabled():
            uses = list(map(will_use, edges[:count]))
            triples = zip(ctx.steps, dys, uses, strict=True)
            returned = tuple([(k, dy.shape) for k, dy, is_used in triples if is_used])
            wanted = passes.wanted_steps(edges[count:])
            hands_over = bool(wanted and ctx.handover and ctx.handover.is_open())
            options, sources = (
                (passes, returned, wanted, hands_over),
                ctx.parameters.sources(wanted),
            )
            if outcome := bound_backward(ctx, tangent, options, grads, saved, sources):
                (tangents, d_parameters), pairs = outcome
                if hands_over:
                    ctx.handover.leave(pairs)
                return None, *spread(tangents, uses), *d_parameters
        return None, *differentiate_input_gradient(ctx, saved, dys, grads)


class LinearisedGradient(InputGradient):
    """The same inside the closed form, where the unit's gradient is a second result."""


apply_general, apply_linearised = map(_torch.direct_apply, (InputGradient, LinearisedGradient))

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
from .engine import Grads, spread, will_use, without_autocast
from .passes import Passes, Tensors
from .recorded import differentiate_input_gradient
from .saved import bound_backward, keep, recalled_with_extras


def input_gradient(
    passes: Passes,
    unit_dtype: torch.dtype | None,
    dys: Tensors,
    norms: Any,
    prepared: Any,
    plain_weights: Any,
    masks: Tensors,
) -> tuple[Any, list[Any]]:
    filters, _ = prepared
    deltas = passes.all_deltas(filters, masks, dys)
    dx = passes.source_grad(filters, masks, dict(enumerate(deltas)))
    # Only the derivatives of the unit's gradient matter, so its value is left 0.
    results = (dx,) if unit_dtype is None else (dx, dx.new_zeros(len(dx), dtype=unit_dtype))
    return results, [deltas]


def tangent(
    passes: Passes,
    returned: Sequence[tuple[int, torch.Size]],
    wanted: Sequence[int],
    grads: Tensors,
    norms: Sequence[Tensor],
    prepared: Any,
    plain_weights: Sequence[Tensor],
    masks: Tensors,
    deltas: Sequence[Tensor],
) -> tuple[Any, list[Any]]:
    """`returned` are the steps whose gradients, of these shapes, want gradients in their turn."""
    u, c = grads[0], grads[1].contiguous() if grads[1:] and grads[1] is not None else None
    assert u is not None
    steps = [k for k, _ in returned]
    tangents, partials = passes.tangent(prepared, masks, deltas, as_images(u), c, wanted, steps)
    d_parameters = passes.parameter_grads(wanted, partials, norms, plain_weights)
    # A mask depends on the biases below it with zero derivative. Eager gives those zeros rather
    # than None in a penalty-only step, and optimisers and DDP tell the two apart.
    top_mask = max((k for k in range(len(deltas)) if masks[k] is not None), default=-1)
    for k in partials if c is None else ():
        if passes.plan.steps[k].biased and k <= top_mask:
            shape, dtype, _ = passes.marks[place := passes.plan.places[k].stop - 1]
            d_parameters[place] = u.new_zeros(shape, dtype=dtype)
    return ([tangents[k].reshape(shape).detach() for k, shape in returned], d_parameters), []


def recorded_input_gradient(
    source: Any, saved: Saved, dys: Tensors, unit_dtype: torch.dtype | None = None
) -> Any:
    """For the backward pass of the Function `source`. None where no kernel can read `dys`.

    `saved` are its filters, plain weights and masks. With a `unit_dtype`, the result is a pair:
    the input's gradient, and that of the unit of `linearised.py`.
    """
    with torch.no_grad():
        outcome = bound_backward(source, input_gradient, (source.passes, unit_dtype), dys, saved)
    if outcome is None:
        return None
    start = len(saved.layouts[0].forms)
    parameters = source.parameters.with_plain(saved.tensors[start:])
    given = [dy for dy in dys if dy is not None]
    steps = [
        o.step for o, dy in zip(source.passes.plan.outputs, dys, strict=True) if dy is not None
    ]
    apply = apply_general if unit_dtype is None else apply_linearised
    results = apply((source, saved, outcome, steps), *given, *parameters)
    return results[0] if unit_dtype is None else results


class InputGradient(Function):
    @staticmethod
    def forward(ctx: Any, computed: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        """`operands` are the gradients that were given, and the parameters."""
        source, saved, (results, deltas), ctx.steps = computed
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
            options, norms = (passes, returned, wanted), ctx.parameters.norms(wanted)
            if outcome := bound_backward(ctx, tangent, options, grads, saved, norms):
                tangents, d_parameters = outcome[0]
                return None, *spread(tangents, uses), *d_parameters
        return None, *differentiate_input_gradient(ctx, saved, dys, grads)


class LinearisedGradient(InputGradient):
    """The same inside the closed form, where the unit's gradient is a second result."""


apply_general, apply_linearised = map(_torch.direct_apply, (InputGradient, LinearisedGradient))

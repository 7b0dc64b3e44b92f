"""Scores and R1 of a critic that is one plan: the four passes in one Function.

    1. forward           the scores h, and the masks m
    2. input gradients   from dh = 1: each layer's delta, g = dh/dx, and q = |g|^2
    3. tangent           from u_0 = c x + 2 e g
    4. weight gradients  dW_l = wgrad(u_(l-1), delta_l),  db_l = sum(c delta_l)

where c = dL/dh and e = dL/dq, one number each a sample. The loss's own backward signal is
c delta_l, so passes 3 and 4 serve the loss and the penalty at once. `linearised.py` runs the same
passes for any graph. With no other op in between, q and u_0 take one launch each here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, reference
from ..binding import Binding
from ..layout import as_images, is_channels_last, memory_format
from ..specs import Epilogue, Pair
from .engine import Grads, added, will_use, without_autocast
from .operands import layers_of
from .passes import Partials, Passes, Tensors
from .projecting import parameter_grads
from .recorded import differentiate_plan
from .saved import Parameters, bound_backward, keep, opened, recalled
from .siblings import find_earlier_call, left_by_later_call, summed
from .stack import Forward, apply_stack, by_step


class ScoresWithR1:
    """Passes 1 and 2. Only the first `penalised` samples get an R1."""

    def __init__(self, passes: Passes, source_learns: bool | None, penalised: int) -> None:
        self.passes, self.source_learns, self.penalised = passes, source_learns, penalised

    def __call__(self, x: Tensor, *parameters: Tensor) -> tuple[Any, list[Any]]:
        passes, plan = self.passes, self.passes.plan
        layers, images = layers_of(plan, parameters), passes.backend.arrange(as_images(x))
        filters, biases = passes.filters(parameters, self.source_learns), None
        if self.source_learns is not None:
            filters, biases = passes.for_tangent(layers, filters)
        (scores,), masks, _ = passes.forward(layers, filters, images, True, False)
        deltas = passes.all_deltas(filters, masks, [torch.ones_like(scores)])
        all_steps, ending = dict(enumerate(deltas)), Epilogue(planar=not is_channels_last(images))
        g = passes.source_images_grad(filters, masks, all_steps, ending, self.penalised).values
        results = scores, passes.backend.squared_norms(g)
        plain_weights = passes.plain_weights(parameters, filters)
        saved = (filters, biases), plain_weights, masks, deltas, x, g
        return results, [] if self.source_learns is None else [saved]


def backward(
    passes: Passes,
    want_x: bool,
    wanted: Sequence[int],
    grads: Tensors,
    sources: Any,
    saved: Any,
    of_sibling: Sequence[Pair | None],
) -> tuple[Any, list[Any]]:
    """Passes 3 and 4."""
    (d_scores, d_r1), (prepared, plain_weights, masks, deltas, source, g) = grads, saved
    x, dx, partials = as_images(source), None, dict[int, Partials]()
    c = x.new_zeros(len(x)) if d_scores is None else d_scores.reshape(-1).contiguous()
    if want_x:  # R1 is piecewise constant in x, so it adds nothing
        slopes = g
        if len(g) < len(x):
            all_steps = dict(enumerate(deltas))
            slopes = passes.source_images_grad(prepared[0], masks, all_steps, Epilogue()).values
        dx = (slopes * c.view(-1, 1, 1, 1)).to(memory_format=memory_format(passes.planar_input))
        dx = dx.view(source.shape).detach()
    if wanted:
        e = reference.widened(g.new_zeros(len(g))) if d_r1 is None else d_r1.contiguous()
        siblings = by_step(of_sibling)
        like_g = x.contiguous(memory_format=memory_format(not is_channels_last(g)))
        seed = passes.backend.tangent_seed(like_g, g, c, e)
        for k, _, u in passes.tangents(prepared, masks, seed, c, max(wanted)):
            if k in wanted:
                partials[k] = passes.weight_grad(
                    k, (u, deltas[k]), True, c, sibling=siblings.get(k)
                )
    return (dx, *parameter_grads(passes, wanted, partials, sources, plain_weights)), []


class ScoresAndR1(Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, binding: Binding, *operands: Tensor) -> tuple[Tensor, Tensor]:
        (scores, r1), saved = binding.run(*operands)
        if saved.layouts:
            ctx.passes = binding.work.passes
            ctx.parameters = Parameters(ctx.passes.plan, operands[1:])
            keep(ctx, saved)
            find_earlier_call(ctx, operands[1])
        return scores, r1

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        passes, edges, saved = ctx.passes, ctx.next_functions, recalled(ctx)
        (of_sibling, later_grads), wanted = left_by_later_call(ctx), passes.wanted_steps(edges[1:])
        if not torch.is_grad_enabled():
            options, sources = (passes, will_use(edges[0]), wanted), ctx.parameters.sources(wanted)
            held = saved.joined(of_sibling)
            if outcome := bound_backward(ctx, backward, options, grads, held, sources):
                return None, *summed(outcome[0], later_grads)
        ((_, plain_weights, _, _, x, g),) = opened(saved)
        if siblings := by_step(*opened(of_sibling)):
            partials = {k: passes.weight_grad(k, pair, True) for k, pair in siblings.items()}
            sources = ctx.parameters.sources(wanted)
            later_grads = None, *parameter_grads(passes, wanted, partials, sources, plain_weights)

        def general(x: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
            call = Binding(Forward(passes, source_learns=True)), None, None, None
            scores, r1 = reference.scores_and_r1(lambda x: apply_stack(call, x, *parameters)[0], x)
            return scores, r1[: len(g)]

        return None, *added(
            differentiate_plan(ctx, general, [x], plain_weights, grads), later_grads
        )


apply_scores_and_r1 = _torch.direct_apply(ScoresAndR1)

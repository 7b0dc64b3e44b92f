"""Scores and R1 of a piecewise linear stack, with their exact gradients in four passes.

    1. forward           the scores h, and the masks m
    2. input gradients   from dh = 1: each layer's delta, g = dh/dx, and q = |g|^2
    3. tangent           u_0 = c x + 2 e g,  u_l = m_l (W_l u_(l-1) + c b_l)
    4. weight gradients  dW_l = wgrad(u_(l-1), delta_l),  db_l = sum(c delta_l)

where c = dL/dh and e = dL/dq, one number each a sample. The loss's own backward signal is
c delta_l, so passes 3 and 4 serve the loss and the penalty at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import reference
from ..backends import Backend
from ..layout import is_channels_last, memory_format
from ..specs import Epilogue, Layer, PartialGrads
from .engine import Grads, backward_pass, fuses_backward, without_autocast
from .linearised import selected
from .saved import for_tangent, restored_stages, save_for_tangent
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
from .stack import Stack, differentiate_stages, plan_for


def closed_form_r1(x: Tensor, layers: Sequence[Layer], penalised: int) -> tuple[Tensor, Tensor]:
    """Scores of shape (N, 1, 1, 1), and R1 of the first `penalised` samples."""
    plan = plan_for(x, layers, planar_output=True)
    scores, r1 = ScoresAndR1.apply(plan, penalised, x, *flat_parameters(layers))
    return selected(scores) if layers[-1].slope == 0 else scores, r1


class ScoresAndR1(Function):
    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, plan: Plan, penalised: int, x: Tensor, *parameters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        backend = plan.backend
        arranged = backend.arrange(x)
        scores, stages = forward_pass(
            plan,
            plan.layers(parameters),
            arranged,
            keep_masks=True,
            keep_inputs=False,
            tangent_follows=True,
        )
        stages = with_deltas(backend, stages, torch.ones_like(scores))
        assert stages[0].kept is not None
        like_x = Epilogue(planar=not is_channels_last(arranged))
        g = through(backend, stages[0], stages[0].kept[:penalised], like_x)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        if any(ctx.needs_input_grad):
            save_for_tangent(ctx, stages, x, g)
        return scores, backend.squared_norms(g)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_scores: Tensor | None, d_r1: Tensor | None) -> Grads:
        plan: Plan = ctx.plan
        stages, (x, g) = restored_stages(ctx)
        if not fuses_backward(ctx):

            def general(x: Tensor, *parameters: Tensor | None) -> tuple[Tensor, Tensor]:
                scores, r1 = reference.scores_and_r1(
                    lambda x: Stack.apply(plan, True, x, *parameters), x
                )
                return scores, r1[: len(g)]

            return None, None, *differentiate_stages(ctx, general, x, stages, (d_scores, d_r1))

        c = x.new_zeros(len(x)) if d_scores is None else d_scores.reshape(-1).contiguous()
        e = reference.widened(g.new_zeros(len(g))) if d_r1 is None else d_r1.contiguous()
        want_x, wanted = wanted_work(ctx, x, stages)
        dx = input_grads(plan, stages[0], g, c) if want_x else None
        ready = for_tangent(ctx, stages, wanted)
        grads = parameter_grads(plan.backend, ready, x, g, c, e, wanted)
        return None, None, dx, *grads


def input_grads(plan: Plan, first: Stage, g: Tensor, c: Tensor) -> Tensor:
    """c g. R1 is piecewise constant in x, so it adds nothing."""
    if len(g) < len(c) and first.kept is not None:
        g = through(plan.backend, first, first.kept, Epilogue())
    return (g * c.view(-1, 1, 1, 1)).to(g.dtype, memory_format=memory_format(plan.planar_input))


def parameter_grads(
    backend: Backend,
    stages: Sequence[Stage],
    x: Tensor,
    g: Tensor,
    c: Tensor,
    e: Tensor,
    wanted: Sequence[int],
) -> Grads:
    layers = [stage.layer for stage in stages]
    if not wanted:
        return projected(backend, layers, {})
    scale = None
    if x.dtype == torch.float16:
        # c and e may be tiny or loss-scaled. The passes are linear in them, so take their size out.
        c = c.float()
        scale = torch.linalg.vector_norm(torch.cat([c, e])).clamp_min(1e-30)
        c, e = c / scale, e / scale

    like_g = x.contiguous(memory_format=memory_format(not is_channels_last(g)))
    seed = backend.tangent_seed(like_g, g, c, e)
    _, partials = tangent_pass(backend, stages, seed, c, wanted)
    if scale is not None:
        partials = {k: rescaled(partial, scale) for k, partial in partials.items()}
    return projected(backend, layers, partials)


def rescaled(partials: PartialGrads, scale: Tensor) -> PartialGrads:
    bias = None if partials.bias is None else partials.bias * scale
    return PartialGrads(partials.weight.float() * scale, bias)

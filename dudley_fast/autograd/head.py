"""The fused loss heads. Where a back end has none, PyTorch runs their formulas."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from .. import checks, reference
from ..backends import backend_for
from ..specs import Bound, CriticTerms, Objective
from .engine import Grads, backward_pass, differentiate_again, fuses_backward, wanted_grads
from .saved import restored, save


def critic_head(
    real: Tensor, fake: Tensor, r1: Tensor | None, multiplier: Tensor | float, objective: Objective
) -> CriticTerms:
    backend = backend_for(real)
    operands = real, fake, r1, multiplier if isinstance(multiplier, Tensor) else None
    if not (checks.in_plain_memory(operands) and backend.fuses_head(real, fake, r1)):
        return reference.critic_loss(real, fake, r1, multiplier, objective)
    return CriticTerms(*CriticHead.apply(real, fake, r1, multiplier, objective, backend))


def generator_head(fake: Tensor, bound: Bound) -> Tensor:
    backend = backend_for(fake)
    if not (checks.in_plain_memory([fake]) and backend.runs_kernels):
        return reference.generator_loss(fake, bound)
    loss: Tensor = GeneratorHead.apply(fake, bound, backend)
    return loss


class CriticHead(Function):
    @staticmethod
    def forward(
        ctx: Any,
        real: Tensor,
        fake: Tensor,
        r1: Tensor | None,
        multiplier: Tensor | float,
        objective: Objective,
        backend: Any,
    ) -> tuple[Tensor, ...]:
        terms, kept = backend.critic_head(real, fake, r1, multiplier, objective)
        ctx.objective, ctx.backend = objective, backend
        ctx.set_materialize_grads(False)
        save(ctx, real, fake, r1, kept)
        return tuple(terms)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        *inputs, kept = restored(ctx)
        if not fuses_backward(ctx):
            results = differentiate_again(
                lambda real, fake, r1: reference.critic_loss(
                    real, fake, r1, kept[-1], ctx.objective
                ),
                inputs,
                wanted_grads(ctx, inputs),
                grads,
            )
        else:
            results = ctx.backend.critic_head_backward(*inputs, kept, grads, ctx.objective)
        return *results, None, None, None


class GeneratorHead(Function):
    @staticmethod
    def forward(ctx: Any, fake: Tensor, bound: Bound, backend: Any) -> Tensor:
        ctx.bound, ctx.backend = bound, backend
        save(ctx, fake)
        loss: Tensor = backend.generator_head(fake, bound)
        return loss

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_loss: Tensor) -> Grads:
        (fake,) = restored(ctx)
        if fuses_backward(ctx):
            return ctx.backend.generator_head_backward(fake, d_loss, ctx.bound), None, None
        (d_fake,) = differentiate_again(
            lambda fake: [reference.generator_loss(fake, ctx.bound)], [fake], [True], [d_loss]
        )
        return d_fake, None, None

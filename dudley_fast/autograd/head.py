"""The fused loss heads. Where a back end has none, PyTorch runs their formulas."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, checks, reference
from ..backends import backend_for, forced_name
from ..binding import Binding, Bindings
from ..specs import Bound, CriticTerms, Objective
from .engine import Grads, checked_grads, differentiate_again, wanted_grads
from .saved import bound_backward, keep, opened, recalled

# Apart from the plans', because a scheduled weight makes a new key at each step.
HEADS = Bindings(64)


def critic_head(
    real: Tensor, fake: Tensor, r1: Tensor | None, multiplier: Tensor | float, objective: Objective
) -> CriticTerms:
    number = None if isinstance(multiplier, Tensor) else multiplier
    tensors = [each for each in (real, fake, r1, multiplier) if isinstance(each, Tensor)]
    key = forced_name.get(), real.shape, objective, number, r1 is None
    if (binding := HEADS.find(key, tensors)) is None and checks.in_plain_memory(tensors):
        backend = backend_for(real)
        work = partial(critic_forward, backend, objective, number, r1 is not None)
        binding = HEADS.add(
            key, tensors, work if backend.fuses_critic_head(real, fake, r1) else None
        )
    if binding is None or binding.work is None:
        return reference.critic_loss(real, fake, r1, multiplier, objective)
    return CriticTerms(*apply_critic_head(binding, *tensors))


def critic_forward(
    backend: Any, objective: Objective, number: float | None, has_r1: bool, *tensors: Tensor
) -> tuple[Any, list[Any]]:
    scores = tensors[0], tensors[1], tensors[2] if has_r1 else None
    terms, kept = backend.critic_head(*scores, tensors[-1] if number is None else number, objective)
    return tuple(terms), [(*scores, kept)]


def critic_backward(
    backend: Any, objective: Objective, grads: Sequence[Tensor | None], _: Any, saved: Any
) -> tuple[Any, list[Any]]:
    return backend.critic_head_backward(*saved, grads, objective), []


class CriticHead(Function):
    @staticmethod
    def forward(ctx: Any, binding: Binding, *tensors: Tensor) -> Any:
        terms, saved = binding.run(*tensors)
        ctx.options, ctx.count = binding.work.args[:2], len(tensors)
        keep(ctx, saved)
        return terms

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        saved, records = recalled(ctx), torch.is_grad_enabled()
        outcome = (
            None if records else bound_backward(ctx, critic_backward, ctx.options, grads, saved)
        )
        if outcome:
            results = outcome[0]
        else:
            ((*inputs, kept),), (_, objective) = opened(saved), ctx.options
            terms = partial(reference.critic_loss, multiplier=kept[-1], objective=objective)
            wanted = wanted_grads(ctx, inputs)
            results = differentiate_again(terms, inputs, wanted, checked_grads(ctx, grads)[0])
        return (None, *results, None)[: 1 + ctx.count]


def generator_head(fake: Tensor, bound: Bound) -> Tensor:
    key = forced_name.get(), fake.shape, bound
    if (binding := HEADS.find(key, [fake])) is None and checks.in_plain_memory([fake]):
        backend = backend_for(fake)
        work = partial(generator_forward, backend, bound)
        binding = HEADS.add(key, [fake], work if backend.fuses_generator_head(fake) else None)
    if binding is None or binding.work is None:
        return reference.generator_loss(fake, bound)
    loss: Tensor = apply_generator_head(binding, fake)
    return loss


def generator_forward(backend: Any, bound: Bound, fake: Tensor) -> tuple[Any, list[Any]]:
    return backend.generator_head(fake, bound), [fake]


def generator_backward(
    backend: Any, bound: Bound, grads: Sequence[Tensor], _: Any, fake: Tensor
) -> tuple[Any, list[Any]]:
    return backend.generator_head_backward(fake, grads[0], bound), []


class GeneratorHead(Function):
    @staticmethod
    def forward(ctx: Any, binding: Binding, fake: Tensor) -> Any:
        loss, saved = binding.run(fake)
        ctx.options = binding.work.args
        keep(ctx, saved)
        ctx.set_materialize_grads(True)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        saved, (_, bound) = recalled(ctx), ctx.options
        if not torch.is_grad_enabled() and (
            outcome := bound_backward(ctx, generator_backward, ctx.options, grads, saved)
        ):
            return None, outcome[0]
        return None, *differentiate_again(
            lambda fake: [reference.generator_loss(fake, bound)],
            opened(saved),
            [True],
            checked_grads(ctx, grads)[0],
        )


apply_critic_head, apply_generator_head = map(_torch.direct_apply, (CriticHead, GeneratorHead))

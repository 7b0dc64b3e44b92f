"""Scores with their R1 penalty: in closed form where the critic allows, else by double backward."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, cast, overload

import torch
from torch import Tensor

from .. import _torch, checks, reference
from ..autograd.engine import autocast_dtype
from ..autograd.saved import restored
from ..capture.graph import Chain
from ..capture.request import input_gradient_to_follow
from ..capture.running import call_or_defer
from ..capture.written import written_chain
from ..dispatch import is_traced, run_plan, scores_and_r1_of_plan, waits_on_launches
from ..plan.plans import Plan
from .distributed import tied

Critic = Callable[[Tensor], Tensor]
AnyCritic = Callable[..., Any]

# Up to this much work in a forward pass a GPU waits on launches, and one pass over real and fake
# together halves them. It costs a tangent pass on the fakes and more memory, so larger ones part.
JOIN_UP_TO_MULTIPLY_ADDS = 4 * 10**9


@overload
def scores_and_r1(
    critic: AnyCritic, x: Tensor, *args: Any, has_aux: Literal[True], **kwargs: Any
) -> tuple[Tensor, Tensor, Any]: ...
@overload
def scores_and_r1(
    critic: AnyCritic, x: Tensor, *args: Any, has_aux: Literal[False] = False, **kwargs: Any
) -> tuple[Tensor, Tensor]: ...
def scores_and_r1(
    critic: AnyCritic, x: Tensor, *args: Any, has_aux: bool = False, **kwargs: Any
) -> tuple[Any, ...]:
    """The critic's scores, and each sample's squared input gradient. Both are differentiable.

    Equal to:
        scores = critic(x, *args, **kwargs)
        r1 = grad(scores.sum(), x, create_graph=True)[0].square().flatten(1).sum(1)

    With `has_aux`, the critic returns `(scores, aux)`, and `aux` is a third result.
    """
    if torch.compiler.is_dynamo_compiling() and not _torch.is_exporting():
        return uncompiled_scores_and_r1(critic, x, args, has_aux, kwargs)
    checks.batch("x", x)
    started = chain_or_results(critic, x, args, has_aux, kwargs)
    return closed_form(started, x) if type(started) is Chain else started


@_torch.never_compiled
def uncompiled_scores_and_r1(
    critic: AnyCritic, x: Tensor, args: Any, has_aux: Any, kwargs: Any
) -> tuple[Any, ...]:
    """A compiled graph has no double backward, so this runs between two of them."""
    results: tuple[Any, ...] = scores_and_r1(critic, x, *args, has_aux=has_aux, **kwargs)
    return results


class ScoringCall:
    """A critic as a function from its input to its scores. It keeps what else is returned."""

    def __init__(self, critic: AnyCritic, args: Any, kwargs: Any, has_aux: bool) -> None:
        self.critic = getattr(critic, _torch.COMPILED_MODULE, critic)
        self.args, self.kwargs, self.has_aux = args, kwargs, has_aux
        self.records = torch.is_grad_enabled()
        self.aux: tuple[Any, ...] = ()

    def __call__(self, x: Tensor) -> Any:
        returned = self.critic(x, *self.args, **self.kwargs)
        if not self.has_aux:
            return returned
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            count = f" of {len(returned)}" if isinstance(returned, tuple | list) else ""
            raise TypeError(
                "with has_aux, critic must return a pair (scores, aux), "
                f"not a {type(returned).__name__}{count}"
            )
        scores, aux = returned
        self.aux = (aux if self.records else _torch.tree_map_only(Tensor, Tensor.detach, aux),)
        return scores


def chain_or_results(
    critic: AnyCritic, x: Tensor, args: Any, has_aux: bool, kwargs: Any
) -> Chain | tuple[Any, ...]:
    """Any critic but a chain takes a double backward, which its graph may turn into four passes."""
    require_callable(critic)
    traced = is_traced()
    if not (traced or args or kwargs or has_aux) and (chain := written_chain(critic, x)):
        return chain
    call = ScoringCall(critic, args, kwargs, has_aux)
    if traced or not torch.is_grad_enabled():
        return *reference.scores_and_r1(call, x), *call.aux
    x = x.clone() if x.is_inference() else x
    x = x if x.requires_grad else x.detach().requires_grad_()
    with input_gradient_to_follow():
        returned = call(x) if has_aux else call_or_defer(call.critic, x, args, kwargs)
    if type(returned) is Chain:
        return returned
    if (g := known_input_gradient(returned, x)) is None:
        _, r1 = reference.scores_and_r1(lambda _: returned, x)
    else:
        r1 = reference.widened(g).square().reshape(len(x), -1).sum(1)
    return returned, tied(r1, returned), *call.aux


def known_input_gradient(scores: Any, x: Tensor) -> Tensor | None:
    """Scores that come straight from a closed form on `x` hold it, which spares a backward pass."""
    node: Any = scores.grad_fn if type(scores) is Tensor else None
    if node is None or node.name() != "LinearisedBackward" or _torch.saving_hooks() is not None:
        return None
    source, g, _ = restored(node)
    is_hooked = _torch.gradient_hooks_of(scores) or _torch.gradient_hooks_of(x)
    return g if source is x and not is_hooked else None


def chain_or_scores(critic: Critic, x: Tensor) -> Any:
    require_callable(critic)
    if is_traced():
        return critic(x)
    return written_chain(critic, x) or call_or_defer(critic, x, (), {})


def require_callable(critic: object) -> None:
    if not callable(critic):
        raise TypeError(f"critic must be a module or a function, not {type(critic).__name__}")


def scores_only(critic: Critic, x: Tensor) -> Tensor:
    return finished(chain_or_scores(critic, x), x)


def real_and_fake_scores(
    critic: Critic, real: Tensor, fake: Tensor, with_r1: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The scores of both sets, and R1 on the real one."""
    if autocast_dtype(real) is None:
        checks.same_dtype("fake", fake, "real", real)
    first: Any
    if not with_r1:
        first = chain_or_scores(critic, real)
    elif is_traced():
        first = scores_and_r1(critic, real)
    else:
        first = chain_or_results(critic, real, (), False, {})
    if type(first) is not Chain:
        real_scores, r1 = first if with_r1 else (first, None)
        return real_scores, critic(fake), r1

    second = None
    if type(fake) in checks.PLAIN_TYPES and real.shape[1:] == fake.shape[1:]:
        if first.takes_any_batch and (len(real) > 1 or len(fake) == 1):
            second = first
        elif first.form.recipe is not None:  # so the order of the two calls cannot matter
            second = chain_or_scores(critic, fake)
    is_alike = second is first or (type(second) is Chain and first.has_the_layers_of(second))
    if is_alike and joins(first, real):
        both = torch.cat([real, fake])
        scores, r1 = scores_of(first, both, len(real) * with_r1)
        real_scores, fake_scores = scores.split_with_sizes([len(real), len(fake)])
        return real_scores, fake_scores, r1
    real_scores, r1 = scores_of(first, real, len(real) * with_r1)
    return real_scores, scores_only(critic, fake) if second is None else finished(second, fake), r1


def joins(chain: Chain, real: Tensor) -> bool:
    if not waits_on_launches(real):
        return False
    work = multiply_adds(chain.form.plan, chain.form.sample_shape or real.shape[1:])
    return len(real) * work <= JOIN_UP_TO_MULTIPLY_ADDS


@lru_cache(256)
def multiply_adds(plan: Plan, sample_shape: tuple[int, ...]) -> int:
    plan, (*rows, width) = plan.for_input((1, *sample_shape)), sample_shape[1:] or (1,)
    return sum(
        math.prod((*(read if step.transposed else made), *step.geometry.weight_shape))
        for step, (read, made) in zip(plan.steps, plan.sizes((math.prod(rows), width)), strict=True)
    )


def finished(started: Any, x: Tensor) -> Tensor:
    """The scores, from a call that may have left its chain to be run."""
    if type(started) is not Chain:
        return cast(Tensor, started)
    return in_their_shape(started, scores_of(started, x, 0)[0])


def closed_form(chain: Chain, x: Tensor) -> tuple[Tensor, Any]:
    scores, r1 = scores_of(chain, x, len(x))
    return in_their_shape(chain, scores), r1


def in_their_shape(chain: Chain, scores: Tensor) -> Tensor:
    shape = chain.form.scores_shape
    return scores if shape is None else scores.view(shape)


def scores_of(chain: Chain, x: Tensor, penalised: int) -> tuple[Tensor, Tensor | None]:
    """With R1 for so many of the first samples, if any."""
    plan, shape = chain.form.plan, chain.form.sample_shape
    x = x if shape is None else x.reshape(-1, *shape)
    if penalised:
        return scores_and_r1_of_plan(plan, x, chain.parameters, penalised)
    return run_plan(plan, x, chain.parameters)[0], None

"""Scores with their R1 penalty: in closed form where the critic allows, else by double backward."""

from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from .. import checks, reference
from .._torch import is_exporting
from ..autograd.engine import autocast_dtype
from ..backends import backend_for
from ..capture.request import input_gradient_to_follow
from ..capture.runs import Run, whole_critic
from ..capture.sequential import execute, reshaped
from ..dispatch import is_traced, plan_and_parameters, scores_and_r1_of_plan
from ..plan.plans import Output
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
    if torch.compiler.is_dynamo_compiling() and not is_exporting():
        return uncompiled_scores_and_r1(critic, x, args, has_aux, kwargs)
    checks.batch("x", x)
    if (run := recognised(critic, x)) and not (args or kwargs or has_aux):
        scores, r1 = closed_form(run, x, len(x))
        return reshaped(scores, run.output_shape), r1
    call = ScoringCall(critic, args, kwargs, has_aux)
    return *through_the_call(call, x), *call.aux


@_disable_dynamo  # `torch.compiler.disable` would load Dynamo on import
def uncompiled_scores_and_r1(
    critic: AnyCritic, x: Tensor, args: Any, has_aux: Any, kwargs: Any
) -> tuple[Any, ...]:
    """A compiled graph has no double backward, so this runs between two of them."""
    results: tuple[Any, ...] = scores_and_r1(critic, x, *args, has_aux=has_aux, **kwargs)
    return results


class ScoringCall:
    """A critic as a function from its input to its scores. It keeps what else is returned."""

    def __init__(self, critic: AnyCritic, args: Any, kwargs: Any, has_aux: bool) -> None:
        self.critic = getattr(critic, "_orig_mod", critic)  # of `torch.compile`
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
        self.aux = (aux if self.records else tree_map_only(Tensor, Tensor.detach, aux),)
        return scores


def through_the_call(critic: Critic, x: Tensor) -> tuple[Tensor, Tensor]:
    """Autograd's double backward, which an accelerated module can turn into four passes."""
    if is_traced() or not torch.is_grad_enabled():
        return reference.scores_and_r1(critic, x)

    def announced(x: Tensor) -> Tensor:
        with input_gradient_to_follow():
            return critic(x)

    scores, r1 = reference.scores_and_r1(announced, x)
    return scores, tied(r1, scores)


def scores_only(critic: Critic, x: Tensor) -> Tensor:
    run = recognised(critic, x)
    return critic(x) if run is None else execute(run, x)


def real_and_fake_scores(
    critic: Critic, real: Tensor, fake: Tensor, with_r1: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The scores of both sets, and R1 on the real one."""
    if autocast_dtype(real) is None:
        checks.same_dtype("fake", fake, "real", real)
    run = recognised(critic, real) if type(fake) in checks.PLAIN_TYPES else None
    r1 = None
    if run is None:
        real_scores, r1 = scores_and_r1(critic, real) if with_r1 else (critic(real), None)
        return real_scores, critic(fake), r1
    if not joins(run, real, fake):
        real_scores, r1 = (
            closed_form(run, real, len(real)) if with_r1 else (execute(run, real), None)
        )
        alike = fake.shape == real.shape and fake.dtype == real.dtype
        return real_scores, execute(run, fake) if alike else scores_only(critic, fake), r1

    both = torch.cat([real, fake])
    run = run._replace(input_images=(len(both), *run.input_images[1:]), output_shape=(len(both),))
    scores, r1 = closed_form(run, both, len(real)) if with_r1 else (execute(run, both), None)
    real_scores, fake_scores = scores.split_with_sizes([len(real), len(fake)])
    return real_scores, fake_scores, r1


def recognised(critic: Critic, x: Tensor) -> Run | None:
    if not callable(critic):
        raise TypeError(f"critic must be a module or a function, not {type(critic).__name__}")
    return None if is_traced() else whole_critic(critic, x)


def joins(run: Run, real: Tensor, fake: Tensor) -> bool:
    return (
        run.multiply_adds <= JOIN_UP_TO_MULTIPLY_ADDS
        and real.shape[1:] == fake.shape[1:]
        and backend_for(real).waits_on_launches
    )


def closed_form(run: Run, x: Tensor, penalised: int) -> tuple[Tensor, Tensor]:
    plan, parameters = plan_and_parameters(run.layers, Output(len(run.layers) - 1, 4, True))
    return scores_and_r1_of_plan(plan, reshaped(x, run.input_images), parameters, penalised)

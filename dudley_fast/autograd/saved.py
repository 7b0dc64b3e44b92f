"""What a Function keeps for its backward pass, and how that pass is bound.

In between, a saved-tensor hook may return another layout, an optimiser may step, and sharding may
release a parameter's memory. The kernels would notice none of it.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import Any

from torch import Tensor

from .. import _torch, checks
from ..binding import Binding, Bindings, Saved, flattened, in_plain_copy
from ..plan.plans import Plan
from .engine import checked_grads, spread

BACKWARD_PASSES = Bindings(4096)


def keep(ctx: Any, saved: Saved) -> None:
    """Through `save_for_backward`, which frees them in time and lets checkpointing drop them."""
    ctx.layouts = saved.layouts
    ctx.save_for_backward(*saved.tensors)
    ctx.set_materialize_grads(False)


def recalled(ctx: Any) -> Saved:
    return Saved(ctx.layouts, ctx.saved_tensors)


def recalled_with_extras(ctx: Any) -> tuple[Saved, tuple[Tensor, ...]]:
    """What the passes saved, and the tensors that follow it only for their history."""
    everything = recalled(ctx)
    saved = everything.first(len(everything.layouts))
    return saved, everything.tensors[len(saved.tensors) :]


def opened(saved: Saved) -> list[Any]:
    """The trees, for a pass that is not bound. Autograd's history of each tensor comes along."""
    return Saved(saved.layouts, tuple(map(in_plain_copy, saved.tensors))).trees()


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """For a Function whose passes are not bound."""
    ctx.layouts, flat = flattened([tensors])
    ctx.save_for_backward(*flat)


def restored(ctx: Any) -> Any:
    return opened(recalled(ctx))[0]


def bound_backward(
    ctx: Any,
    work: Callable[..., Any],
    options: tuple[Hashable, ...],
    grads: Sequence[Tensor | None],
    held: Saved | list[Saved],
    parameters: Sequence[Tensor] = (),
) -> tuple[Any, Saved] | None:
    """Runs `work(*options, grads, parameters, *trees)`, unless no kernel can read `grads`.

    A list has the caller's only references to the trees. A replay frees those as it goes.
    """
    saved = held if isinstance(held, Saved) else reduce(Saved.joined, held)
    given = [grad is not None for grad in grads]
    tensors = *[grad for grad in grads if grad is not None], *parameters, *saved.tensors
    key = work, options, saved.layouts, *given
    if (binding := BACKWARD_PASSES.find(key, tensors)) is None:
        grads, is_plain = checked_grads(ctx, grads)
        if not is_plain:
            return None
        others = map(in_plain_copy, (*parameters, *saved.tensors))
        tensors = *[grad for grad in grads if grad is not None], *others
        flat = partial(unflattened, partial(work, *options), given, len(parameters), saved.layouts)
        binding = Binding(flat)
        if all(layout.is_replayed for layout in saved.layouts):
            binding = BACKWARD_PASSES.add(key, tensors, flat, comes_again=True)
    if isinstance(held, Saved) or binding.replay is None:
        return binding.run(*tensors)
    operands = list(tensors)
    del tensors, saved
    held.clear()
    _torch.clear_saved_unless_retained(ctx)
    return binding.replay(operands)


def unflattened(
    work: Callable[..., Any], given: Sequence[bool], count: int, layouts: Any, *tensors: Tensor
) -> Any:
    flat = iter(tensors)
    grads = spread(flat, given)
    parameters = [next(flat) for _ in range(count)]
    return work(grads, parameters, *Saved(layouts, tuple(flat)).trees())


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(_torch.version_of, tensors))
    except RuntimeError:  # inference tensors count no writes
        return [0 if tensor.is_inference() else _torch.version_of(tensor) for tensor in tensors]


def changed_parameter() -> RuntimeError:
    return RuntimeError(
        "a parameter that this gradient needs has been modified by an inplace operation, "
        "or given other data, since the forward pass"
    )


class Parameters:
    """Biases, and what weights are computed from. As in eager, they may change unless read again.

    Plain weights are left to autograd, which checks them, and frees those that were computed.
    """

    def __init__(self, plan: Plan, parameters: Sequence[Tensor]) -> None:
        self.plan, self.versions = plan, versions(parameters)
        self.tensors: list[Any] = list(parameters)
        for place in plan.plain_weight_places:
            self.tensors[place] = None

    def unchanged(self, places: Sequence[int]) -> list[Tensor]:
        tensors = list(map(self.tensors.__getitem__, places))
        if versions(tensors) != list(map(self.versions.__getitem__, places)):
            raise changed_parameter()
        return tensors

    def sources(self, steps: Sequence[int]) -> list[Tensor]:
        """The v and any g of those `steps` that compute their weight. Only a norm reads them."""
        plan = self.plan
        norms = self.unchanged(sum(map(plan.norm_places.__getitem__, steps), ()))
        if plan.source_places == plan.norm_places:
            return norms
        return [self.tensors[place] for k in steps for place in plan.source_places[k]]

    def with_plain(self, weights: Sequence[Tensor]) -> list[Tensor]:
        plain = iter(weights)
        return [next(plain) if tensor is None else tensor for tensor in self.tensors]

    def take_copies(self, have_their_forms: Callable[[Sequence[int], Any], bool]) -> None:
        """With their history, if they are still as the forward pass saw them."""
        places = [place for place, tensor in enumerate(self.tensors) if tensor is not None]
        tensors = [self.tensors[place] for place in places]
        as_seen = versions(tensors) == [self.versions[place] for place in places]
        if as_seen and have_their_forms(places, tensors) and checks.in_plain_memory(tensors):
            for place, tensor in zip(places, tensors, strict=True):
                self.tensors[place] = copy = tensor.clone()
                self.versions[place] = _torch.version_of(copy)

"""What the Functions need of autograd's engine."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

Returned = TypeVar("Returned")
Grads = tuple[Tensor | None, ...]


def will_use(node: Any) -> bool:
    """Whether this backward pass reaches `node`; true when in doubt."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # raised for a leaf that `autograd.grad` was asked for
        return True


def grad_nodes(ctx: Any, tensors: Sequence[Tensor | None]) -> list[Any]:
    """The nodes that take the gradients of a Function's tensor arguments, or None."""
    edges = iter(ctx.next_functions)
    return [None if tensor is None else next(edges)[0] for tensor in tensors]


def wanted_grads(ctx: Any, tensors: Sequence[Tensor | None]) -> list[bool]:
    """For a Function's tensor arguments, in order, whether their gradients will be used.

    `ctx.needs_input_grad` ignores `inputs=`, so with it alone `grad(critic(x), x)` would compute
    every weight gradient and drop it.
    """
    return list(map(will_use, grad_nodes(ctx, tensors)))


def without_autocast(step: Callable[..., Returned]) -> Callable[..., Returned]:
    """For a forward or backward pass whose dtypes are settled."""

    @wraps(step)
    def guarded(ctx: Any, *args: Any) -> Returned:
        if not torch._C._is_any_autocast_enabled():
            return step(ctx, *args)
        with torch._C._DisableAutocast():
            return step(ctx, *args)

    return guarded


def backward_pass(step: Callable[..., Returned]) -> Callable[..., Returned]:
    """`without_autocast`, on gradients that are in memory: autograd's own zeros have no address."""
    guarded = without_autocast(step)

    @wraps(step)
    def with_stored_grads(ctx: Any, *grads: Tensor | None) -> Returned:
        stored = (g.clone() if g is not None and g._is_zerotensor() else g for g in grads)
        return guarded(ctx, *stored)

    return with_stored_grads


def differentiate_again(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Grads:
    """A backward pass under `create_graph`: that of `function`, which equals the fused forward."""
    # Views, so that an input that is given twice, or made from another, is not counted twice.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    pairs = [
        (output, grad)
        for output, grad in zip(function(*aliases), grads, strict=True)
        if grad is not None and output.requires_grad
    ]
    sources = [
        alias for alias, want in zip(aliases, wanted, strict=True) if want and alias is not None
    ]
    if not pairs or not sources:
        return (None,) * len(inputs)
    outputs, seeds = zip(*pairs, strict=True)
    results = iter(
        torch.autograd.grad(outputs, sources, seeds, create_graph=True, allow_unused=True)
    )
    return tuple(next(results) if want else None for want in wanted)

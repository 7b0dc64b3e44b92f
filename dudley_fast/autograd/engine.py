"""What the Functions need of autograd's engine."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _torch, checks

Returned = TypeVar("Returned")
Grads = tuple[Tensor | None, ...]


def spread(values: Iterable[Any], present: Sequence[bool]) -> list[Any]:
    """`values` in the places that are `present`, and None in the others."""
    flat = iter(values)
    return [next(flat) if is_present else None for is_present in present]


def added(grads: Grads, others: Grads | None) -> Grads:
    terms = zip(grads, others or (None,) * len(grads), strict=True)
    return tuple(b if a is None else a if b is None else a + b for a, b in terms)


def will_use(edge: tuple[Any, int]) -> bool:
    """Whether this backward pass goes along one of `next_functions`; true when in doubt.

    `ctx.needs_input_grad` ignores `inputs=`, so with it alone `grad(critic(x), x)` would compute
    every weight gradient and drop it.
    """
    try:
        return edge[0] is not None and _torch.engine_will_execute(edge[0])
    except RuntimeError:  # raised for a leaf that `autograd.grad` was asked for
        return True


def used_among(groups: Sequence[Sequence[Any]]) -> list[bool]:
    """For each layer's edges, whether any will be used.

    Under `autograd.grad`, each yes costs a C++ exception, so the two ends answer for all.
    """
    if all(any(map(will_use, edges)) for edges in groups[:: len(groups) - 1 or 1]):
        return [True] * len(groups)
    return [any(map(will_use, edges)) for edges in groups]


def wanted_grads(ctx: Any, tensors: Sequence[Tensor | None]) -> list[bool]:
    """For a Function's tensor arguments, in order, whether their gradients will be used."""
    edges = iter(ctx.next_functions)
    return [tensor is not None and will_use(next(edges)) for tensor in tensors]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    if kind == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def without_autocast(step: Callable[..., Returned]) -> Callable[..., Returned]:
    """For a forward or backward pass whose dtypes are settled."""

    @wraps(step)
    def guarded(*args: Any) -> Returned:
        if not _torch.any_autocast_is_on():
            return step(*args)
        with _torch.autocast_off():
            return step(*args)

    return guarded


def checked_grads(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Grads, bool]:
    """A Function's gradients, and whether the kernels can read them.

    Only PyTorch's own ops can read some, such as the batched gradients of a vectorised Jacobian.
    """
    is_plain = checks.in_plain_memory(grads)
    if not is_plain:
        grads = [None if grad is None else written_out(grad) for grad in grads]
        is_plain = checks.in_plain_memory(grads)
    # The engine has checked this before the hooks ran, which can give a gradient other data.
    for grad, (shape, dtype) in zip(grads, _torch.output_forms(ctx), strict=True):
        if grad is not None and (list(grad.shape), grad.dtype) != (shape, dtype):
            raise RuntimeError(
                f"a hook has changed a gradient of shape {shape} and {dtype} "
                f"to shape {list(grad.shape)} and {grad.dtype}"
            )
    return tuple(grads), is_plain


def backward_pass(step: Callable[..., Returned]) -> Callable[..., Returned]:
    """`without_autocast`, on `checked_grads`. Sets `ctx.plain_grads`."""
    guarded = without_autocast(step)

    @wraps(step)
    def with_checked_grads(ctx: Any, *grads: Tensor | None) -> Returned:
        grads, ctx.plain_grads = checked_grads(ctx, grads)
        return guarded(ctx, *grads)

    return with_checked_grads


def written_out(grad: Tensor) -> Tensor:
    if grad.layout != torch.strided:
        return grad.to_dense()
    return grad.clone() if _torch.is_zero_tensor(grad) or grad.is_neg() else grad


def differentiate_again(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Grads:
    """A backward pass that is not fused: that of `function`, which equals the fused forward."""
    # Only the gradients can be batched, and our Functions refuse to run under `vmap`.
    with torch.enable_grad(), _torch.outside_transforms():
        # Views, so that an input that is given twice, or made from another, is not counted twice.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        values = function(*aliases)
    pairs = [
        (output, grad)
        for output, grad in zip(values, grads, strict=True)
        if grad is not None and output.requires_grad
    ]
    sources = [
        alias for alias, want in zip(aliases, wanted, strict=True) if want and alias is not None
    ]
    if not pairs or not sources:
        return (None,) * len(inputs)
    outputs, seeds = zip(*pairs, strict=True)
    records = torch.is_grad_enabled()
    results = torch.autograd.grad(outputs, sources, seeds, create_graph=records, allow_unused=True)
    return tuple(spread(results, wanted))

"""What the Functions need of autograd's engine."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from .. import checks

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


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    if kind == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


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
    """`without_autocast`, on gradients of the outputs' shapes and dtypes.

    Sets `ctx.plain_grads`. Where it is false, as for the batched gradients of a vectorised
    Jacobian, only PyTorch's own ops can read them.
    """
    guarded = without_autocast(step)

    @wraps(step)
    def with_checked_grads(ctx: Any, *grads: Tensor | None) -> Returned:
        ctx.plain_grads = checks.in_plain_memory(grads)
        if not ctx.plain_grads:
            grads = tuple(None if grad is None else written_out(grad) for grad in grads)
            ctx.plain_grads = checks.in_plain_memory(grads)
        # The engine has checked this before the hooks ran, which can give a gradient other data.
        for grad, output in zip(grads, ctx._input_metadata, strict=True):
            if grad is not None and (list(grad.shape), grad.dtype) != (output.shape, output.dtype):
                raise RuntimeError(
                    f"a hook has changed a gradient of shape {output.shape} and {output.dtype} "
                    f"to shape {list(grad.shape)} and {grad.dtype}"
                )
        return guarded(ctx, *grads)

    return with_checked_grads


def written_out(grad: Tensor) -> Tensor:
    if grad.layout != torch.strided:
        return grad.to_dense()
    return grad.clone() if grad._is_zerotensor() or grad.is_neg() else grad


def fuses_backward(ctx: Any) -> bool:
    """Whether this pass may run on the kernels, which record nothing and read by address."""
    return ctx.plain_grads and not torch.is_grad_enabled()


def differentiate_again(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Grads:
    """A backward pass that is not fused: that of `function`, which equals the fused forward."""
    # Only the gradients can be batched, and our Functions refuse to run under `vmap`.
    with torch.enable_grad(), temporarily_clear_interpreter_stack():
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
    results = iter(
        torch.autograd.grad(outputs, sources, seeds, create_graph=records, allow_unused=True)
    )
    return tuple(next(results) if want else None for want in wanted)

"""Values that keep no graph, and are computed again if they ever get a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..backends.choice import chosen_name, use_backend
from .engine import Grads, autocast_dtype, differentiate_again, wanted_grads, without_autocast


def with_repeated_backward(
    values: Sequence[Tensor], function: Callable[..., Sequence[Tensor]], operands: Sequence[Any]
) -> Sequence[Tensor]:
    """`values`, which equal `function(*operands)`, with its gradients."""
    kind, dtype, backend = values[0].device.type, autocast_dtype(values[0]), chosen_name()
    tensors = [each if isinstance(each, Tensor) else None for each in operands]
    numbers = [None if isinstance(each, Tensor) else each for each in operands]

    def as_it_ran(*tensors: Tensor | None) -> Sequence[Tensor]:
        with use_backend(backend), torch.autocast(kind, dtype, dtype is not None):
            return function(*(n if t is None else t for t, n in zip(tensors, numbers, strict=True)))

    attached: Sequence[Tensor] = Repeated.apply(as_it_ran, list(values), *tensors)
    return attached


class Repeated(Function):
    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Any], values: list[Tensor], *operands: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        return tuple(values)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        operands = ctx.saved_tensors
        wanted = wanted_grads(ctx, operands)
        return None, None, *differentiate_again(ctx.function, operands, wanted, grads)

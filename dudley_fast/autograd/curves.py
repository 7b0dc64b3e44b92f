"""ELU and tanh, of which torch's own are slow on a CPU. Their derivatives stay torch's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from .. import _torch, checks
from ..backends import backend_for

FEWEST_VALUES = 2**15  # for which ours are worth their calls


class FastElu(Function):
    @staticmethod
    def forward(ctx: Any, backend: Any, x: Tensor, alpha: float, saves_result: bool) -> Any:
        y = backend.elu(x, alpha)
        ctx.options = alpha, 1, 1, saves_result
        ctx.save_for_backward(y if saves_result else x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return None, torch.ops.aten.elu_backward(dy, *ctx.options, *ctx.saved_tensors), None, None


class FastTanh(Function):
    @staticmethod
    def forward(ctx: Any, backend: Any, x: Tensor) -> Any:
        ctx.save_for_backward(y := backend.tanh(x))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return None, torch.ops.aten.tanh_backward(dy, *ctx.saved_tensors)


apply_elu, apply_tanh = map(_torch.direct_apply, (FastElu, FastTanh))


def backend_that_gains(x: Tensor) -> Any:
    if not x.is_cpu or x.dtype != torch.float32 or x.numel() < FEWEST_VALUES:
        return None
    backend = backend_for(x)
    return backend if backend.has_curves and checks.in_plain_memory([x]) else None


def elu(x: Tensor, alpha: float, in_place: bool) -> Tensor:
    """For an x whose readers would not see it change. Either way it saves what torch's does."""
    if not alpha > 0 or (backend := backend_that_gains(x)) is None:
        return F.elu(x, alpha, in_place)
    y: Tensor = apply_elu(backend, x, alpha, in_place)
    return y


def tanh(x: Tensor) -> Tensor:
    y: Tensor = apply_tanh(backend, x) if (backend := backend_that_gains(x)) else x.tanh()
    return y

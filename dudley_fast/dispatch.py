"""From checked layers to the Functions: autocast, and the cases that plain PyTorch serves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import checks, reference
from .autograd.stack import stack
from .layout import memory_format
from .specs import Layer


def is_traced() -> bool:
    """Tracers get the plain formulas. Dynamo would silently drop a Function's second order."""
    return (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
    )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    if kind == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def checked_input(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    """`x` in the dtype that the layers will compute in."""
    dtype = autocast_dtype(x)
    for layer in layers:
        checks.operands(x, layer, casts=dtype is not None)
    return x if dtype is None else x.to(dtype)


def run_layers(x: Tensor, layers: Sequence[Layer], planar_output: bool) -> Tensor:
    x = checked_input(x, layers)
    if is_traced():
        return reference.stack(x, layers).contiguous(memory_format=memory_format(planar_output))
    if x.numel() == 0:
        return reference.stack(x, layers)
    return stack(x, layers, planar_output)

"""From checked layers to the Functions: autocast, and the cases that plain PyTorch serves."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import checks, reference
from .autograd.engine import autocast_dtype
from .autograd.library import stack_of_ops
from .autograd.linearised import open_stack, stock_open_stack
from .autograd.schedule import flat_parameters
from .autograd.stack import stack
from .layout import memory_format
from .specs import Layer


def is_traced() -> bool:
    """Tracers never see the Functions. Dynamo would silently drop their second order."""
    return (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_exporting() -> bool:
    # torch 2.11's Dynamo takes `torch.compiler.is_exporting()` to be true under any compile.
    return torch.compiler._is_exporting_flag


def needs_stock_ops() -> bool:
    return is_exporting() or torch._C._are_functorch_transforms_active()


def checked_input(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    """`x` in the dtype that the layers will compute in."""
    dtype = autocast_dtype(x)
    for layer in layers:
        checks.operands(x, layer, casts=dtype is not None)
    return x if dtype is None else x.to(dtype)


def suits_kernels(x: Tensor, layers: Sequence[Layer]) -> bool:
    return checks.in_plain_memory([x, *flat_parameters(layers)]) and x.numel() > 0


def run_layers(
    x: Tensor,
    layers: Sequence[Layer],
    planar_output: bool,
    escapes: bool = True,
    unit: Tensor | None = None,
    from_outside: bool = True,
) -> Tensor:
    """`escapes` and `from_outside` are a `Plan`'s. `unit` comes from `autograd.linearised`."""
    fuses = not is_traced() and suits_kernels(x, layers)
    x = checked_input(x, layers)
    if fuses and unit is None:
        return stack(x, layers, planar_output, escapes, from_outside)
    if fuses and unit is not None:
        return open_stack(x, unit, layers, planar_output, escapes)
    if x.numel() == 0:
        return reference.stack(x, layers)
    if torch.compiler.is_dynamo_compiling() and not needs_stock_ops():
        return stack_of_ops(x, layers, planar_output)
    y = reference.stack(x, layers) if unit is None else stock_open_stack(x, unit, layers)
    return y.contiguous(memory_format=memory_format(planar_output))

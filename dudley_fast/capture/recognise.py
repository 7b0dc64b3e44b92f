"""What a single module computes, where that is certain.

Types must match exactly, and hooks and patches must be absent, since any of those can do anything.
"""

import functools
import itertools
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import _get_current_function_mode_stack

from .. import checks
from ..nn import WNConv1d, WNConv2d, WNLinear
from ..nn.layers import WNLayer
from ..plan.geometry import Geometry, conv_geometry, same_padding
from ..specs import Layer

# The number of dimensions of each layer's batched input.
INPUT_DIMENSIONS: dict[type, int] = {
    nn.Linear: 2,
    WNLinear: 2,
    nn.Conv1d: 3,
    WNConv1d: 3,
    nn.Conv2d: 4,
    WNConv2d: 4,
}
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
METHODS = ("__call__", "_call_impl", "forward", "_conv_forward")
# The functions that stock modules call by name, and that a patch may therefore replace.
FUNCTIONS: dict[type, tuple[Any, str]] = {
    nn.ConvTranspose2d: (F, "conv_transpose2d"),
    nn.BatchNorm2d: (F, "batch_norm"),
    nn.ReLU: (F, "relu"),
    nn.LeakyReLU: (F, "leaky_relu"),
    nn.Dropout: (F, "dropout"),
    nn.Dropout1d: (F, "dropout1d"),
    nn.Dropout2d: (F, "dropout2d"),
    _WeightNorm: (torch, "_weight_norm"),
}


def original_class(module: nn.Module) -> Any:
    """`module`'s class before `accelerate` and any parametrizations."""
    kind = type(module)
    if "parametrizations" in module._modules and len(kind.__bases__) == 1:  # FSDP's class has two
        kind = kind.__base__  # type: ignore[assignment]
    return vars(kind).get("accelerates", kind)


def is_accelerated(module: nn.Module) -> bool:
    return hasattr(type(module), "accelerates")


def is_bare(module: nn.Module, allowed_pre_hooks: int = 0) -> bool:
    """Whether calling `module` does nothing but run its class's `forward`."""
    return not (
        len(module._forward_pre_hooks) > allowed_pre_hooks
        or module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or not vars(module).keys().isdisjoint(METHODS)
        or _has_any_global_hook()
    )


def is_unpatched(kind: Any) -> bool:
    """Whether one of torch's classes, or of ours, still runs the code that it came with."""
    home = FUNCTIONS.get(kind)
    methods = kind.__call__, kind._call_impl, kind.forward, getattr(kind, "_conv_forward", None)
    return are_genuine(kind, methods, home and getattr(*home)) and has_stock_convs()


def has_stock_call(module: nn.Module) -> bool:
    return origin(type(module)._call_impl) == (nn.Module.__module__, "Module")


def has_stock_convs() -> bool:
    """Nothing is fused where convs are patched or intercepted: our back ends call them too."""
    # The mode of `torch.set_default_device` only places new tensors.
    if torch._C._len_torch_function_stack() and not all(
        hasattr(mode, "device") for mode in _get_current_function_mode_stack()
    ):
        return False
    return F.conv2d is torch.conv2d and F.conv1d is torch.conv1d and F.linear is torch._C._nn.linear


@functools.lru_cache(maxsize=256)
def are_genuine(kind: type, methods: tuple[Any, ...], function: Any) -> bool:
    """By where the code was written, since a patch may be older than this module."""
    homes = {(base.__module__, base.__name__) for base in kind.__mro__}
    if not all(origin(method) in homes for method in methods if method is not None):
        return False
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == FUNCTIONS[kind][1]
    return function is None or origin(function) == (F.__name__, FUNCTIONS[kind][1])


def origin(function: Any) -> tuple[str, str] | None:
    """The module and the outermost definition that hold its code, whatever `wraps` says."""
    if not isinstance(function, FunctionType):
        return None
    return function.__globals__.get("__name__", ""), function.__code__.co_qualname.split(".")[0]


def is_a(module: nn.Module, *kinds: type) -> bool:
    return type(module) in kinds and is_bare(module) and is_unpatched(type(module))


def may_fuse(module: nn.Module) -> bool:
    """Whether `module` is, or holds, anything like a layer whose call could be captured."""
    kind = original_class(module)
    if kind.forward is nn.Module.forward or isinstance(module, WNLayer):
        return False
    if kind.__module__.startswith("torch.") and not isinstance(module, nn.Sequential):
        return kind in INPUT_DIMENSIONS
    return any(tensor.ndim > 1 for tensor in itertools.chain(module.parameters(), module.buffers()))


def is_committee(model: nn.Module) -> bool:
    """Whether `model` holds several blocks that are worth capturing one by one."""
    members = (m for m in model.modules() if original_class(m) not in INPUT_DIMENSIONS)
    return sum(may_fuse(member) for member in members if member is not model) > 1


def is_identity(module: nn.Module) -> bool:
    return is_a(module, nn.Identity) or (is_a(module, *DROPOUTS) and not module.training)


def activation_slope(module: Any) -> float | None:
    if is_a(module, nn.ReLU):
        return 0.0
    if is_a(module, nn.LeakyReLU) and module.negative_slope >= 0:
        return float(module.negative_slope)
    return None


def normalised_weight(module: Any) -> tuple[Tensor, Tensor] | None:
    """(v, g) under either of torch's weight norms, with one norm a filter."""
    hook = next(iter(module._forward_pre_hooks.values()), None)
    if type(hook) is WeightNorm and (hook.name, hook.dim) == ("weight", 0):
        return module.weight_v, module.weight_g
    if parametrize.is_parametrized(module, "weight"):
        steps = module.parametrizations["weight"]
        if len(steps) == 1 and type(steps[0]) is _WeightNorm and steps[0].dim == 0:
            return steps.original1, steps.original0
    return None


def weight_of(module: Any, dimensions: int) -> tuple[Tensor, Tensor | None] | None:
    """(v, g) under either of torch's weight norms or ours, or (weight, None) under none."""
    if isinstance(module, WNLayer):
        plain = is_bare(module) and "parametrizations" not in module._modules
        return (module.weight_v, module.weight_g) if plain else None
    pair = normalised_weight(module)
    if "parametrizations" in module._modules:
        if pair is None or len(module.parametrizations) > 1 or not is_bare(module):
            return None
        steps = module.parametrizations["weight"]
        if not (is_bare(steps) and is_a(steps[0], _WeightNorm)):
            return None
    elif not is_bare(module, allowed_pre_hooks=int(pair is not None)):
        return None
    if pair is not None:
        checks.weight_norm(
            pair[0].shape, pair[1].shape, dimensions
        )  # torch's own kernel would write out of bounds
    for hook in module._forward_pre_hooks.values():
        hook(module, ())  # keeps `module.weight` current for whoever reads it
    return pair or (module.weight, None)


def as_layer(module: Any, dimensions: int) -> Layer | None:
    """`module` as a fused layer on an input with so many dimensions, if it is one."""
    kind = type(module) if type(module) in INPUT_DIMENSIONS else original_class(module)
    if (
        INPUT_DIMENSIONS.get(kind) != dimensions
        or not is_unpatched(kind)
        or (weight := weight_of(module, dimensions)) is None
    ):
        return None
    v, g = weight
    if not isinstance(v, Tensor) or v.ndim != dimensions or v.numel() == 0:
        return None
    slope = module.negative_slope if isinstance(module, WNLayer) else None
    if dimensions == 2:
        return Layer(Geometry(v.shape[1], v.shape[0], is_linear=True), slope, v, g, module.bias)
    padding = module.padding
    if padding == "valid":
        padding = (0,) * (dimensions - 2)
    elif padding == "same":
        padding, extra = same_padding(v.shape[2:], module.dilation)
        if any(extra):
            return None
    options = module.stride, padding, module.dilation
    if module.padding_mode != "zeros" or any(len(option) != dimensions - 2 for option in options):
        return None
    return Layer(conv_geometry(v.shape, *options, module.groups), slope, v, g, module.bias)


def is_plain_sequence(module: nn.Module, ignore_hooks: bool = False) -> bool:
    """A Sequential whose call is just its children's, in order."""
    kind = original_class(module)
    return (
        isinstance(module, nn.Sequential)
        and kind.forward is nn.Sequential.forward
        and kind.__iter__ is nn.Sequential.__iter__
        and kind.__call__ is nn.Module.__call__
        and kind._call_impl is nn.Module._call_impl
        and is_unpatched(nn.Sequential)
        and (ignore_hooks or is_bare(module))
    )


def leaves(sequence: nn.Sequential) -> Iterator[nn.Module]:
    for module in sequence:
        if isinstance(module, nn.Sequential) and is_plain_sequence(module):
            yield from leaves(module)
        else:
            yield module

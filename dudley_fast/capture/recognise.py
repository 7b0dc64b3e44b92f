"""What a single module computes, where that is certain.

Types must match exactly, and hooks and patches must be absent, since any of those can do anything.
"""

import functools
import itertools
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from .. import _torch
from ..nn import WNConv1d, WNConv2d, WNConvTranspose1d, WNConvTranspose2d, WNLinear
from ..nn.layers import WNLayer

# The number of dimensions of each layer's batched input.
INPUT_DIMENSIONS: dict[type, int] = {
    **dict.fromkeys((nn.Linear, WNLinear), 2),
    **dict.fromkeys((nn.Conv1d, nn.ConvTranspose1d, WNConv1d, WNConvTranspose1d), 3),
    **dict.fromkeys((nn.Conv2d, nn.ConvTranspose2d, WNConv2d, WNConvTranspose2d), 4),
}
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
METHODS = (
    "__call__",
    _torch.CALL_WITH_HOOKS,
    "forward",
    _torch.CONV_FORWARD,
    _torch.INSTANCE_NORM_FORWARD,
)
# The functions that stock modules call by name, and that a patch may therefore replace.
FUNCTIONS: dict[type, tuple[Any, str]] = {
    nn.ConvTranspose1d: (F, "conv_transpose1d"),
    nn.ConvTranspose2d: (F, "conv_transpose2d"),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d), (F, "batch_norm")),
    **dict.fromkeys((nn.InstanceNorm1d, nn.InstanceNorm2d), (F, "instance_norm")),
    nn.GroupNorm: (F, "group_norm"),
    nn.ReLU: (F, "relu"),
    nn.LeakyReLU: (F, "leaky_relu"),
    nn.ELU: (F, "elu"),
    nn.Dropout: (F, "dropout"),
    nn.Dropout1d: (F, "dropout1d"),
    nn.Dropout2d: (F, "dropout2d"),
    _torch.WeightNormStep: (torch, _torch.WEIGHT_NORM),
}


def original_class(module: nn.Module) -> Any:
    """`module`'s class before `accelerate` and any parametrizations."""
    kind = type(module)
    if (
        "parametrizations" in _torch.children_of(module) and len(kind.__bases__) == 1
    ):  # FSDP's class has two
        kind = kind.__base__  # type: ignore[assignment]
    return vars(kind).get("accelerates", kind)


def is_accelerated(module: nn.Module) -> bool:
    return hasattr(type(module), "accelerates")


def is_bare(module: nn.Module, allowed_pre_hooks: int = 0) -> bool:
    """Whether calling `module` does nothing but run its class's `forward`."""
    return not (
        len(_torch.pre_hooks_of(module)) > allowed_pre_hooks
        or any(_torch.later_hooks_of(module))
        or not vars(module).keys().isdisjoint(METHODS)
        or _torch.has_global_hooks()
    )


def is_unpatched(kind: Any) -> bool:
    """Whether one of torch's classes, or of ours, still runs the code that it came with."""
    home = FUNCTIONS.get(kind)
    methods = tuple(getattr(kind, name, None) for name in METHODS)
    return are_genuine(kind, methods, home and getattr(*home)) and has_stock_convs()


def has_stock_call(module: nn.Module) -> bool:
    return origin(getattr(type(module), _torch.CALL_WITH_HOOKS)) == (nn.Module.__module__, "Module")


def has_stock_convs() -> bool:
    """Nothing is fused where convs are patched or intercepted: our back ends call them too."""
    # The mode of `torch.set_default_device` only places new tensors.
    if _torch.function_mode_count() and not all(
        hasattr(mode, "device") for mode in _torch.function_modes()
    ):
        return False
    return (F.conv1d, F.conv2d, F.linear) == (torch.conv1d, torch.conv2d, _torch.nn_builtins.linear)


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


def is_stock_layer(module: nn.Module) -> bool:
    home: str = original_class(module).__module__
    return home.startswith("torch.") and not isinstance(module, nn.Sequential)


def may_fuse(module: nn.Module) -> bool:
    """Whether `module` is, or holds, anything like a layer whose call could be captured."""
    kind = original_class(module)
    if isinstance(module, WNLayer | torch.jit.ScriptModule) or kind.forward is nn.Module.forward:
        return False
    if is_stock_layer(module):
        return kind in INPUT_DIMENSIONS
    return any(tensor.ndim > 1 for tensor in itertools.chain(module.parameters(), module.buffers()))


def is_committee(model: nn.Module) -> bool:
    """Whether `model` holds several blocks that are worth capturing one by one."""
    members = (m for m in model.modules() if original_class(m) not in INPUT_DIMENSIONS)
    return sum(may_fuse(member) for member in members if member is not model) > 1


def normalised_weight(module: Any) -> tuple[Tensor, Tensor] | None:
    """(v, g) under either of torch's weight norms, with one norm a filter."""
    hook = next(iter(_torch.pre_hooks_of(module).values()), None)
    if type(hook) is WeightNorm and (hook.name, hook.dim) == ("weight", 0):
        return module.weight_v, module.weight_g
    if parametrize.is_parametrized(module, "weight"):
        steps = module.parametrizations["weight"]
        if len(steps) == 1 and type(steps[0]) is _torch.WeightNormStep and steps[0].dim == 0:
            return steps.original1, steps.original0
    return None


def is_plain_sequence(module: nn.Module, ignore_hooks: bool = False) -> bool:
    """A Sequential whose call is just its children's, in order."""
    kind = original_class(module)
    return (
        isinstance(module, nn.Sequential)
        and kind.forward is nn.Sequential.forward
        and kind.__iter__ is nn.Sequential.__iter__
        and kind.__call__ is nn.Module.__call__
        and has_stock_call(module)
        and is_unpatched(nn.Sequential)
        and (ignore_hooks or is_bare(module))
    )

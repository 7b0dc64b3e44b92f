"""`accelerate`: gives a module a subclass of its own class, whose `forward` runs the fused ops."""

import copy
import functools
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from .. import _torch
from ..capture.lazy_weight import LazyWeight
from ..capture.recognise import is_accelerated, original_class
from ..capture.running import CAPTURE, OWN_FORWARD, ROUTE, Route, fused_forward, route, unroute
from ..dispatch import is_traced
from ..nn.keys import adopt_keys
from ..nn.layers import WNLayer
from .copying import allow_pickling, detach_into, own_reduction, pickles_itself, reduce_parametrized

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes `model` run on the fused ops, in place, and returns it.

    Its parameters, state_dict keys, hooks and results stay as they were. What cannot be fused
    runs as before, and `explain` says which that is.
    """
    inner = unwrapped(checked(model))
    if isinstance(inner, torch.jit.ScriptModule | torch.fx.GraphModule):
        return model
    if type(inner).forward is nn.Module.forward:  # a container
        accelerate_children(inner)
    else:
        rebase(inner, accelerated_class(original_class(inner)))
    for module in inner.modules():
        forget_graphs(module)
        allow_pickling(module)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate` on `model` and on every module in it, in place, and returns it."""
    for module in checked(model).modules():
        module.__class__ = restored_class(type(module))
        forget_graphs(module)
        if type(weight := vars(module).get("weight")) is LazyWeight:
            vars(module)["weight"] = weight.computed()
    return model


def restored_class(kind: Any) -> Any:
    """Parametrizations and FSDP put classes of their own on top of ours."""
    if "accelerates" in vars(kind):
        return kind.accelerates
    if not hasattr(kind, "accelerates") and kind.__reduce_ex__ is not reduce_parametrized:
        return kind
    members = {name: each for name, each in vars(kind).items() if each is not reduce_parametrized}
    return type(kind.__name__, tuple(map(restored_class, kind.__bases__)), members)


def checked(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    return model


def forget_graphs(module: nn.Module) -> None:
    vars(module).pop(CAPTURE, None)
    unroute(module)
    if is_accelerated(module) and "forward" in vars(module):
        route(module)  # a wrapper, such as that of Hugging Face's `prepare`, hides the class's own


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = _torch.children_of(model).get(_torch.COMPILED_MODULE)
    return model if inner is None else unwrapped(inner)


def accelerate_children(model: nn.Module) -> None:
    for child in model.children():
        is_stock = original_class(child).__module__.startswith("torch.")
        holds_modules = isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        if (holds_modules or not is_stock) and not isinstance(child, WNLayer):
            accelerate(child)


def rebase(module: nn.Module, kind: type) -> None:
    """Sets `module`'s class. That of its parametrizations stays on top, where torch expects it."""
    if parametrize.is_parametrized(module):
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


def blank(kind: type) -> Any:
    """Pickled models name this function, so it must stay where it is."""
    return object.__new__(accelerated_class(kind))


@functools.cache
def accelerated_class(kind: Any) -> type:
    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or not is_accelerated(self):  # a wrapper may hold this past `restore`
            return kind.forward(self, *args, **kwargs)
        return fused_forward(self, kind.forward, args, kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        if pickles_itself(kind):
            return own_reduction(self, kind, protocol)
        return blank, (kind,), self.__getstate__()

    def deepcopy(self: Any, memo: dict[int, Any]) -> Any:
        detach_into(memo, self)
        if hasattr(kind, "__deepcopy__"):
            replica = kind.__deepcopy__(self, memo)
        elif pickles_itself(kind):
            replica = copy._reconstruct(self, memo, *own_reduction(self, kind, 4))  # type: ignore[attr-defined]
        else:
            replica = memo[id(self)] = object.__new__(type(self))
            replica.__setstate__(copy.deepcopy(kind.__getstate__(self), memo))
        if isinstance(replica, nn.Module) and not is_accelerated(replica):
            accelerate(replica)
        if isinstance(vars(self).get(ROUTE), Route):
            route(replica)
        return replica

    def replicate(self: nn.Module) -> Any:
        for module in self.modules():
            unroute(module)  # a replica would share it, and call the module on the first device
        return getattr(kind, _torch.REPLICATE)(self)

    def load(self: nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, module in self.named_modules():
            adopt_keys(module, state_dict, f"{prefix}{name}." if name else prefix)
        getattr(kind, _torch.LOAD_STATE)(self, state_dict, prefix, *args)

    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "accelerates": kind,
        "forward": forward,
        OWN_FORWARD: forward,
        "__reduce_ex__": reduce,
        "__deepcopy__": deepcopy,
        _torch.LOAD_STATE: load,
        _torch.REPLICATE: replicate,
    }
    return type(kind.__name__, (kind,), members)

"""`accelerate`: gives a module a subclass of its own class, whose `forward` runs the fused ops."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from ..dispatch import is_traced
from ..nn.keys import adopt_keys
from ..nn.layers import WNLayer
from .capture import Capture, CaptureError
from .copying import allow_pickling, detach_into
from .recognise import is_plain_sequence, original_class
from .request import Finding, listener
from .sequential import needs_no_capture, run_sequence

Model = TypeVar("Model", bound=nn.Module)

CAPTURE = "_dudley_fast_capture"


def accelerate(model: Model) -> Model:
    """Makes `model` run on the fused ops, in place, and returns it.

    Its parameters, state_dict keys, hooks and results stay as they were. What cannot be fused
    runs as before, and `explain` says which that is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    inner = unwrapped(model)
    if isinstance(inner, torch.jit.ScriptModule | torch.fx.GraphModule):
        return model
    if type(inner).forward is nn.Module.forward:  # a container
        accelerate_children(inner)
    else:
        rebase(inner, accelerated_class(original_class(inner)))
        vars(inner).pop(CAPTURE, None)
    for module in inner.modules():
        allow_pickling(module)
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")  # of `torch.compile`
    return model if inner is None else unwrapped(inner)


def accelerate_children(model: nn.Module) -> None:
    for child in model.children():
        is_stock = original_class(child).__module__.startswith("torch.")
        holds_modules = isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        is_settled = isinstance(child, WNLayer) or CAPTURE in vars(child)
        if (holds_modules or not is_stock) and not is_settled:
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
    plain_forward = kind.forward

    @functools.wraps(plain_forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return plain_forward(self, *args, **kwargs)
        return fused_forward(self, plain_forward, args, kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank, (kind,), self.__getstate__()

    def deepcopy(self: Any, memo: dict[int, Any]) -> Any:
        detach_into(memo, self)
        if hasattr(kind, "__deepcopy__"):
            return kind.__deepcopy__(self, memo)
        replica = memo[id(self)] = object.__new__(type(self))
        replica.__setstate__(copy.deepcopy(kind.__getstate__(self), memo))
        return replica

    def load(self: nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, module in self.named_modules():
            adopt_keys(module, state_dict, f"{prefix}{name}." if name else prefix)
        kind._load_from_state_dict(self, state_dict, prefix, *args)

    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "accelerates": kind,
        "forward": forward,
        "__reduce_ex__": reduce,
        "__deepcopy__": deepcopy,
        "_load_from_state_dict": load,
    }
    return type(kind.__name__, (kind,), members)


def fused_forward(model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def as_it_is() -> Any:
        if is_sequence:
            return run_sequence(model, args[0])
        return forward(model, *args, **kwargs)

    is_sequence = len(args) == 1 and not kwargs and is_plain_sequence(model, ignore_hooks=True)
    if is_sequence and (work := needs_no_capture(model, args[0])):
        return work()
    # Dynamo stands aside for dispatch modes, and is not made for DataParallel's threads.
    if torch._C._len_torch_dispatch_stack() or getattr(model, "_is_replica", False):
        return as_it_is()

    capture = vars(model).get(CAPTURE) or Capture()
    vars(model)[CAPTURE] = capture
    failure = capture.failure
    if failure is None:
        try:
            return capture(model, forward, args, kwargs)
        except CaptureError as error:
            failure = f"{type(model).__name__}.forward could not be captured: {error}"
        accelerate_children(model)
    if (heard := listener()) is not None:
        heard.append((model, Finding([], False, failure)))
    result = as_it_is()
    capture.failure = failure  # only now, because bad input fails the capture too
    return result

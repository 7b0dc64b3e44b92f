"""Holds Dynamo to Python's meaning while it traces for us.

Left to itself, it draws from `random` once, answers `np.random` from torch's generator, looks
through caches, drops a Function's second order, and misses a method that is replaced later.
"""

import inspect
import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import repeat
from operator import attrgetter, is_
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .. import _torch
from .lazy_weight import LazyWeight

# What these modules answer differs from one call to the next.
FICKLE_MODULES = {
    "random": "it draws from Python's `random`",
    "numpy.random": "it draws from `np.random`",
    "time": "it reads the clock",
    "datetime": "it reads the clock",
}
# These cache pure functions only.
TRUSTED_CACHES = ("torch", "einops", "dudley_fast")
CALLS = ("__call__", _torch.CALL_WITH_HOOKS)  # which Dynamo steps over
CODE = attrgetter("__code__")
NUMPY_NUMBERS = (np.float64, np.float32, np.int64, np.int32)
NUMPY_REDUCTIONS = (np.prod, np.sum, np.mean, np.max, np.min, np.round, np.clip)


def objection_to(value: Any) -> str | None:
    """Why code that uses `value` must run as it is."""
    if type(value) in (MethodType, BuiltinMethodType) and value.__self__ is not None:
        value = value.__self__
    kind = type(value)
    if issubclass(kind, type) and issubclass(value, torch.autograd.Function):
        return f"it calls {value.__name__}, a custom autograd Function"
    if issubclass(kind, nn.RNNBase):
        return f"it calls {kind.__name__}, a recurrent layer"
    if issubclass(kind, random.Random):
        return FICKLE_MODULES["random"]
    if value is os.environ or value is os.getenv:
        return "it reads an environment variable"
    if value is checkpoint:
        return "it calls a checkpoint"
    if kind is ModuleType:
        home = value.__name__
    else:
        is_code = kind in (type, FunctionType) or kind.__name__.startswith("cython_function")
        home = (value if is_code else kind).__module__
    return next((why for n, why in FICKLE_MODULES.items() if f"{home}.".startswith(f"{n}.")), None)


class Watch:
    """The functions that graphs have taken in, under the names by which Python finds them."""

    def __init__(self) -> None:
        self.places: set[tuple[int, str]] = set()
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.functions: list[Any] = []
        self.written_in_python: list[Any] = []
        self.code: list[CodeType] = []

    def add(self, owner: Any, name: str) -> None:
        if (id(owner), name) in self.places:
            return
        self.places.add((id(owner), name))
        self.owners.append(owner)
        self.names.append(name)
        self.functions.append(function := getattr(owner, name))
        if hasattr(function, "__code__"):
            self.written_in_python.append(function)
            self.code.append(function.__code__)

    def holds(self) -> bool:
        now = [*map(getattr, self.owners, self.names, repeat(None))]
        return now == self.functions and all(map(is_, map(CODE, self.written_in_python), self.code))


class Trace:
    """What Dynamo met in one frame."""

    def __init__(self) -> None:
        self.dynamo = _torch.dynamo()
        self.objection: Exception | None = None
        self.values: list[Any] = []
        self.code: list[CodeType] = []

    def refuse(self, reason: str) -> NoReturn:
        error = self.dynamo.unsupported(reason)
        self.objection = self.objection or error  # Dynamo may catch it and go on
        raise error

    def wrap(self, original: Callable[..., Any], builder: Any, value: Any) -> Any:
        """Sees each value that the traced code reads."""
        if reason := objection_to(value):
            self.refuse(reason)
        if type(value) in NUMPY_NUMBERS and value == value:
            builder.install_guards(self.dynamo.guards.EQUALS_MATCH)
            return self.dynamo.constant(value.item())
        if type(value) is LazyWeight:
            return self.traced_weight(builder, value)
        self.code = builder.tx.output.tracing_context.traced_code
        self.values.append(value)
        return original(builder, value)

    def traced_weight(self, builder: Any, weight: LazyWeight) -> Any:
        """For code that reads a layer's `.weight` before it calls the layer."""
        builder.install_guards(self.dynamo.guards.TYPE_MATCH)
        variable = partial(self.dynamo.variable, builder.tx)
        source = partial(self.dynamo.attribute_source, builder.source)
        arguments = [variable(weight.v, source("v")), variable(weight.g, source("g")), variable(0)]
        return variable(_torch.weight_norm).call_function(builder.tx, arguments, {})

    def call_wrapper(self, original: Callable[..., Any], variable: Any, *call: Any) -> Any:
        function = variable.wrapper_obj
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        if hasattr(function, "cache_info") and package not in TRUSTED_CACHES:
            self.refuse(f"it calls {function.__name__}, whose results are cached")
        return original(variable, *call)

    def call_numpy(
        self, original: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any
    ) -> Any:
        """A number that NumPy computes from constants is a constant."""
        function = variable.value
        is_pure = isinstance(function, np.ufunc) or function in NUMPY_REDUCTIONS + NUMPY_NUMBERS
        if is_pure and not kwargs and all(arg.is_python_constant() for arg in args):
            result = function(*(arg.as_python_constant() for arg in args))
            if type(result) in NUMPY_NUMBERS:
                return self.dynamo.constant(result.item())
        return original(variable, tx, args, kwargs)

    def add_to(self, watch: Watch) -> None:
        traced = set(self.code)
        for kind in {
            value if issubclass(type(value), type) else type(value) for value in self.values
        }:
            for base in kind.__mro__:
                for name, member in vars(base).items():
                    if code_of(member) in traced or (base is nn.Module and name in CALLS):
                        watch.add(kind, name)
        for value in self.values:
            if issubclass(type(value), nn.Module):
                for name, member in vars(value).items():
                    if type(member) is MethodType:
                        watch.add(value, name)
            if inspect.isroutine(value):
                name = getattr(value, "__name__", "")
                for space in (torch, F):
                    if vars(space).get(name) is value:
                        watch.add(space, name)


def code_of(member: Any) -> CodeType | None:
    function = member.__func__ if type(member) in (classmethod, staticmethod) else member
    return function.__code__ if type(function) is FunctionType else None


@contextmanager
def routed(owner: type, name: str, detour: Callable[..., Any]) -> Iterator[None]:
    original = vars(owner)[name]

    def method(variable: Any, *args: Any, **kwargs: Any) -> Any:
        return detour(original, variable, *args, *kwargs.values())

    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def faithful_trace(watch: Watch) -> Iterator[None]:
    """Dynamo is changed only while this holds its lock, so no other compilation sees it."""
    trace = Trace()
    with trace.dynamo.lock, ExitStack() as stack:
        stack.enter_context(routed(*trace.dynamo.reads_a_value, trace.wrap))
        stack.enter_context(routed(*trace.dynamo.calls_numpy, trace.call_numpy))
        stack.enter_context(routed(*trace.dynamo.calls_a_wrapper, trace.call_wrapper))
        try:
            yield
        finally:
            if trace.objection is not None:
                raise trace.objection
    trace.add_to(watch)

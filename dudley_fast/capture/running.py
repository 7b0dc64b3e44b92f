"""Runs a module's `forward` on the fused ops: whole if it can be captured, else piece by piece."""

import functools
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..autograd import curves
from ..dispatch import is_traced
from . import coverage
from .breaks import FRAMEWORK, CaptureError
from .capturing import Capture, Postponed
from .recognise import (
    INPUT_DIMENSIONS,
    has_stock_call,
    has_stock_convs,
    is_a,
    is_accelerated,
    is_bare,
    may_fuse,
    original_class,
)
from .request import Break, Finding, findings_so_far
from .splitting import Source, source_of, split
from .written import run_in_stretches, run_without_capture

CAPTURE = "_dudley_fast_capture"
OWN_FORWARD = "_dudley_fast_forward"  # an accelerated class's, whatever is patched over it
ROUTE = _torch.CALL_OVERRIDE
LAYERS = tuple(INPUT_DIMENSIONS)
CONVS = torch.conv1d, torch.conv2d, torch.conv_transpose1d, torch.conv_transpose2d


class Runner:
    """One function in one mode: its graphs, and what runs where there is none."""

    def __init__(self, function: Any, source: Source | None = None) -> None:
        self.function, self.source = function, source
        self.code: CodeType | None = getattr(function, "__code__", None)
        self.capture = Capture()
        self.in_pieces: Callable[..., Any] | None = None
        self.cause: Break | None = None

    def __call__(self, owner: nn.Module, args: Any, kwargs: Any, defers: bool = False) -> Any:
        try:
            return self.capture(owner, self.function, args, kwargs, defers)
        except Postponed as postponed:
            failed = False
            if self.cause is None:
                self.cause = Break(*self.place(), str(postponed))
                route_children(owner)
        except CaptureError as error:
            failed = True
            self.cause = error.as_break(self.place())
            route_children(owner)
            self.in_pieces = self.in_pieces or self.cut(owner, error)
        if (findings := findings_so_far()) is not None:
            findings.append((owner, self.finding(owner, self.cause)))
        result = self.without_a_graph(args, kwargs)
        if failed:  # only now, because bad input fails the capture too
            self.capture.pace.failed = True
        return result

    def without_a_graph(self, args: Any, kwargs: Any) -> Any:
        if is_sequence_call(self.function, args[1:], kwargs):
            return run_in_stretches(*args)
        return (self.in_pieces or self.function)(*args, **kwargs)

    def place(self) -> tuple[str, int]:
        return (self.code.co_filename, self.code.co_firstlineno) if self.code else ("", 0)

    def finding(self, owner: nn.Module, cause: Break) -> Finding:
        whole = f"{type(owner).__name__}.forward could not be captured whole"
        return Finding([], False, f"{whole}: {cause}", (cause,))

    def cut(self, owner: nn.Module, error: CaptureError) -> Callable[..., Any] | None:
        file, _ = self.place()
        line = next((frame.lineno for frame in error.frames if frame.filename == file), None)
        source = self.source or source_of(self.function)
        if line is None or source is None:
            return None
        if not source.tree.lineno <= line <= (source.tree.body[-1].end_lineno or 0):
            return None
        pieces = Pieces(owner, error)
        return split(source, line, pieces.runner, pieces.follow)


class Pieces:
    """Runs the parts of a function that was split. In a loop, each layer gets its own graphs."""

    def __init__(self, owner: nn.Module, error: CaptureError) -> None:
        self.owner = weakref.ref(owner)
        self.members = {id(module) for module in owner.modules()}
        self.helpers = {
            (frame.filename, frame.name)
            for frame in error.frames
            if not frame.filename.startswith(FRAMEWORK)
        }
        self.runners: dict[tuple[Any, ...], Runner] = {}

    def runner(self, piece: Source) -> Callable[..., Any]:
        return functools.partial(self.run, piece.function, piece)

    def follow(self, callee: Any) -> Any:
        """A helper that holds the break is split in its turn, and a conv beside it is fused."""
        function = callee.__func__ if type(callee) is MethodType else callee
        code = getattr(function, "__code__", None)
        holds_break = type(code) is CodeType and (code.co_filename, code.co_name) in self.helpers
        if not (holds_break or any(function is conv for conv in CONVS)):
            return callee
        bound = () if function is callee else (callee.__self__,)
        return functools.partial(self.run, function, None, *bound)

    def run(self, function: Any, source: Source | None, /, *args: Any, **kwargs: Any) -> Any:
        owner = self.owner()
        if owner is None or cannot_capture(owner):
            return function(*args, **kwargs)
        # Closures of one code may be made anew for each call, so only the first is captured.
        code = id(getattr(function, "__code__", function))
        key = code, *[id(arg) for arg in args if id(arg) in self.members]
        if (runner := self.runners.get(key)) is None:
            runner = self.runners[key] = Runner(function, source)
        if runner.function is not function or runner.capture.is_idle:
            return function(*args, **kwargs)
        return runner(owner, args, kwargs)


class Runners:
    """One module's. A copy starts afresh."""

    def __init__(self) -> None:
        self.by_mode: dict[tuple[bool, bool], Runner] = {}
        self.is_counted = False  # whether a call's fused share has been looked at

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def run(
        self, model: nn.Module, forward: Any, args: Any, kwargs: Any, defers: bool = False
    ) -> Any:
        is_sequence = is_sequence_call(forward, args, kwargs)
        if is_sequence and (y := run_without_capture(model, args[0])) is not None:
            return y
        if cannot_capture(model):
            return (run_in_stretches if is_sequence else forward)(model, *args, **kwargs)
        mode = model.training, torch.is_grad_enabled()
        runner = self.by_mode.get(mode)
        if (
            runner is None
            or runner.function is not forward
            or runner.code is not getattr(forward, "__code__", None)
        ):
            old, runner = runner, Runner(forward)
            if old is not None:
                runner.capture.pace.graphs = old.capture.pace.graphs
            self.by_mode[mode] = runner
        if runner.capture.is_idle and isinstance(self, Route):
            return forward(model, *args, **kwargs)
        return runner(model, (model, *args), kwargs, defers)


def is_sequence_call(forward: Any, args: Any, kwargs: Any) -> bool:
    return forward is nn.Sequential.forward and len(args) == 1 and not kwargs


def cannot_capture(model: nn.Module) -> bool:
    """Dynamo stands aside for dispatch modes, has no guard on global hooks, and is not made for
    DataParallel's threads."""
    return bool(
        _torch.dispatch_mode_count()
        or _torch.has_global_hooks()
        or not has_stock_convs()
        or _torch.IS_REPLICA in vars(model)
    )


def fused_forward(
    model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, defers: bool = False
) -> Any:
    if (runners := vars(model).get(CAPTURE)) is None:
        runners = vars(model)[CAPTURE] = Runners()
    if runners.is_counted or cannot_capture(model) or not coverage.is_of_interest(model):
        return runners.run(model, forward, args, kwargs, defers)
    with coverage.warning_if_low(model):
        result = runners.run(model, forward, args, kwargs, defers)
        runners.is_counted = True
    return result


def call_or_defer(critic: Any, x: Any, args: Any, kwargs: Any) -> Any:
    """`critic(x, *args, **kwargs)`, or a `Chain` if its graph is one and no code stands between."""
    kind: Any = type(critic)
    if (
        "accelerates" in vars(kind)
        and kind.forward is getattr(kind, OWN_FORWARD)
        and kind.__call__ is nn.Module.__call__
        and has_stock_call(critic)
        and is_bare(critic)
        and getattr(critic, ROUTE) is None
    ):
        return fused_forward(critic, kind.accelerates.forward, (x, *args), kwargs, defers=True)
    return critic(x, *args, **kwargs)


class Route(Runners):
    """Takes the calls of a module that no graph covers, and leaves its class as it is."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = weakref.ref(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if is_traced():
            return _torch.call_with_hooks(module, *args, **kwargs)
        is_layer = isinstance(module, LAYERS) and len(args) == 1 and not kwargs
        if is_layer and (y := run_without_capture(module, args[0])) is not None:
            return y
        only_forward = is_bare(module) and has_stock_call(module)
        forward = original_class(module).forward if only_forward else _torch.call_with_hooks
        return self.run(module, forward, args, kwargs)


class CountingRoute(Route):
    """For a layer that no capture would change, but whose work counts in the fused share."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        y = _torch.call_with_hooks(module, *args, **kwargs)
        if args and not is_traced():
            coverage.note_call(module, args[0], y)
        return y


class EluRoute(Route):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        is_plain = not is_traced() and list(map(type, args)) == [torch.Tensor] and not kwargs
        if is_plain and is_a(module, nn.ELU) and not module.inplace:
            return curves.elu(args[0], module.alpha, in_place=False)
        return _torch.call_with_hooks(module, *args, **kwargs)


def route(module: nn.Module, kind: type[Route] = Route) -> None:
    if vars(module).get(ROUTE) is None:
        vars(module)[ROUTE] = kind(module)


def unroute(module: nn.Module) -> None:
    if isinstance(vars(module).get(ROUTE), Route):
        del vars(module)[ROUTE]


def route_children(model: nn.Module) -> None:
    for child in model.children():
        is_compiled = _torch.COMPILED_MODULE in _torch.children_of(child)
        if not is_compiled and not isinstance(child, torch.jit.ScriptModule):
            if not is_accelerated(child) and (may_fuse(child) or coverage.is_counted_alone(child)):
                route(child, Route if may_fuse(child) else CountingRoute)
            elif type(child) is nn.ELU:
                route(child, EluRoute)
            route_children(child)

"""Runs a module's `forward` on the fused ops: whole if it can be captured, else piece by piece."""

import functools
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _has_any_global_hook

from ..dispatch import is_traced
from .breaks import FRAMEWORK, CaptureError
from .capturing import Capture, Postponed
from .recognise import (
    has_stock_call,
    has_stock_convs,
    is_accelerated,
    is_bare,
    is_plain_sequence,
    may_fuse,
    original_class,
)
from .request import Break, Finding, listener
from .runs import longest_run
from .sequential import execute, needs_no_capture, report, run_sequence
from .splitting import Source, source_of, split

CAPTURE = "_dudley_fast_capture"
# Torch calls this in place of a module's hooks and `forward`, and leaves it out of copies.
ROUTE = "_compiled_call_impl"


class Runner:
    """One function in one mode: its graphs, and what runs where there is none."""

    def __init__(self, function: Any, source: Source | None = None) -> None:
        self.function, self.source = function, source
        self.code: CodeType | None = getattr(function, "__code__", None)
        self.capture = Capture()
        self.in_pieces: Callable[..., Any] | None = None
        self.cause: Break | None = None

    def __call__(self, owner: nn.Module, args: Any, kwargs: Any) -> Any:
        try:
            return self.capture(owner, self.function, args, kwargs)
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
        if (heard := listener()) is not None:
            heard.append((owner, self.finding(owner, self.cause)))
        result = self.without_a_graph(args, kwargs)
        if failed:  # only now, because bad input fails the capture too
            self.capture.pace.failed = True
        return result

    def without_a_graph(self, args: Any, kwargs: Any) -> Any:
        if self.function is nn.Sequential.forward and is_sequence_call(args[0], args[1:], kwargs):
            return run_sequence(*args)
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
        if not (holds_break or function is torch.conv1d or function is torch.conv2d):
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

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def run(self, model: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        is_sequence = forward is not whole_call and is_sequence_call(model, args, kwargs)
        if is_sequence and (work := needs_no_capture(model, args[0])):
            return work()
        if cannot_capture(model):
            return run_sequence(model, args[0]) if is_sequence else forward(model, *args, **kwargs)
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
        return runner(model, (model, *args), kwargs)


def is_sequence_call(model: nn.Module, args: Any, kwargs: Any) -> bool:
    return len(args) == 1 and not kwargs and is_plain_sequence(model, ignore_hooks=True)


def cannot_capture(model: nn.Module) -> bool:
    """Dynamo stands aside for dispatch modes, has no guard on global hooks, and is not made for
    DataParallel's threads."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or _has_any_global_hook()
        or not has_stock_convs()
        or "_is_replica" in vars(model)
    )


def fused_forward(model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if (runners := vars(model).get(CAPTURE)) is None:
        runners = vars(model)[CAPTURE] = Runners()
    return runners.run(model, forward, args, kwargs)


def whole_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


class Route(Runners):
    """Takes the calls of a module that no graph covers, and leaves its class as it is."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = weakref.ref(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if is_traced():
            return module._call_impl(*args, **kwargs)
        if len(args) == 1 and not kwargs and (run := longest_run([module], args[0])):
            report(module, [module], run.layers, args[0], reason="it is a layer by itself")
            return execute(run, args[0])
        only_forward = is_bare(module) and has_stock_call(module)
        forward = original_class(module).forward if only_forward else whole_call
        return self.run(module, forward, args, kwargs)


def route(module: nn.Module) -> None:
    if vars(module).get(ROUTE) is None:
        vars(module)[ROUTE] = Route(module)


def unroute(module: nn.Module) -> None:
    if isinstance(vars(module).get(ROUTE), Route):
        del vars(module)[ROUTE]


def route_children(model: nn.Module) -> None:
    for child in model.children():
        if "_orig_mod" not in child._modules and not isinstance(child, torch.jit.ScriptModule):
            if may_fuse(child) and not is_accelerated(child):
                route(child)
            route_children(child)

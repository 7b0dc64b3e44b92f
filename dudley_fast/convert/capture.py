"""Captures a module's forward pass with Dynamo, and runs the rewritten graph.

Dynamo's guards are what keep results right: it captures anew when a shape that the code branches
on, an attribute, a mode or a hook has changed, and it replays the code's side effects.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from .graph import Program
from .request import Finding, listener

SETTINGS = {
    # Training and eval, with and without gradients, for several sets of shapes.
    "recompile_limit": 32,
    # By default, a hook added or a parameter frozen after the capture would go unnoticed.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    # This would cut the graph at DDP's buckets.
    "optimize_ddp": False,
    "suppress_errors": False,
}

serial_numbers = itertools.count()
executed: ContextVar[list[Finding]] = ContextVar("dudley_fast_executed")


def rewrite(captured: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    program = Program(captured, inputs)

    def run(*inputs: Any) -> Sequence[Any]:
        executed.get().append(program.finding)
        return program(*inputs)

    return run


def entry(model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(model, *args, **kwargs)


class CaptureError(Exception):
    """Nothing has run yet, so the module can still run as it is."""

    def __init__(self, error: Exception) -> None:
        lines = str(getattr(error, "inner_exception", error)).strip().splitlines() or [repr(error)]
        # The first line is only a heading where the module's own code has raised.
        details = [line.partition("got ")[2] for line in lines if "fake tensors" in line]
        super().__init__(next(filter(None, details), lines[0]))


def compiled_entry(backend: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    # Dynamo keeps graphs, limits and shape statistics by code object and by name.
    code = entry.__code__.replace(co_name=f"accelerated_{next(serial_numbers)}")
    own_entry = FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
    compiled = torch.compile(own_entry, backend=backend, fullgraph=True, dynamic=dynamic)
    weakref.finalize(compiled, forget, own_entry).atexit = False
    return compiled


def forget(function: FunctionType) -> None:
    """Dynamo's cache lies outside the garbage collector's sight."""
    torch._C._dynamo.eval_frame.reset_code(function.__code__)


class Captured(NamedTuple):
    graph: GraphModule
    inputs: Sequence[Any]
    returned: list[int]  # the graph's outputs that the module returns; hooks may add others


def captured_graph(model: nn.Module, x: Tensor) -> Captured:
    """The graph of one call, hooks and all. It is run once."""
    calls = []

    def keep(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            calls.append((graph, inputs, graph(*inputs)))
            return calls[-1][2]

        return run

    compiled = compiled_entry(keep, dynamic=False)
    try:
        with torch._dynamo.config.patch(SETTINGS):
            result = compiled(model, called_on_a_copy, (x,), {})
    except Exception as error:
        raise CaptureError(error) from error
    graph, inputs, outputs = calls.pop()  # Dynamo keeps `keep` for good
    places = {id(output): k for k, output in enumerate(outputs)}
    return Captured(graph, inputs, [places[id(y)] for y in tree_leaves(result) if id(y) in places])


def called_on_a_copy(model: nn.Module, x: Tensor) -> Any:
    return model(x.clone())  # so that even a model with no ops has a graph, and may write to x


class Capture:
    """One module's graphs. A copy starts afresh."""

    def __init__(self) -> None:
        self.compiled: Callable[..., Any] | None = None
        self.failure: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __call__(
        self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        self.compiled = self.compiled or compiled_entry(rewrite)
        findings: list[Finding] = []
        token = executed.set(findings)
        try:
            with torch._dynamo.config.patch(SETTINGS):
                result = self.compiled(model, forward, args, kwargs)
        except Exception as error:
            if findings:
                raise
            raise CaptureError(error) from error
        finally:
            executed.reset(token)
        if (heard := listener()) is not None:
            heard += [(model, finding) for finding in findings]
        return result

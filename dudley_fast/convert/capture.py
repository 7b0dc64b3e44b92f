"""Captures a module's forward pass with Dynamo, and runs the rewritten graph.

Dynamo's guards are what keep results right: it captures anew when a shape that the code branches
on, an attribute, a mode or a hook has changed, and it replays the code's side effects.
"""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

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
        if self.compiled is None:
            # Dynamo keeps graphs, limits and shape statistics by code object and by name.
            code = entry.__code__.replace(co_name=f"accelerated_{next(serial_numbers)}")
            own_entry = FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
            self.compiled = torch.compile(own_entry, backend=rewrite, fullgraph=True)
        findings: list[Finding] = []
        token = executed.set(findings)
        try:
            with torch._dynamo.config.patch(SETTINGS):
                result = self.compiled(model, forward, args, kwargs)
        except Exception as error:
            if findings:
                raise
            cause = getattr(error, "inner_exception", error)
            raise CaptureError(str(cause).strip().partition("\n")[0]) from error
        finally:
            executed.reset(token)
        if (heard := listener()) is not None:
            heard += [(model, finding) for finding in findings]
        return result

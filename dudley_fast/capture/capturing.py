"""Runs a function's rewritten graphs, and captures new ones at the pace that `pacing` allows."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

from .. import _torch
from . import coverage
from .breaks import CaptureError
from .graph import Program
from .meaning import Watch
from .pacing import Pace
from .recognise import is_committee
from .request import findings_so_far
from .tracing import compiled_entry


class Call(NamedTuple):
    owner: nn.Module  # layers are named from here
    capture: "Capture"
    deferred_input: Tensor | None  # a chain on this input is to be handed back unrun


current: ContextVar[Call] = ContextVar("dudley_fast_call")


class Postponed(Exception):
    """The call fits no graph, and none is to be captured now. Nothing has run yet."""


def rewrite(captured: GraphModule, inputs: Sequence[Any], returned: int | None) -> Any:
    owner, capture, _ = current.get()
    if findings_so_far() is not None:
        name_modules(captured, owner)
    for node in captured.graph.nodes:
        if node.op == "call_method" and hasattr(Tensor, node.target):
            capture.watch.add(Tensor, node.target)
    program = Program(captured, captured.graph, inputs, returned)
    capture.is_idle = not (program.fuses or capture.pace.graphs)
    capture.pace.note_graph()

    def run(*inputs: Any) -> Sequence[Any]:
        owner, _, deferred_input = current.get()
        if (findings := findings_so_far()) is not None:
            findings.append((owner, program.finding))
        if (tally := coverage.current.get()) is not None:
            tally.add(*program.multiply_adds)
        if (chain := program.chain) and inputs[chain.source] is deferred_input:
            return chain.deferred(inputs)
        return program(*inputs)

    return run


def name_modules(captured: GraphModule, owner: nn.Module) -> None:
    """Dynamo names a module after the variable that held it."""
    paths = {str(id(module)): name for name, module in owner.named_modules()}
    for node in captured.graph.nodes:
        stack = node.meta.get("nn_module_stack", {})
        for key, (_, kind) in stack.items():
            if (path := paths.get(key.partition("@")[0])) is not None:
                stack[key] = f"L['model'].{path}", kind


def before_capture() -> None:
    owner, capture, _ = current.get()
    if not capture.is_due and (reason := capture.pace.reason_to_wait(is_committee(owner))):
        raise Postponed(reason)


def by_keywords(function: Callable[..., Any], /, **kwargs: Any) -> Any:
    return function(**kwargs)


class Capture:
    """One function's graphs."""

    def __init__(self) -> None:
        self.pace = Pace()
        self.watch = Watch()
        self.compiled: Callable[..., Any] | None = None
        self.is_due = False  # a failed capture is being tried again
        self.is_idle = False  # it had nothing to fuse

    def __call__(
        self, owner: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any, defers: bool
    ) -> Any:
        """`function(*args, **kwargs)`, or else `Postponed` or `CaptureError`.

        If the caller `defers`, it may get a `Chain` on the argument after the module.
        """
        pace = self.pace
        pace.note_call((*args, *kwargs.values()))
        if pace.by_members:
            raise Postponed
        self.is_due = pace.failed and not pace.graphs
        if self.is_due and not pace.is_due():
            raise Postponed  # there is no graph to look for
        if self.compiled is None or not self.watch.holds():
            self.watch = Watch()
            self.compiled = compiled_entry(rewrite, self.watch, before_capture)
        if not args:
            function, args = by_keywords, (function,)
        token = current.set(Call(owner, self, args[1] if defers else None))
        try:
            result = self.compiled(args[0], function, args[1:], kwargs)
        finally:
            current.reset(token)
        self.is_idle |= not pace.graphs
        return result


class Captured(NamedTuple):
    graph: GraphModule
    inputs: Sequence[Any]
    returned: list[int]  # the graph's outputs that the module returns; hooks may add others


def captured_graph(model: nn.Module, x: Tensor) -> Captured:
    """The graph of one call, hooks and all. It is run once."""
    calls = []

    def keep(graph: GraphModule, examples: Sequence[Any], _: int | None) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            calls.append((graph, inputs, graph(*inputs)))
            return calls[-1][2]

        return run

    try:
        result = compiled_entry(keep, Watch(), dynamic=False)(model, called_on_a_copy, (x,), {})
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(error) from error
    graph, inputs, outputs = calls.pop()  # Dynamo keeps `keep` for good
    places = {id(output): k for k, output in enumerate(outputs)}
    return Captured(
        graph, inputs, [places[id(y)] for y in _torch.tree_leaves(result) if id(y) in places]
    )


def called_on_a_copy(model: nn.Module, x: Tensor) -> Any:
    return model(x.clone())  # so that even a model with no ops has a graph, and may write to x

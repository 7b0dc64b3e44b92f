"""Dynamo, set up to capture one function whole or not at all.

Its guards are what keep results right: it captures anew when a shape that the code branches on, an
attribute, a mode or a hook has changed, and it replays the code's side effects.
"""

import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch.distributions import Distribution
from torch.fx import Graph, GraphModule

from .. import _torch
from .breaks import CaptureError
from .meaning import Watch, faithful_trace

SETTINGS = {
    # `pacing` decides how many graphs there are.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    # By default, a hook added or a parameter frozen after the capture would go unnoticed.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    # Nor would a layer's new class or a function's new default, in torch 2.11.
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    # This would cut the graph at DDP's buckets.
    "optimize_ddp": False,
    "suppress_errors": False,
}

serial_numbers = itertools.count()


def entry(model: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = forward(model, *args, **kwargs)
    return returned(result) if type(result) is torch.Tensor else result


def returned(result: torch.Tensor) -> torch.Tensor:
    """Marks the output that nothing takes but the caller. A side effect would have its own."""
    return result


def unmarked(graph: Graph) -> int | None:
    """Removes the mark, and tells which output had it."""
    for mark in graph.find_nodes(op="call_function", target=returned):
        outputs = graph.output_node().args[0]
        place = outputs.index(mark) if isinstance(outputs, tuple | list) else None
        mark.replace_all_uses_with(mark.args[0])
        graph.erase_node(mark)
        return place
    return None


def compiled_entry(
    backend: Callable[[GraphModule, Sequence[Any], int | None], Callable[..., Any]],
    watch: Watch,
    before_capture: Callable[[], None] = lambda: None,
    dynamic: bool | None = None,
) -> Callable[..., Any]:
    """An `entry` with graphs of its own, which are right for as long as `watch` holds."""
    validates = _torch.validates_distributions()
    dynamo = _torch.dynamo()
    # Dynamo keeps graphs, limits and shape statistics by code object and by name.
    code = entry.__code__.replace(co_name=f"accelerated_{next(serial_numbers)}")
    space = {"__name__": __name__, "__builtins__": __builtins__, "torch": torch}
    space["returned"] = torch.compiler.allow_in_graph(returned)
    own_entry = FunctionType(code, space)

    def without_the_mark(captured: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        place = unmarked(captured.graph)
        captured.recompile()
        return backend(captured, inputs, place)

    context: Any = dynamo.optimize(without_the_mark, nopython=True, dynamic=dynamic)
    Distribution.set_default_validate_args(validates)  # which Dynamo turns off for the process
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE
        return entry
    convert = context.callback

    def on_miss(frame: Any, *args: Any) -> Any:
        if frame.f_code is not code:
            return convert(frame, *args)
        before_capture()
        try:
            with dynamo.configured(SETTINGS), faithful_trace(watch):
                return convert(frame, *args)
        except Exception as error:
            raise CaptureError(error) from error

    setattr(on_miss, _torch.WRAPPED_CALLBACK, convert)
    context.callback = on_miss
    compiled: Callable[..., Any] = context(own_entry)
    weakref.finalize(compiled, forget, own_entry).atexit = False
    return compiled


def forget(function: FunctionType) -> None:
    """Dynamo's cache lies outside the garbage collector's sight."""
    _torch.forget_compiled(function.__code__)

"""Replays a training step as a CUDA graph."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from . import checks
from ._torch import tree_map_only
from .backends.gpu.tuner import Tuner
from .capture.lazy_weight import LazyWeight

Returned = TypeVar("Returned")

# Each graph holds a step's memory, so inputs of yet other shapes run without one.
MAX_GRAPHS = 8


def kept_histories() -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The tensors with an autograd graph that any module holds as plain attributes."""
    for module in [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]:
        for name, value in list(vars(module).items()):
            if issubclass(type(value), Tensor) and value.grad_fn is not None:
                yield module, name, value


class DerivedWeights:
    """The attributes that a step recomputes, as the old weight norm's hook does `.weight`.

    Each keeps its parameters' gradient accumulators alive until the next is made, and so for ever
    on the stream of the first call. On any other than the capture's, they abort the capture.
    """

    def __init__(self) -> None:
        self.places: list[tuple[weakref.ref[nn.Module], str]] | None = None

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Around a step, so that no accumulator passes in or out. The first step shows where."""
        if self.places is None:
            old = weakref.WeakValueDictionary({id(t): t for _, _, t in kept_histories()})
            yield
            self.places = [
                (weakref.ref(module), name)
                for module, name, value in kept_histories()
                if id(value) not in old or isinstance(value, LazyWeight)  # which outlasts a step
            ]
        else:
            self.detach()
            yield
        self.detach()

    def detach(self) -> None:
        for module, name in self.places or ():
            attributes = getattr(module(), "__dict__", {})
            if isinstance(attributes.get(name), Tensor):
                attributes[name] = attributes[name].detach()


def detached_step(step: Callable[..., Returned], inputs: Sequence[Tensor]) -> Returned:
    # Fresh aliases, so that a step which calls `requires_grad_()` leaves the buffers alone.
    outputs = step(*(tensor.detach() for tensor in inputs))
    detached: Returned = tree_map_only(Tensor, Tensor.detach, outputs)
    return detached


class Recording:
    """The step for one set of input shapes: run `warmup` times, then captured, then replayed."""

    def __init__(self, step: Callable[..., Any], inputs: Sequence[Tensor], warmup: int) -> None:
        self.step, self.calls_to_warm = step, warmup
        self.stream = torch.cuda.Stream(inputs[0].device)
        self.inputs = [torch.empty_like(tensor) for tensor in inputs]
        self.derived_weights = DerivedWeights()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.outputs: Any = None

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        if self.calls_to_warm:
            return self.warm_up()
        if self.graph is None:
            self.graph = self.capture()
        self.graph.replay()  # capturing ran nothing
        return self.outputs

    def warm_up(self) -> Any:
        # On the capture's stream, because autograd ties a parameter's gradient to its first stream.
        current, put_off = torch.cuda.current_stream(), Tuner.contests_put_off
        self.stream.wait_stream(current)
        with self.derived_weights.cut_off(), torch.cuda.stream(self.stream):
            outputs = detached_step(self.step, self.inputs)
        current.wait_stream(self.stream)
        # Kernels that this call began to compile are chosen in the next, which cannot be a capture.
        self.calls_to_warm = max(self.calls_to_warm - 1, int(Tuner.contests_put_off > put_off))
        return outputs

    def capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with self.derived_weights.cut_off():
            gc.collect()  # a dead graph that is freed during a capture would abort it
            # Thread-local, so that a DataLoader's pinning thread may go on.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.outputs = detached_step(self.step, self.inputs)
        return graph


def can_capture(inputs: Sequence[Tensor]) -> bool:
    return inputs[0].is_cuda


class graphed(Generic[Returned]):
    """`step`, replayed as a CUDA graph. Each call takes exactly one step, on any device.

    The first `warmup` calls run as usual, which compiles and tunes the kernels. `step` takes
    tensors, must not read a value back to the host, and should start with `zero_grad()`; its
    optimisers need `capturable=True`. The tensors returned are detached, and the next call
    overwrites them. Python-side state, such as a float learning rate, is frozen at capture.
    """

    def __init__(self, step: Callable[..., Returned], warmup: int = 3) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function, not {type(step).__name__}")
        self.step = step
        self.warmup = checks.whole_number("warmup", warmup, least=1)
        self.recordings: dict[object, Recording] = {}

    def __call__(self, *inputs: Tensor) -> Returned:
        if not inputs or not all(isinstance(tensor, Tensor) for tensor in inputs):
            raise TypeError("a graphed step's inputs must be one or more tensors")
        for index, tensor in enumerate(inputs):
            checks.same_device(f"input {index}", tensor, "input 0", inputs[0])
            if tensor.requires_grad:
                raise ValueError(f"input {index} requires grad, but no gradient leaves a graph")
        key = tuple(
            (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in inputs
        )
        known = key in self.recordings
        if not can_capture(inputs) or (not known and len(self.recordings) == MAX_GRAPHS):
            return detached_step(self.step, inputs)
        with torch.cuda.device_of(inputs[0]):
            if not known:
                self.recordings[key] = Recording(self.step, inputs, self.warmup)
            outputs: Returned = self.recordings[key](inputs)
        return outputs

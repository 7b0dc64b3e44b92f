"""Replays a training step as a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import checks

Returned = TypeVar("Returned")

# Each graph holds a step's memory, so inputs of yet other shapes run without one.
MAX_GRAPHS = 8


class Recording:
    """The step for one set of input shapes: run `warmup` times, then captured, then replayed."""

    def __init__(self, step: Callable[..., Any], inputs: Sequence[Tensor], warmup: int) -> None:
        self.step, self.calls_to_warm = step, warmup
        self.stream = torch.cuda.Stream(inputs[0].device)
        self.inputs = [torch.empty_like(tensor) for tensor in inputs]
        self.graph: torch.cuda.CUDAGraph | None = None
        self.outputs: Any = None

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        if self.calls_to_warm:
            self.calls_to_warm -= 1
            return self.warm_up()
        if self.graph is None:
            graph = torch.cuda.CUDAGraph()
            # Thread-local, so that a DataLoader's pinning thread may go on.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.outputs = self.step(*self.inputs)
            self.graph = graph
        self.graph.replay()  # capturing ran nothing
        return self.outputs

    def warm_up(self) -> Any:
        # On the capture's stream, because autograd ties a parameter's gradient to its first stream.
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            outputs = self.step(*self.inputs)
        current.wait_stream(self.stream)
        return outputs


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
            return self.detached_step(*inputs)
        with torch.cuda.device_of(inputs[0]):
            if not known:
                self.recordings[key] = Recording(self.detached_step, inputs, self.warmup)
            outputs: Returned = self.recordings[key](inputs)
        return outputs

    def detached_step(self, *inputs: Tensor) -> Returned:
        # Fresh aliases, so that a step which calls `requires_grad_()` leaves the buffers alone.
        outputs = self.step(*(tensor.detach() for tensor in inputs))
        detached: Returned = tree_map_only(Tensor, Tensor.detach, outputs)
        return detached

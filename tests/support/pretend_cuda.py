"""`torch.cuda` with two GPUs, as far as this project uses it. Work runs on the CPU, at once."""

import contextlib
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

SYNCS = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default


def tensors_in(tree):
    return [value for value in tree_leaves(tree) if isinstance(value, torch.Tensor)]


class NoSyncs(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in SYNCS, "the host waits for the GPU"
        return func(*args, **(kwargs or {}))


class Graph(NoSyncs):
    """As a CUDA graph: capture changes nothing, and replay redoes the work on the same memory."""

    def __init__(self):
        super().__init__()
        self.steps, self.before = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # Detached, because holding a gradient itself would change how autograd accumulates it.
        kept_args, kept_kwargs = detached((args, kwargs or {}))
        for tensor in tensors_in((kept_args, kept_kwargs)):
            if (storage := tensor.untyped_storage()) not in self.before:
                self.before[storage] = storage.clone()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "aten" and not func.is_view and "empty" not in func.__name__:
            self.steps.append((func, kept_args, kept_kwargs, detached(tensors_in(result))))
        return result

    def record_launch(self, launch, args, options):
        self.steps.append((launch, detached(args), options, []))

    def undo(self):
        for storage, contents in self.before.items():
            storage.copy_(contents)
        self.before.clear()

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, outputs in self.steps:
            for output, result in zip(outputs, tensors_in(func(*args, **kwargs)), strict=True):
                if output.untyped_storage() is not result.untyped_storage():
                    output.data.copy_(result)


def detached(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class Stream:
    cuda_stream = 0

    def __init__(self, device=None):
        pass

    def wait_stream(self, stream):
        assert isinstance(stream, Stream)


class Event:
    def __init__(self, enable_timing=False):
        self.clock = time.perf_counter if enable_timing else None

    def record(self):
        self.time = self.clock()

    def synchronize(self):
        pass

    def elapsed_time(self, end_event):
        return (end_event.time - self.time) * 1e3


def index_of(device):
    if isinstance(device, int):
        return device
    assert torch.device(device).type == "cuda", device
    return torch.device(device).index or 0


def answers(value):
    return lambda self, device=None: value


class Cuda:
    CUDAGraph, Stream, Event = Graph, Stream, Event

    is_available = answers(True)
    device_count = answers(2)
    get_device_name = answers("Stand-in GPU")
    get_device_capability = answers((9, 0))
    mem_get_info = answers((2**36, 2**36))
    memory_allocated = answers(0)
    max_memory_allocated = answers(1)
    reset_peak_memory_stats = empty_cache = _sleep = answers(None)

    def __init__(self):
        self.index, self.active_stream = 0, Stream()
        self.capturing, self.sync_guard = None, contextlib.ExitStack()
        self.default_generators = [torch.Generator(), torch.Generator()]

    @contextlib.contextmanager
    def setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def current_device(self):
        return self.index

    def device(self, device):
        index = index_of(device)
        return self.setting("index", self.index if index < 0 else index)

    def device_of(self, obj):
        return self.device(obj.get_device())

    def current_stream(self, device=None):
        return self.active_stream

    def stream(self, stream):
        return self.setting("active_stream", stream)

    def synchronize(self, device=None):
        assert not self.capturing, "the host waits for the GPU"

    def set_sync_debug_mode(self, debug_mode):
        self.sync_guard.close()
        if debug_mode == "error":
            self.sync_guard.enter_context(NoSyncs())

    def is_current_stream_capturing(self):
        return self.capturing is not None

    @contextlib.contextmanager
    def graph(self, cuda_graph, stream, capture_error_mode):
        with (
            self.stream(stream),
            self.setting("capturing", cuda_graph),
            torch.random.fork_rng(devices=[]),
            cuda_graph,
        ):
            yield
        cuda_graph.undo()

    def get_rng_state(self, device):
        return self.default_generators[index_of(device)].get_state()

    def set_rng_state(self, new_state, device):
        self.default_generators[index_of(device)].set_state(new_state)

"""`graphed`: its bookkeeping against a stand-in for CUDA graphs, and real replay on a GPU."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import dudley_fast as df
from dudley_fast import graphs
from dudley_fast.train import Trainer

from .support import cases, plain


def tensors_in(tree):
    return [value for value in tree_leaves(tree) if isinstance(value, torch.Tensor)]


class CpuGraph(TorchDispatchMode):
    """As a CUDA graph: capture changes nothing, and replay redoes the ops on the same memory."""

    def __init__(self):
        super().__init__()
        self.ops, self.before = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a host sync in a capture"
        # Detached, because holding a gradient itself would change how autograd accumulates it.
        kept_args, kept_kwargs = tree_map_only(
            torch.Tensor, torch.Tensor.detach, (args, kwargs or {})
        )
        for tensor in tensors_in((kept_args, kept_kwargs)):
            if (storage := tensor.untyped_storage()) not in self.before:
                self.before[storage] = storage.clone()
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not func.is_view:
            outputs = [tensor.detach() for tensor in tensors_in(result)]
            self.ops.append((func, kept_args, kept_kwargs, outputs))
        return result

    @contextlib.contextmanager
    def capture(self, **options):
        with torch.random.fork_rng(devices=[]), self:
            yield
        for storage, contents in self.before.items():
            storage.copy_(contents)

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, outputs in self.ops:
            results = tensors_in(func(*args, **kwargs))
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result)


@pytest.fixture(params=["stand-in", "gpu"])
def place(request, monkeypatch):
    if request.param == "gpu":
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
        return torch.device("cuda")
    monkeypatch.setattr(graphs, "can_capture", lambda inputs: True)
    for name in ("Stream", "current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", CpuGraph)
    monkeypatch.setattr(torch.cuda, "graph", CpuGraph.capture)
    return torch.device("cpu")


def test_each_call_takes_one_step_and_python_stops_running(place):
    total, python_calls = torch.zeros((), device=place), []

    def step(x):
        python_calls.append(len(x))
        return {"total": total.add_(x.sum()).clone()}

    fast, expected = df.graphed(step, warmup=2), 0
    for value in range(1, 8):
        for size in (3, 5):
            expected += size * value
            assert fast(torch.full((size,), float(value), device=place))["total"].item() == expected
    assert python_calls == [3, 5] * 3


def test_many_shapes_do_not_hold_many_graphs(place):
    fast = df.graphed(lambda x: x.sum(), warmup=1)
    for size in [*range(1, 20)] * 3:
        assert fast(torch.ones(size, device=place)).item() == size
    assert len(fast.recordings) == graphs.MAX_GRAPHS


def test_the_trainers_replay_equals_its_eager_steps(place):
    networks = cases.tiny_generator().to(place), cases.tiny_critic().to(place)
    batches = torch.randint(256, (7, 4, 3, 8, 8), dtype=torch.uint8, device=place)

    def train(graph):
        trainer = Trainer(*copy.deepcopy(networks), latent_size=5, graph=graph)
        torch.manual_seed(1)
        losses = [trainer.step(batch).loss.clone() for batch in batches]
        if graph:
            assert next(iter(trainer.run_iteration.recordings.values())).graph is not None
        parts = trainer.critic, trainer.generator, trainer.objective
        return [
            *losses,
            *(value.double() for part in parts for value in part.state_dict().values()),
        ]

    # The Triton kernels repeat bit for bit, which cuDNN's need not.
    with df.use_backend("triton" if place.type == "cuda" else "aten"):
        plain.assert_close(train(graph=True), train(graph=False), tolerance=1e-6)


def test_on_a_cpu_it_only_calls_the_step():
    weight = torch.ones(2, requires_grad=True)
    fast = df.graphed(lambda x: (x * weight).sum())
    results = [fast(torch.full((2,), float(value))) for value in range(6)]
    assert [result.item() for result in results] == [0, 2, 4, 6, 8, 10]
    assert not any(result.requires_grad for result in results)

"""`graphed`, on a GPU or its stand-in."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import dudley_fast as df
from dudley_fast import cuda_graphs
from dudley_fast.backends.gpu.tuner import Tuner
from dudley_fast.train import Trainer

from .support import cases, plain


@pytest.fixture
def place(gpu):
    return torch.device("cuda")


@pytest.fixture
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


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
    assert len(fast.recordings) == cuda_graphs.MAX_GRAPHS


def test_a_dropped_step_frees_its_graph_at_once(place, without_the_collector):
    fast = df.graphed(lambda x: x.sum(), warmup=1)
    for _ in range(3):
        fast(torch.ones(2, device=place))
    graph = weakref.ref(next(iter(fast.recordings.values())).graph)
    del fast
    assert graph() is None


def test_a_graph_in_a_users_cycle_is_freed_before_the_next_capture(place, without_the_collector):
    x, alive = torch.ones(2, device=place), []
    cycle = [df.graphed(lambda x: x.sum(), warmup=1)]
    cycle.append(cycle)
    for _ in range(2):
        cycle[0](x)
    old = weakref.ref(cycle[0])

    def step(x):
        alive.append(old() is not None)
        return x + 1

    fast = df.graphed(step, warmup=1)
    fast(x)
    del cycle
    fast(x)
    assert alive == [True, False]


def test_no_capture_follows_a_call_that_put_off_tuning(place, monkeypatch):
    capturing = []

    def step(x):
        capturing.append(torch.cuda.is_current_stream_capturing())
        monkeypatch.setattr(
            Tuner, "contests_put_off", Tuner.contests_put_off + (len(capturing) < 3)
        )
        return x + 1

    fast = df.graphed(step, warmup=1)
    for _ in range(6):
        fast(torch.ones(2, device=place))
    assert capturing == [False, False, False, True]


class OldWeightNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.utils.weight_norm(nn.Conv1d(2, 2, 3)) for _ in range(2))

    def forward(self, x):
        return self.convs[1](self.convs[0](x).relu())


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("convert", [lambda model: model, df.accelerate], ids=["stock", "ours"])
def test_the_old_weight_norm_is_captured_between_eager_steps(convert, place, precision):
    batches = torch.randn(7, 3, 2, 9, device=place)

    def train(wrap):
        torch.manual_seed(1)
        model = convert(OldWeightNorm().to(place))
        optimiser = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimiser.zero_grad(set_to_none=False)
            model(x).square().mean().backward()
            optimiser.step()

        fast = wrap(step)
        for index, batch in enumerate(batches):
            (step if index in (0, 3) else fast)(batch)
        return fast, list(model.parameters())

    with df.use_backend("aten"):
        (fast, parameters), (_, truths) = (
            train(lambda step: df.graphed(step, 2)),
            train(lambda s: s),
        )
    assert next(iter(fast.recordings.values())).graph is not None
    plain.assert_close(parameters, truths, tolerance=1e-5)


def test_the_trainers_replay_equals_its_eager_steps(place, gpu):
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
    with df.use_backend("triton" if gpu else "aten"):
        plain.assert_close(train(graph=True), train(graph=False), tolerance=1e-6)


def test_on_a_cpu_it_only_calls_the_step():
    weight = torch.ones(2, requires_grad=True)
    fast = df.graphed(lambda x: (x * weight).sum())
    results = [fast(torch.full((2,), float(value))) for value in range(6)]
    assert [result.item() for result in results] == [0, 2, 4, 6, 8, 10]
    assert not any(result.requires_grad for result in results)

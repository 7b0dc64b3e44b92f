"""`df.benchmark`, and the measuring that it shares with bench/."""

import copy
import dataclasses
import pickle
import random
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import dudley_fast as df
from dudley_fast import doctor, measuring
from dudley_fast.benchmarking import comparison
from dudley_fast.benchmarking.twins import eager_twin

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(measuring, "FEWEST_ROUNDS", 1)
    monkeypatch.setattr(comparison, "TIMED_SECONDS", 0)


def images():
    return torch.randn(4, 3, 8, 8)


def chain():
    layers = nn.Conv2d(3, 8, 4, 2, 1), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(128, 1)
    return nn.Sequential(*layers)


@dataclasses.dataclass(slots=True)
class Verdict:
    scores: torch.Tensor
    extras: dict


class Restless(nn.Module):
    """Draws from every generator, keeps state, and writes to its input."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.spectral_norm(nn.Conv2d(3, 8, 3))
        self.second = parametrizations.weight_norm(nn.Conv2d(8, 8, 3))
        self.norm, self.unused = nn.BatchNorm2d(8), nn.Linear(1, 1)

    def forward(self, x, extra, gain=1.0):
        x.add_(extra["shift"] + random.random() + np.random.rand())
        features = self.norm(self.second(self.first(x + torch.randn_like(x)).relu()))
        labels = torch.distributions.Normal(features.mean(), 1.0)
        return Verdict(gain * features.mean((1, 2, 3)), {"of": [features, None, labels, x.long()]})


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed_all():
    torch.manual_seed(1), random.seed(1), np.random.seed(1)


@pytest.mark.parametrize("accelerated", [False, True])
def test_the_model_its_inputs_and_the_generators_stay_as_they_were(accelerated):
    model, x = Restless(), images().requires_grad_()
    model.norm.weight.grad = grad = torch.ones(8)
    if accelerated:
        df.accelerate(model)
    kinds, state = [type(each) for each in model.modules()], copy.deepcopy(model.state_dict())
    inputs = x.clone(), {"shift": torch.ones(3, 1, 1)}
    seed_all()
    result = df.benchmark(model, *inputs, gain=2.0)
    after = draws()
    seed_all()
    assert after == draws()
    assert max(result.output_error, result.gradient_error) < 1e-4
    assert kinds == [type(each) for each in model.modules()]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [p.grad for p in model.parameters() if p.grad is not None] == [grad]
    assert grad.eq(1).all()
    assert torch.equal(inputs[0], x)
    assert x.grad is None
    if not accelerated:
        with pytest.raises(RuntimeError, match="parametrized"):
            pickle.dumps(model.second)


@pytest.mark.parametrize("r1", [False, True])
def test_the_error_is_that_of_the_accelerated_copys_gradients(r1, monkeypatch):
    def spoiled(model):
        for parameter in model.parameters():
            parameter.register_hook(lambda grad: 1.25 * grad)
        return df.accelerate(model)

    assert df.benchmark(chain(), images(), r1=r1).gradient_error < 1e-5
    monkeypatch.setattr(comparison, "accelerate", spoiled)
    result = df.benchmark(chain(), images(), r1=r1)
    assert result.gradient_error == pytest.approx(0.25, rel=1e-3)
    assert result.output_error < 1e-5
    assert str(result).splitlines()[0] == f"Forward and backward{' with R1' * r1}, on cpu:"
    assert "2.5e-01 in the gradients" in str(result)
    assert f"{result.eager.seconds / result.accelerated.seconds:.2f}x eager" in str(result)


def test_r1_is_of_the_first_output_and_takes_further_inputs(monkeypatch):
    class Conditional(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = chain()

        def forward(self, x, labels):
            return {"scores": self.body(x) * labels, "other": x * 2}

    model, x, labels, seen = Conditional(), images(), torch.arange(4)[:, None], []

    def noted(*args):
        seen.append(df.scores_and_r1(*args))
        return seen[-1]

    monkeypatch.setattr(comparison, "scores_and_r1", noted)
    assert df.benchmark(model, x, labels, r1=True).gradient_error < 1e-5
    torch.testing.assert_close(seen[0], df.scores_and_r1(lambda x: model.body(x) * labels, x))


def test_the_eager_copy_runs_nothing_of_ours():
    class Doubled(df.WNConv1d):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(
        df.WNConv2d(3, 8, 3, padding=1, padding_mode="reflect", negative_slope=0.2),
        df.WNConvTranspose2d(8, 8, 1),
        nn.Unflatten(2, (2, 4)),
        df.WNConv3d(8, 8, 1),
        nn.Flatten(2),
        Doubled(8, 8, 5, 2, dilation=2, groups=2, negative_slope=0.0),
        df.WNConvTranspose1d(8, 4, 3, 2, 1, 1, negative_slope=0.1),
        df.WNLinear(56, 2),
    )
    layers = [getattr(df, name) for name in df.__all__ if name.startswith("WN")]
    assert all(any(isinstance(module, layer) for module in model) for layer in layers)
    x = images()
    y = eager_twin(df.accelerate(model))(x)
    torch.testing.assert_close(y, model(x))
    waiting = [y.grad_fn]
    while waiting:
        node = waiting.pop()
        assert not isinstance(node, BackwardCFunction)
        waiting += [below for below, _ in node.next_functions if below]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, "frozen"])
def test_without_gradients_it_times_the_forward_pass(mode):
    with torch.enable_grad() if mode == "frozen" else mode():
        result = df.benchmark(chain().requires_grad_(mode != "frozen"), images())
    assert (result.work, result.gradient_error) == ("Forward, on cpu", None)
    assert "gradients" not in str(result)


def test_the_callers_autocast_covers_the_forward_passes_only():
    model, seen = chain(), set()

    def note(module, inputs, scores):
        seen.add(scores.dtype)
        scores.register_hook(lambda _: seen.add(torch.is_autocast_enabled("cpu")))

    model.register_forward_hook(note)
    with torch.autocast("cpu", torch.bfloat16):
        assert df.benchmark(model, images()).gradient_error < 0.2
    assert seen == {torch.bfloat16, False}


def test_a_reentrant_checkpoint():
    class Checkpointed(nn.Conv2d):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    assert df.benchmark(Checkpointed(3, 8, 3), images().requires_grad_()).gradient_error < 1e-5


class Locked(nn.Identity):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: df.benchmark(torch.relu, images()), TypeError, "must be an nn.Module"),
        (lambda: df.benchmark(chain()), TypeError, "needs the model's inputs"),
        (lambda: df.benchmark(chain(), (4, 3, 8, 8)), TypeError, "needs the model's inputs"),
        (lambda: df.benchmark(chain(), images(), r1="yes"), ValueError, "r1 must be"),
        (lambda: df.benchmark(chain(), [images()], r1=True), TypeError, "first positional input"),
        (lambda: df.benchmark(nn.LazyLinear(2), images()), ValueError, "call it once first"),
        (lambda: df.benchmark(chain().to("meta"), images()), ValueError, "not on meta"),
        (lambda: df.benchmark(nn.Identity(), images().long()), TypeError, "no floating-point"),
        (lambda: df.benchmark(chain(), images()[:, :2]), RuntimeError, "the eager copy"),
        (lambda: df.benchmark(Locked(), images()), TypeError, "needs copy.deepcopy"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_peak_memory_counts_what_is_held_at_one_time():
    def work():
        torch.empty(3000, dtype=torch.uint8)
        return torch.empty(1000, dtype=torch.uint8), torch.empty(2500, dtype=torch.uint8)

    assert measuring.peak_bytes(work, CPU) == 3500


def test_turns_alternate_and_give_the_time_of_one_call():
    calls = []
    works = {"a": lambda: calls.append("a"), "b": lambda: calls.append("bb")}
    turns = measuring.Turns(works, CPU, turn_seconds=2, clock=lambda: len("".join(calls)))
    calls.clear()
    turns.run(2)
    assert calls == ["a", "a", "bb"] * 2
    assert turns.medians() == {"a": 1, "b": 2}


def test_it_prints_nothing_by_itself():
    program = (
        "import torch, dudley_fast as df; dudley = df.models.dudley_critic(32, 3, 4); "
        "dudley.append(torch.nn.utils.weight_norm(torch.nn.Linear(1, 1))); "
        "df.benchmark(dudley, torch.randn(2, 3, 32, 32))"
    )
    done = subprocess.run([sys.executable, "-Wignore", "-c", program], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_on_a_gpu(gpu):
    with df.use_backend("auto" if gpu else "aten"):
        result = df.benchmark(chain().cuda(), images().cuda(), r1=True)
    assert result.work.endswith("on cuda:0")
    assert result.gradient_error < 0.05
    assert result.accelerated.peak_bytes > 0


def test_doctors_line_notices_wrong_gradients(monkeypatch):
    monkeypatch.setattr(df.models, "dudley_critic", lambda f=df.models.dudley_critic: f(width=4))
    well, line = doctor.speed(CPU)
    assert well
    assert re.match(r"[\d.]+x eager for the paper's critic with R1", line)
    monkeypatch.setattr(comparison, "scores_and_r1", lambda f, x: (-f(x), x.new_zeros(len(x))))
    assert not doctor.speed(CPU)[0]

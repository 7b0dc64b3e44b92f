"""Two calls on the same parameters, whose gradients one node finishes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import dudley_fast as df
from dudley_fast import _torch
from dudley_fast.backends.cpu.backend import CpuBackend
from dudley_fast.convert.copying import copied

from .support import cases, plain
from .test_handover import NoGradient, penalty


class Critic(nn.Module):
    """All but the first conv and the head outweigh their pairs."""

    def __init__(self, width=96):
        super().__init__()
        self.first = nn.Conv2d(3, width, 3)
        self.heavy = parametrizations.weight_norm(nn.Conv2d(width, width, 3, padding=1))
        self.covering, self.head = nn.Conv2d(width, 64, 4), nn.Linear(64, 1)

    def features(self, x):
        x = F.leaky_relu(self.heavy(F.leaky_relu(self.first(x), 0.2)), 0.2)
        return x, self.head(F.leaky_relu(self.covering(x), 0.2).flatten(1))

    def forward(self, x):
        return self.features(x)[1]


class WithFeatures(Critic):
    forward = Critic.features


@pytest.fixture
def joined(monkeypatch):
    """How many pairs each weight gradient had, of those with another call's."""
    counts, original = [], CpuBackend.joint_weight_grad

    def noted(self, pairs, geometry, biased, sample_scale):
        counts.extend([len(pairs)] * (biased == 2))
        return original(self, pairs, geometry, biased, sample_scale)

    monkeypatch.setattr(CpuBackend, "joint_weight_grad", noted)
    with df.use_backend("native"):
        yield counts


def assert_as_in_eager(grads_of, model, calls=6, device="cpu"):
    """From the first call to the replays."""
    twin = copied(model := cases.shaken(model)).double()
    model = df.accelerate(model.to(device))
    for _ in range(calls):
        xs = torch.randn(3, 2, 3, 6, 6)
        ours = grads_of(model, *(x.to(device).requires_grad_() for x in xs))
        truth = grads_of(twin, *(x.double().requires_grad_() for x in xs))
        assert [each is None for each in ours] == [each is None for each in truth]
        plain.assert_close(*([g for g in each if g is not None] for each in (ours, truth)), 1e-4)


def by_backward(loss_of):
    def grads_of(model, *xs):
        model.zero_grad()
        loss_of(model, *xs).backward()
        return [each.grad for each in model.parameters()]

    return grads_of


def real_and_fake(model, a, b, _):
    return model(a).sin().sum() + model(b).cos().sum()


def own_penalty(model, a, b, _):
    return (y := model(a)).sin().sum() + penalty(y, a) + model(b).cos().sum()


def closed_form(model, a, b, _):
    scores, r1 = (df.scores_and_r1 if a.dtype == torch.float32 else plain.scores_and_r1)(model, a)
    return scores.sin().sum() + r1.sum() + model(b).cos().sum()


def three_calls(model, *xs):
    return sum(model(x).sin().sum() for x in xs)


def checkpointed(model, a, b, _):
    return sum(checkpoint(model, x, use_reentrant=False).sin().sum() for x in (a, b))


@pytest.mark.parametrize(
    ("loss_of", "pairs"),
    [(real_and_fake, 2), (own_penalty, 3), (closed_form, 2), (three_calls, 2), (checkpointed, 2)],
)
def test_heavy_layers_have_one_weight_gradient(loss_of, pairs, joined):
    assert_as_in_eager(by_backward(loss_of), Critic(), calls=1)
    assert joined == [pairs] * 2
    assert_as_in_eager(by_backward(loss_of), Critic())


LEFT_OUT = {
    "the earlier call": lambda model, a, b, _: [model(a), model(b)][1].sin().sum(),
    "the later call": lambda model, a, b, _: [model(a), model(b)][0].sin().sum(),
    "the earlier gradient": lambda m, a, b, _: NoGradient.apply(m(a)).sum() + m(b).sin().sum(),
    "the later gradient": lambda m, a, b, _: m(a).sin().sum() + NoGradient.apply(m(b)).sum(),
    "a sample": lambda model, a, b, _: model(a).sin().sum() + model(b[:1]).sin().sum(),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_calls_that_cannot_be_joined(name, joined):
    assert_as_in_eager(by_backward(LEFT_OUT[name]), Critic())
    assert not joined


@pytest.mark.parametrize("watched", [False, True])
def test_an_earlier_call_that_only_a_feature_reaches(watched, joined):
    def loss_of(model, a, b, _):
        feature = model(a)[0]
        if watched:
            feature.register_hook(torch.neg)
        return feature.sin().sum() + model(b)[1].sin().sum()

    assert_as_in_eager(by_backward(loss_of), WithFeatures())
    assert bool(joined) is not watched


def test_a_bias_of_its_own_keeps_a_call_apart(joined):
    def loss_of(model, a, b, _):
        doubled = {"covering.bias": 2 * model.covering.bias}
        return model(a).sin().sum() + torch.func.functional_call(model, doubled, b).sin().sum()

    assert_as_in_eager(by_backward(loss_of), Critic())
    assert not joined


def test_separate_passes_over_a_retained_graph_and_some_parameters(joined):
    def grads_of(model, a, b, _):
        first, second = model(a).sin().sum(), model(b).cos().sum()
        some, every = [model.covering.bias, a, b], list(model.parameters())
        wishes = (first + second, some), (second, every), (first, every), (first + second, every)
        return [g for loss, inputs in wishes for g in plain.grads(loss, inputs, retain_graph=True)]

    assert_as_in_eager(grads_of, Critic())
    assert joined


def test_gradients_of_the_gradients(joined):
    def loss_of(model, *xs):
        grads = plain.grads(real_and_fake(model, *xs), model.parameters(), create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    model = Critic()
    model.heavy = nn.Conv2d(96, 96, 3, padding=1)  # torch's weight norm has a wrong second order
    assert_as_in_eager(by_backward(loss_of), model)
    assert joined  # in the second backward pass


def test_a_closed_form_whose_own_gradient_no_kernel_can_read(joined, monkeypatch):
    monkeypatch.setattr("dudley_fast.autograd.whole_chain.bound_backward", lambda *_: None)
    assert_as_in_eager(by_backward(closed_form), Critic())


@pytest.fixture
def sums(monkeypatch):
    """How many gradients each launch added."""
    counts, original = [], _torch.add_to_each
    monkeypatch.setattr(_torch, "add_to_each", lambda a, b: counts.append(len(a)) or original(a, b))
    return counts


@pytest.mark.parametrize(
    ("loss_of", "launches"),
    [(real_and_fake, 1), (own_penalty, 1), (closed_form, 1), (three_calls, 2)],
)
def test_on_a_gpu_one_launch_adds_two_calls_gradients(loss_of, launches, device, sums):
    assert_as_in_eager(by_backward(loss_of), Critic(4), 1, device)
    assert sums == [9] * launches


@pytest.mark.parametrize("name", LEFT_OUT)
def test_on_a_gpu_a_missing_gradient_loses_no_other(name, device):
    assert_as_in_eager(by_backward(LEFT_OUT[name]), Critic(4), 1, device)


def test_calls_on_two_streams_stay_apart(device, sums, monkeypatch):
    streams = iter(range(2))
    monkeypatch.setattr("dudley_fast.autograd.siblings.current_stream", lambda _: next(streams))
    assert_as_in_eager(by_backward(real_and_fake), Critic(4), 1, device)
    assert not sums

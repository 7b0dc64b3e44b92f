"""A penalty's weight gradients, summed with the loss's in one launch a layer."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dudley_fast as df
from dudley_fast.autograd.passes import Passes
from dudley_fast.convert.copying import copied

from .support import cases, critics, plain


@pytest.fixture
def merged(monkeypatch):
    """For each weight gradient so far, whether it had two pairs."""
    seen, original = [], Passes.weight_grad

    def noted(self, *args, also=None, **others):
        seen.append(also is not None)
        return original(self, *args, also=also, **others)

    monkeypatch.setattr(Passes, "weight_grad", noted)
    return seen


def smooth_critic():
    first = nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.2), nn.ConvTranspose2d(4, 4, 2), nn.Tanh()
    return critics.pair(nn.Sequential(*first, nn.Conv2d(4, 2, 3)))


def images():
    return torch.randn(2, 3, 5, 5, dtype=torch.float64, requires_grad=True)


def assert_alike(loss_of, models, calls=1):
    for _ in range(calls):
        x, found = images(), []
        for model in models:
            model.zero_grad()
            loss_of(model, x).backward()
            found.append([each.grad for each in model.parameters()])
        assert [grad is None for grad in found[0]] == [grad is None for grad in found[1]]
        plain.assert_close(*([grad for grad in each if grad is not None] for each in found))


def penalty(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum()


def test_each_layer_has_one_weight_gradient(merged):
    def loss_of(model, x):
        return (y := model(x)).sin().sum() + penalty(y, x)

    assert_alike(loss_of, models := smooth_critic())
    assert merged == [True] * 3
    assert_alike(loss_of, models, calls=5)


def test_a_layer_that_only_the_penalty_reaches_answers_alone(merged):
    assert_alike(lambda model, x: penalty(model(x), x), smooth_critic())
    assert sorted(merged) == [False, True, True]


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda model, x: penalty(y := model(x), x) + penalty(y.exp(), x),
        lambda model, x: penalty(checkpoint(model, x, use_reentrant=False).exp(), x),
        lambda model, x: penalty(y := model(x), x) + NoGradient.apply(y).sum(),
    ],
    ids=["two penalties", "a checkpoint", "a node that gets no gradient"],
)
def test_other_graphs(loss_of, merged):
    assert_alike(loss_of, smooth_critic(), calls=5)
    assert any(merged)


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return None


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3)

    def forward(self, x):
        return (feature := self.first(x).relu()), self.last(feature).relu()


@pytest.mark.parametrize("watched", [False, True])
def test_a_loss_on_a_feature_below_the_penalised_layers(watched):
    def loss_of(model, x):
        feature, y = model(x)
        total = feature.sum() + penalty(y, x)
        if watched:
            feature.retain_grad()
        return total

    assert_alike(loss_of, critics.pair(Features()), calls=5)


def test_a_backward_pass_that_failed_leaves_nothing_for_the_next():
    x, found = images(), []
    for model in smooth_critic():
        y = model(x)
        loss = y.sum() + penalty(y, x)
        handle = y.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward(retain_graph=True)
        handle.remove()
        first = plain.grads(y.sum(), model.parameters(), retain_graph=True)
        found.append([*first, *plain.grads(loss, model.parameters())])
    plain.assert_close(*found)


def test_a_plans_node_that_runs_first_leaves_the_penalty_its_own(merged):
    model = cases.shaken(nn.Conv2d(3, 2, 3)).double()

    def loss_of(model, x):
        loss = penalty(y := model(x), x)
        y.grad_fn._set_sequence_nr(2**40)  # as if another thread had made it
        return loss + y.sum()

    assert_alike(loss_of, (df.accelerate(nn.Sequential(copied(model))), model))
    assert merged == [False, False]

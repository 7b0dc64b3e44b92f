"""A critic that returns its features is one Function, and its weights are prepared once."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import dudley_fast as df
from dudley_fast.backends.aten.backend import AtenBackend
from dudley_fast.convert.copying import copied

from .support import cases, plain
from .support.critics import Cube, compare, images, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def convs():
    return [nn.utils.weight_norm(nn.Conv2d(3, 3, 3)) for _ in range(3)]


class Featured(nn.Module):
    def __init__(self, taken=None):
        super().__init__()
        self.convs, self.taken = nn.ModuleList(convs()), taken

    def forward(self, x):
        features = []
        for conv in self.convs:
            x = F.leaky_relu(conv(x), 0.1)
            features.append(self.taken(x) if self.taken else x)
        return x.flatten(1), features


class RealAndFake(Featured):
    def forward(self, real, fake, between=lambda m: None):
        first = super().forward(real)
        between(self)
        return first, super().forward(fake)


def test_returned_features_are_outputs_of_one_function():
    (fast, twin), x = pair(Featured()), images()
    compare(fast, twin, x)
    losses = [sum(y.sin().sum() for y in model(x)[1]) for model in (fast, twin)]
    assert cases.graph_nodes(losses[0]).count("Stack") == 1


def test_a_feature_that_is_read_on_the_way_ends_its_run():
    (fast, twin), x = pair(Featured(torch.sin)), images()
    compare(fast, twin, x)
    assert cases.graph_nodes(fast(x)[0]).count("Stack") == 3


def halve(m):
    m.convs[0].weight_g.data.mul_(0.5)


@pytest.mark.parametrize(("between", "preparations"), [(lambda m: None, 1), (halve, 2)])
def test_weights_are_prepared_once_for_real_and_fake(between, preparations, monkeypatch):
    calls, prepare = [], AtenBackend.prepare
    monkeypatch.setattr(AtenBackend, "prepare", lambda *args: calls.append(1) or prepare(*args))
    (fast, twin), real, fake = pair(RealAndFake()), images(2, (3, 9, 7)), images(2, (3, 9, 7))
    ours, truths = (tree_leaves(model(real, fake, between)) for model in (fast, twin))
    assert len(calls) == preparations
    plain.assert_close(ours, truths)
    if preparations == 1:
        plain.assert_close(
            plain.grads(sum(y.sin().sum() for y in ours), [fake, *fast.parameters()]),
            plain.grads(sum(y.sin().sum() for y in truths), [fake, *twin.parameters()]),
        )


@pytest.mark.parametrize("order", [1, -1])
def test_real_and_fake_may_differ_in_format_and_so_in_back_end(order):
    class Twice(nn.Sequential):
        def forward(self, real, fake):
            return self[0](real) * self[0](fake)

    twin, x = Twice(nn.Conv2d(64, 96, 3, groups=8)), torch.randn(2, 64, 6, 6, requires_grad=True)
    both, found = [x, x.flip(0).contiguous(memory_format=torch.channels_last)][::order], []
    for model in df.accelerate(copied(twin)), twin:
        y = model(*both)
        found.append([y, *plain.grads(y.sum(), [*both, *model.parameters()])])
    plain.assert_close(*found, 1e-4)


class Unsourced(Featured):
    """Its layers are reached one by one."""

    def forward(self, x):
        import math  # noqa: F401

        return super(Unsourced, self).forward(Cube.apply(x))[0]  # noqa: UP008


class ReadsFirst(Featured):
    def forward(self, x):
        return super().forward(x.to(self.convs[0].weight.device))


ROUTES = {
    "written": lambda: nn.Sequential(*convs()),
    "captured": Featured,
    "read before the call": ReadsFirst,
    "past a break": Unsourced,
}


def first_conv(model):
    return next(module for module in model.modules() if isinstance(module, nn.Conv2d))


@pytest.mark.parametrize("route", ROUTES)
def test_the_old_weight_norm_computes_no_second_weight_and_still_reads_right(route):
    models, x = pair(ROUTES[route]()), images()
    fast, twin = models
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            loss = tree_leaves(model(x))[0].sum() + first_conv(model).weight.square().sum()
            (loss + Cube.apply(first_conv(model).weight).sum()).backward()
            optimiser.step()
    with torch.profiler.profile() as profile:
        y = tree_leaves(fast(x))[0]
    assert not [event for event in profile.events() if "aten::_weight_norm" in event.name]
    plain.assert_close([y], tree_leaves(twin(x))[:1])
    assert route != "read before the call" or cases.graph_nodes(y).count("Stack") == 1

    truth = first_conv(twin).weight
    assert list(fast.state_dict()) == list(twin.state_dict())
    assert b"dudley_fast" not in pickle.dumps(first_conv(fast))
    others = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), copied(fast), df.fold(fast)
    plain.assert_close([first_conv(model).weight for model in (fast, *others)], [truth] * 5)
    last = list(fast.modules())[-1]
    plain.assert_close(
        [nn.utils.remove_weight_norm(last).weight], [list(twin.modules())[-1].weight]
    )
    plain.assert_close(tree_leaves(fast(x)), tree_leaves(twin(x)))
    assert type(first_conv(df.restore(fast)).weight) is torch.Tensor
    plain.assert_close([first_conv(fast).weight], [truth])


class Scored(Featured):
    def forward(self, x):
        y, features = super().forward(x)
        return y.mean(1), features


def test_features_that_got_a_gradient_are_not_computed_twice_again():
    (fast, twin), x = pair(Scored()), images()
    scores, features = twin(x)
    r1 = torch.autograd.grad(scores.sum(), x, create_graph=True)[0].square().sum()
    truths = plain.grads(scores.sum() + r1 + features[0].sum(), twin.parameters())
    for takes_the_closed_form in (True, False):
        scores, r1, features = df.scores_and_r1(fast, x, has_aux=True)
        assert ("LinearisedGradient" in cases.graph_nodes(r1)) == takes_the_closed_form
        loss = scores.sum() + r1.sum() + features[0].sum()
        plain.assert_close(plain.grads(loss, fast.parameters()), truths)


RETURNED = {
    "a norm's result": lambda m, x: (
        y := m.norm(m.first(x)).relu(),
        m.head(m.second(y).flatten(1)),
    ),
    "a smooth op's": lambda m, x: (y := m.first(x).tanh(), m.head(m.second(y).flatten(1))),
    "one before a smooth op": lambda m, x: (y := m.first(x), m.head(m.second(y.tanh()).flatten(1))),
    "one with two readers": lambda m, x: (
        y := m.first(x).relu(),
        m.head((m.second(y) * y).flatten(1)),
    ),
    "a flattened one": lambda m, x: (y := m.first(x).relu().flatten(1), m.head(y)),
    "one before its activation": lambda m, x: (y := m.first(x), m.head(y.relu().flatten(1))),
}


@pytest.mark.parametrize("name", RETURNED)
def test_a_returned_value_retains_its_whole_gradient(name):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 1)
            self.norm, self.head, self.body = nn.BatchNorm2d(16), nn.Linear(144, 1), RETURNED[name]

        def forward(self, x):
            return self.body(self, x)

    twin, x, found = Model(), torch.randn(2, 3, 5, 5), []
    for model in twin, df.accelerate(copy.deepcopy(twin)):
        feature, scores = model(x)
        feature.retain_grad()
        (scores.square().sum() + feature.sum() / 100).backward(retain_graph=True)
        found.append([feature.grad])
    assert "Stack" in cases.graph_nodes(scores)
    plain.assert_close(*found, 1e-4)

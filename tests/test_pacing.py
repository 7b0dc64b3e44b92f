"""Captures take seconds, so they stop when inputs keep changing, and resume when they settle."""

import random

import pytest
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from dudley_fast.capture import pacing

from .support import cases, plain
from .support.critics import STEPS, Around, Step, compare, images, pair


class Period(nn.Module):
    def __init__(self, period):
        super().__init__()
        self.period, self.conv = period, nn.Conv1d(1, 2, 3)

    def forward(self, x):
        return F.leaky_relu(self.conv(-x if x.shape[-1] % self.period else x), 0.1)


class Periods(nn.Module):
    def __init__(self, *periods):
        super().__init__()
        self.critics = nn.ModuleList(map(Period, periods))

    def forward(self, x):
        return [critic(x) for critic in self.critics]


def captures(models, length):
    """How many graphs one call makes. It must be fused and right."""
    before, x = counters["stats"]["unique_graphs"], images(2, (1, length))
    ours, truths = (model(x) for model in models)
    plain.assert_close(ours, truths)
    assert all("Stack" in cases.graph_nodes(y) for y in ours)
    return counters["stats"]["unique_graphs"] - before


def test_no_length_is_captured_after_the_first_forty_until_lengths_settle(monkeypatch):
    models, dice = pair(Periods(2, 3, 101)), random.Random(0)
    assert sum(captures(models, length) for length in dice.sample(range(10, 100), 40)) <= 3 + 3 * 3
    later = [101, 202, 303, 606, *dice.sample(range(10, 700), 60)]  # the first take a rare branch
    assert not any(captures(models, length) for length in later)
    monkeypatch.setattr(pacing, "STEADY_CALLS", 3)
    assert [captures(models, 606) for _ in range(6)] == [0, 0, 0, 1, 0, 0]


def test_a_last_short_batch_of_a_new_shape_is_still_captured_whole():
    blocks = nn.Sequential(*(Step(STEPS[0][0], nn.Conv2d(4, 4, 1)) for _ in range(2)))
    fast, twin = pair(Around(lambda m, x: m.blocks(x), blocks=blocks))
    for batch, height, width in (3, 8, 8), (3, 9, 8), (3, 7, 10), (2, 11, 12):
        assert "LinearisedGradient" in compare(fast, twin, images(batch, (3, height, width)))
    assert whole_graphs(fast) == 4


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(pacing, "MAX_GRAPHS", 2)
    monkeypatch.setattr(pacing, "FIRST_PATIENCE", 4)


def test_an_attribute_that_keeps_changing_is_captured_again_once_it_settles(impatient):
    (fast, twin), x = pair(Around(lambda m, x: m.conv(x) * m.shift)), images()
    made = []
    for shift in (1, 2, 3, 4, 5, 6, 6, 6):
        fast.shift = twin.shift = shift
        before = counters["stats"]["unique_graphs"]
        y = fast(x)
        plain.assert_close([y], [twin(x)])
        assert "Convolution" not in " ".join(cases.graph_nodes(y))
        made.append(counters["stats"]["unique_graphs"] - before)
    assert made == [1, 1, 0, 0, 0, 1, 0, 0]


def starts_up(m, x):
    if not m.ready:
        m.ready = bool(x.sum() != 0)
        print(end="")
    return m.conv(x)


def whole_graphs(model):
    (runner,) = model._dudley_fast_capture.by_mode.values()
    return runner.capture.pace.graphs


def test_a_break_that_has_passed_is_forgotten_but_not_under_a_checkpoint(impatient):
    (fast, twin), x = pair(Around(starts_up, ready=False)), images()
    fast(x), twin(x)
    sum(checkpoint(fast, x, use_reentrant=False) for _ in range(6)).sum().backward()
    assert whole_graphs(fast) == 0
    assert "LinearisedGradient" in compare(fast, twin, x)
    assert whole_graphs(fast) == 1

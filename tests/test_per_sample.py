"""Modulated convs that are written with a weight for each sample."""

import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dudley_fast as df
from dudley_fast.convert.copying import copied

from .support import cases, plain
from .support.critics import Cube, pair

SQUARES = torch.square, lambda w: w.pow(2), lambda w: w**2.0


@dataclass(frozen=True)
class Spelling:
    inputs: int = 8
    outputs: int = 9
    kernel: tuple[int, int] = (3, 3)
    square: int | None = 0  # among `SQUARES`, or no demodulation
    keepdim: bool = False
    transposed: bool = False
    flips: tuple[int, ...] = ()
    has_gain: bool = False
    blurs: bool = False


class Modulated(nn.Module):
    """`spoil(self, weights)` gets the grouped conv's weights, and may return others."""

    def __init__(self, spelling, spoil=None, bias=False):
        super().__init__()
        self.spelling, self.spoil, self.kept = spelling, spoil, None
        self.weight = nn.Parameter(torch.randn(spelling.outputs, spelling.inputs, *spelling.kernel))
        self.bias = nn.Parameter(torch.randn(spelling.outputs))
        self.style, self.has_bias = nn.Linear(spelling.inputs, spelling.inputs), bias
        self.register_buffer("taps", torch.rand(3, 3))

    def forward(self, x):
        s, (batch, _, height, width) = self.spelling, x.shape
        style = self.style(x.mean((2, 3))) + 1
        w = (0.3 * self.weight)[None] * style.view(batch, 1, -1, 1, 1)
        if s.square is not None:
            energy = SQUARES[s.square](w).sum([2, 3, -1], keepdim=s.keepdim)
            w = (energy + 1e-8).rsqrt().view(batch, -1, 1, 1, 1) * w
        if s.has_gain:
            w = w * style[:, :1, None, None, None]
        w = w.transpose(1, 2) if s.transposed else w
        w = w.reshape(-1, *w.shape[2:])
        w = w.flip(s.flips) if s.flips else w
        if self.spoil and (other := self.spoil(self, w)) is not None:
            w = other
        conv = F.conv_transpose2d if s.transposed else F.conv2d
        bias = self.bias.repeat(batch) if self.has_bias else None
        y = conv(x.reshape(1, -1, height, width), w, bias, 1 + s.transposed, 1, groups=batch)
        if s.blurs:
            y = F.conv2d(y, self.taps.repeat(y.shape[1], 1, 1, 1), padding=1, groups=y.shape[1])
        noise = x.new_ones(y.shape[2:]).cumsum(0).to(y.dtype)
        y = y.view(batch, -1, *y.shape[2:]).add_(noise.sin())
        return F.leaky_relu(y + self.bias.view(-1, 1, 1), 0.2)


def results(model, x):
    """With the gradients of a penalty on the input's, as a path length's is."""
    leaves = [x, *model.parameters()]
    y = model(x)
    first = plain.grads(y.sin().sum(), leaves, retain_graph=True)
    (dx,) = plain.grads(y.sin().sum(), [x], create_graph=True)
    return [y, *first, *plain.grads(dx.square().sum(), leaves)]


def saved_sizes(model, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
    ):
        model(x)
    return sizes


def makes_each_samples_weights(model, x):
    return len(x) * model.weight.numel() in saved_sizes(model, x)


def drawn(seed):
    dice = random.Random(seed)
    return Spelling(
        *dice.choice([(8, 9), (8, 8), (12, 3), (2, 16)]),
        dice.choice([(3, 3), (1, 1), (1, 3), (2, 3)]),
        dice.choice([0, 1, 2, None]),
        *(dice.random() < 0.5 for _ in range(2)),
        dice.choice([(), (), (2, 3), (-1,)]),
        *(dice.random() < 0.4 for _ in range(2)),
    )


def images(spelling, batch=3, side=5, dtype=torch.float64):
    return torch.randn(batch, spelling.inputs, side, 7, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("seed", range(16))
def test_no_samples_weights_are_made(seed):
    (fast, twin), x = pair(Modulated(spelling := drawn(seed))), images(spelling)
    plain.assert_close(results(fast, x), results(twin, x))
    assert makes_each_samples_weights(twin, x)
    assert not makes_each_samples_weights(fast, x)


@pytest.mark.parametrize("transposed", [False, True])
def test_other_batches_and_sizes(transposed):
    fast, twin = pair(Modulated(spelling := Spelling(transposed=transposed)))
    for batch, side in (3, 5), (2, 5), (8, 4), (1, 4), (9, 6), (5, 3):
        x = images(spelling, batch, side)
        plain.assert_close(results(fast, x), results(twin, x))
        assert batch == 1 or not makes_each_samples_weights(fast, x)


@pytest.mark.parametrize("transposed", [False, True])
def test_on_the_cpu_kernels(transposed):
    spelling = Spelling(16, 24, transposed=transposed, blurs=transposed)
    twin, x = Modulated(spelling), images(spelling, dtype=torch.float32)
    with df.use_backend("native"):
        ours = results(df.accelerate(copied(twin)), x)
    plain.assert_close(ours, results(twin, x), 1e-4)
    nodes = cases.graph_nodes(ours[0])
    assert (nodes.count("Modulate"), nodes.count("Demodulate")) == (2, 1)
    assert ours[0].is_contiguous()


def test_on_the_triton_kernels(device, launches):
    twin = Modulated(spelling := Spelling()).to(device)
    x = images(spelling, 2, dtype=torch.float32).detach().to(device).requires_grad_()
    plain.assert_close(results(df.accelerate(copied(twin)), x), results(twin, x), 1e-4)
    assert {"modulate", "demodulate", "conv_forward"} <= set(launches)


def test_under_autocast_the_error_is_within_twice_eagers():
    twin, errors = Modulated(spelling := Spelling(16, 24)), [[], []]
    fast = df.accelerate(copied(twin))
    for _ in range(4):
        x = images(spelling, dtype=torch.float32)
        truth = twin(x)
        with torch.autocast("cpu", torch.bfloat16):
            found = fast(x), twin(x)
        assert found[0].dtype == found[1].dtype
        for rows, y in zip(errors, found, strict=True):
            rows.append([plain.error(y, truth)])
    plain.assert_within_twice(*errors)


def keep(model, w):
    model.kept = w


def overwrite(_, w):
    w.mul_(2)


SPOILT = {
    "flipped channels": lambda _, w: w.flip(1),
    "flipped samples": lambda _, w: w.flip(0),
    "a transposed kernel": lambda _, w: w.transpose(2, 3),
    "a cut axis": lambda _, w: w.view(4, -1, 3, 3).transpose(0, 1).reshape(w.shape),
    "samples among the filters": lambda _, w: w.view(3, 9, -1).transpose(0, 1).reshape(w.shape),
    "a write": overwrite,
    "a kept weight": keep,
    "a bias": None,
}


@pytest.mark.parametrize("name", SPOILT)
def test_what_is_no_plain_modulated_conv_is_left_grouped(name):
    fast, twin = pair(Modulated(Spelling(), SPOILT[name], bias=name == "a bias"))
    plain.assert_close(results(fast, x := images(Spelling())), results(twin, x))
    assert makes_each_samples_weights(fast, x)


class Branching(nn.Module):
    """Only the way that is not taken reads `w`, and a graph break lies on the other."""

    def __init__(self):
        super().__init__()
        self.weight, self.grouped = nn.Parameter(torch.randn(9, 8, 3, 3)), False

    def forward(self, x):
        grouped, style = self.grouped, x.mean((2, 3))
        w = self.weight[None] * style[:, None, :, None, None]
        factors = w.square().sum((2, 3, 4)).rsqrt()
        if not grouped:
            y = F.conv2d(x * style[:, :, None, None], self.weight)
            return Cube.apply(y * factors[:, :, None, None])
        return w.sum((1, 2)) * factors.sum()


def test_a_graph_before_a_break_need_not_return_what_another_branch_reads():
    (fast, twin), x = pair(Branching()), images(Spelling())
    for grouped in False, True, 0, 1:
        fast.grouped = twin.grouped = grouped
        plain.assert_close(results(fast, x), results(twin, x))
        assert grouped is not False or not makes_each_samples_weights(fast, x)

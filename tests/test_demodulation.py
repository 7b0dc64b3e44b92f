"""The reciprocal norms of a modulated conv's filters."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dudley_fast as df
from dudley_fast.autograd.demodulation import demodulate
from dudley_fast.convert.copying import copied
from dudley_fast.layout import memory_format

from .support import cases, cpu, plain


def by_definition(weight, scale, eps):
    weights = weight * scale.reshape(len(scale), 1, -1, 1, 1)
    return (weights.square().sum((2, 3, 4)) + eps).rsqrt()


def drawn(seed, device="cpu"):
    dice = random.Random(seed)
    samples, filters = dice.sample((1, 3, 35), 2)
    channels, kernel = dice.choice((2, 16, 70)), dice.choice([(3, 3), (1, 1), (5, 4)])
    weight = torch.randn(filters, channels, *kernel, device=device)
    weight = weight.to(memory_format=memory_format(seed % 4 != 3))
    scale = torch.randn(samples, 2 * channels, device=device)[:, : channels * 2 : 2]
    scale = scale if seed % 5 else scale.reshape(samples, 1, -1, 1, 1).contiguous()
    weight = weight[None] if seed % 2 else weight
    return weight.requires_grad_(seed % 3 != 1), scale.requires_grad_(seed % 3 != 2), 0.5


def check(weight, scale, eps, second_order):
    found, seeds = [], torch.randn(2, len(scale), weight.shape[-4], device=weight.device)
    leaves = [each for each in (weight, scale) if each.requires_grad]
    for function in demodulate, by_definition:
        found.append(
            plain.with_derivatives(function(weight, scale, eps), leaves, seeds, second_order)
        )
    plain.assert_close(*found, 1e-4)
    assert found[0][0].grad_fn.name() == "DemodulateBackward"


@pytest.mark.parametrize("build", cpu.BUILDS)
def test_the_cpu_kernels(build, monkeypatch):
    backend = cpu.backend_of(build)
    monkeypatch.setattr("dudley_fast.autograd.demodulation.backend_for", lambda x: backend)
    for seed in range(18):
        for call in range(4):  # the last ones are replays
            check(*drawn(seed), second_order=call == 3)


@pytest.mark.parametrize("seed", range(6))
def test_the_triton_kernels(seed, device, launches):
    check(*drawn(seed, device), second_order=seed < 2)
    assert set(launches) == {"demodulate", "demodulate_backward"}


class Factors(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.weight, self.ending = nn.Parameter(torch.randn(5, 7, 3, 3)), ending

    def forward(self, scale):
        return self.ending(F.linear(scale.pow(2), self.weight.square().sum((2, -1))))


ENDINGS = {
    "an epsilon": (lambda sums: torch.rsqrt(0.5 + sums), True),
    "none": (lambda sums: sums.rsqrt(), True),
    "in place": (lambda sums: sums.add_(0.5).rsqrt_(), True),
    "a multiple of the epsilon": (lambda sums: sums.add(0.5, alpha=3).rsqrt(), False),
    "doubled sums": (lambda sums: (sums + sums).rsqrt(), False),
    "sums that are read again": (lambda sums: sums.rsqrt() + sums, False),
    "another root": (lambda sums: (sums + 0.5).sqrt(), False),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_as_a_matrix_product(name):
    (ending, is_fused), found = ENDINGS[name], []
    twin, scale = Factors(ending), torch.randn(3, 7, requires_grad=True)
    for model in df.accelerate(copied(twin)), twin:
        with df.use_backend("native"):
            y = model(scale)
        found.append([y, *plain.grads(y.sin().sum(), [scale, model.weight])])
    plain.assert_close(*found, 1e-4)
    assert ("Demodulate" in cases.graph_nodes(found[0][0])) == is_fused


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("frozen", ["weight", "scale"])
def test_an_operand_that_does_not_learn_may_change_before_the_backward_pass(frozen, create_graph):
    twin, source, found = Factors(torch.rsqrt), torch.randn(3, 7), []
    for model in df.accelerate(copied(twin)), twin:
        operands = {"weight": model.weight, "scale": source.clone().requires_grad_()}
        fixed = operands.pop(frozen).requires_grad_(False)
        with df.use_backend("native"):
            y = model(operands.get("scale", fixed))
        fixed.mul_(2)
        found.append(plain.grads(y.sin().sum(), operands.values(), create_graph=create_graph))
        assert ("Demodulate" in cases.graph_nodes(y)) == (model is not twin)
    plain.assert_close(*found, 1e-4)

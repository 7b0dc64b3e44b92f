"""A modulated conv's scales, with noise, bias and activation."""

import copy
import random

import pytest
import torch

import dudley_fast as df
from dudley_fast import reference
from dudley_fast.autograd.modulation import modulate
from dudley_fast.layout import memory_format
from dudley_fast.plan.steps import Modulation

from .support import cases, cpu, plain


def drawn(seed, sides, device="cpu"):
    dice = random.Random(seed)
    batch, channels = dice.randint(1, 3), dice.choice((8, 21, 32, 136))
    size = dice.choices(sides, k=2)
    shapes = (
        (batch, channels, *size),
        (batch, channels, 1, 1),
        dice.choice([None, (batch, 1, *size), size]),
        dice.choice([None, (channels, 1, 1), (1, channels, 1, 1)]),
    )
    operands = [shape and torch.randn(shape, device=device) for shape in shapes]
    operands[0] = operands[0].to(memory_format=memory_format(seed % 4 == 3))
    given = [each for each in operands if each is not None]
    for each in dice.sample(given, dice.randint(1, len(given))) if seed % 2 else given:
        each.requires_grad_()
    return operands, Modulation((0.2, None, 0.0)[seed % 3], dice.choice((1.0, 1.5)))


def check(operands, step, second_order=True):
    found, seeds = [], torch.randn_like(operands[0].detach().expand(2, *operands[0].shape))
    leaves = [each for each in operands if each is not None and each.requires_grad]
    for function in modulate, reference.modulate:
        found.append(plain.with_derivatives(function(*operands, step), leaves, seeds, second_order))
    plain.assert_close(*found, 1e-4)
    assert found[0][0].grad_fn.name() == "ModulateBackward"


@pytest.mark.parametrize("build", cpu.BUILDS)
def test_the_cpu_kernels(build, monkeypatch):
    backend = cpu.backend_of(build)
    monkeypatch.setattr("dudley_fast.autograd.modulation.backend_for", lambda x: backend)
    for seed in range(18):
        for call in range(4):  # the last ones are replays
            check(*drawn(seed, (1, 3, 19, 20)), second_order=call == 3)


@pytest.mark.parametrize("seed", range(8))
def test_the_triton_kernels(seed, device, launches):
    check(*drawn(seed, (1, 5, 7), device), second_order=seed < 2)
    assert set(launches) == {"modulate", "modulate_backward"}


def test_relu_selects_and_passes_nan():
    x = torch.tensor([-torch.inf, torch.nan, torch.inf, 0.0] * 2).view(1, 8, 1, 1).requires_grad_()
    scale, seed, found = torch.ones(1, 8, 1, 1), torch.full(x.shape, torch.inf), []
    for function in modulate, reference.modulate:
        y = function(x, scale, None, None, Modulation(0.0))
        found.append([y, *torch.autograd.grad(y, x, seed)])
    torch.testing.assert_close(*found, equal_nan=True)


def test_the_variance_papers_generator_has_its_scales_fused():
    fast = cases.shaken(df.models.stylegan2_generator(32, 3, 8, 16))
    twin, noise, found = df.restore(copy.deepcopy(fast)), torch.randn(2, 512), []
    for model in fast, twin:
        torch.manual_seed(1)
        images = model(noise)
        found.append([images, *plain.grads(images.square().mean(), model.parameters())])
    plain.assert_close(*found, 2e-4)
    nodes = cases.graph_nodes(found[0][0])
    assert {"Modulate", "Stack"} <= set(nodes)
    assert not [name for name in nodes if name.startswith(("Conv", "LeakyRelu"))]

"""Normalisations inside accelerated models, written and captured, against eager PyTorch."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dudley_fast as df

from .support import cases, malformed, plain

pytestmark = pytest.mark.usefixtures("in_functions")

NORMS = {
    "batch": lambda n: getattr(nn, f"BatchNorm{n}d")(6),
    "batch, bare": lambda n: getattr(nn, f"BatchNorm{n}d")(6, 0.1, 0.1, False, False),
    "batch, cumulative": lambda n: getattr(nn, f"BatchNorm{n}d")(6, momentum=None),
    "instance": lambda n: getattr(nn, f"InstanceNorm{n}d")(6),
    "instance, tracked": lambda n: getattr(nn, f"InstanceNorm{n}d")(6, 0.1, 0.3, True, True),
    "group": lambda n: nn.GroupNorm(2, 6),
}


class Residual(nn.Module):
    def __init__(self, main):
        super().__init__()
        self.main = main

    def forward(self, x):
        return self.main(x) + x[:, :1]


def critic(name, axes=2):
    conv, norm = getattr(nn, f"Conv{axes}d"), NORMS[name]
    first = conv(3, 6, 3, padding=1), norm(axes), nn.LeakyReLU(0.2, inplace=True)
    return nn.Sequential(*first, conv(6, 6, 1, bias=False), norm(axes), nn.ReLU(), conv(6, 2, 1))


def pair(model, dtype=torch.float64):
    for parameter in model.to(dtype).parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    return df.accelerate(copy.deepcopy(model)), model


def step(model, x):
    scores, r1 = plain.scores_and_r1(model, x)
    loss = scores.sin().sum() + r1.sum()
    return loss, [scores, r1, *plain.grads(loss, model.parameters()), *model.buffers()]


def compare(fast, twin, x, tolerance=1e-9):
    """Returns the autograd nodes behind our loss."""
    (loss, found), (_, truths) = step(fast, x), step(twin, x)
    assert found[0].stride() == truths[0].stride()
    for value, truth in zip(found, truths, strict=True):
        assert (value - truth).abs().max() <= tolerance * (1 + truth.abs().max())
    return cases.graph_nodes(loss)


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("name", NORMS)
def test_a_sequential_is_fused_without_a_capture(name, axes, monkeypatch):
    monkeypatch.setattr("dudley_fast._torch.dynamo", None)
    fast, twin = pair(critic(name, axes))
    for training in (True, True, True, True, False):
        x = torch.randn(3, 3, *[5] * axes, dtype=torch.float64)
        nodes = compare(fast.train(training), twin.train(training), x)
        assert nodes.count("Normalise") == nodes.count("NormGradient") == 2


@pytest.mark.parametrize("name", ["batch, cumulative", "instance, tracked", "group"])
def test_inside_a_module(name):
    fast, twin = pair(Residual(critic(name)))
    for batch in (3, 4):
        nodes = compare(fast, twin, torch.randn(batch, 3, 5, 5, dtype=torch.float64))
        assert nodes.count("NormGradient") == 2


@pytest.mark.parametrize("name", ["batch", "instance", "group"])
def test_channels_last_input_gives_eagers_format(name):
    x = torch.randn(3, 3, 5, 5, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    assert "Normalise" in compare(*pair(critic(name)), x)


def test_a_norm_may_come_first_or_last_or_follow_a_linear_layer():
    first = nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4)
    last = nn.Flatten(), nn.Linear(16, 6), nn.BatchNorm1d(6), nn.LeakyReLU()
    x = torch.randn(5, 3, 4, 4, dtype=torch.float64)
    fast, twin = pair(nn.Sequential(*first, *last))
    assert compare(fast, twin, x).count("Normalise") == 3
    assert compare(*pair(nn.Sequential(*first)), x).count("Normalise") == 2
    assert plain.grads(fast(x.requires_grad_()).sum(), [x])[0].is_contiguous()


@pytest.mark.parametrize("name", ["batch", "instance"])
def test_no_layout_changes_between_the_cpu_kernels(name):
    widths = nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3)
    norm = getattr(nn, f"{name.title()}Norm2d")(16)
    fast, twin = pair(nn.Sequential(widths[0], norm, nn.ReLU(), widths[1]), torch.float32)
    x = torch.randn(2, 16, 9, 9)
    with df.use_backend("native"):
        compare(fast, twin, x, 1e-4)
        with torch.profiler.profile(record_shapes=True) as profile:
            step(fast, x)
    between = [event.name for event in profile.events() if [2, 16, 7, 7] in event.input_shapes]
    assert "NormGradientBackward" in between
    assert "aten::copy_" not in between


@pytest.mark.parametrize("training", [True, False])
def test_a_penalty_alone_leaves_the_same_gradients_none(training):
    missing = []
    for model in pair(critic("batch").train(training)):
        plain.scores_and_r1(model, torch.randn(3, 3, 5, 5).double())[1].sum().backward()
        missing.append([each.grad is None for each in model.parameters()])
    assert missing[0] == missing[1]


@pytest.mark.parametrize("name", ["batch", "instance, tracked", "group"])
def test_autocast_gives_eagers_dtypes(name):
    fast, twin = pair(critic(name)[:3], torch.float32)
    x = torch.randn(4, 3, 6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        (loss, found), (_, truths) = step(fast, x), step(twin, x)
    assert "NormGradient" in cases.graph_nodes(loss)
    assert [each.dtype for each in found] == [each.dtype for each in truths]
    assert plain.error(found[0], truths[0]) < 2**-6


@pytest.mark.parametrize("backend", ["native", "aten"])
def test_a_changed_operand_is_refused_or_read_rightly(backend, monkeypatch):
    def build(dice, widths):
        return critic(dice.choice(list(NORMS)))[:3].train(dice.random() < 0.7), torch.randn(
            2, 3, 4, 4
        )

    monkeypatch.setattr(malformed, "critic", build)
    monkeypatch.setattr(malformed, "LOSSES", (malformed.first_order, malformed.double_backward))
    with df.use_backend(backend):
        outcomes = Counter(map(malformed.trial, range(80)))
    assert min(outcomes["right"], outcomes["refused"]) > 10


@pytest.mark.parametrize("name", ["batch", "batch, cumulative"])
def test_a_batch_norm_takes_its_sums_from_the_convs_around_it(name, device, launches):
    fast, twin = pair(critic(name).to(device), torch.float32)
    x = torch.randn(3, 3, 19, 19, device=device)  # too many pixels for a program to sum alone
    for _ in range(3):
        found, truths = (
            [y := model(x), *model.buffers(), *plain.grads(y.sin().sum(), model.parameters())]
            for model in (fast, twin)
        )
        torch.testing.assert_close(found, truths, rtol=1e-4, atol=1e-4)
    assert "normalise_backward" in launches
    assert "norm_sums" not in launches
    assert "NormGradient" in compare(fast, twin, x, 1e-3)
    assert 0 < launches.count("norm_sums") <= launches.count("normalise_tangent")


@pytest.mark.parametrize("use", ["two readers", "a hook", "a checkpoint"])
def test_a_convs_sums_count_only_for_its_own_gradient(use, device, launches):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.front = nn.Sequential(nn.Conv2d(2, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
            self.left, self.right = nn.Conv2d(8, 4, 3, 2, 1, groups=2), nn.Conv2d(8, 3, 1)

        def forward(self, x):
            y = self.front(x)
            if use == "two readers":
                return self.left(y).square().mean() + self.right(y).square().mean(), x
            return self.left(y).square().mean(), y if use == "a hook" else x

    def clip(gradient):
        gradient.data.clamp_(min=0)

    x, found = torch.randn(2, 2, 5, 5, device=device), []
    for model in pair(Model().to(device), torch.float32):
        run = partial(checkpoint, model, use_reentrant=False) if use == "a checkpoint" else model
        loss, feature = run(x)
        if use == "a hook":
            feature.register_hook(clip)
        found.append(plain.grads(loss, model.parameters()))
    plain.assert_close(*found, 1e-4)
    assert "normalise_backward" in launches


def test_a_checkpoint_and_a_frozen_weight():
    fast, twin = pair(critic("batch"))
    for model in (fast, twin):
        model[1].weight.requires_grad_(False)
    for _ in range(4):
        x, results = torch.randn(3, 3, 5, 5).double(), []
        for model in (fast, twin):
            _, r1 = plain.scores_and_r1(partial(checkpoint, model, use_reentrant=False), x)
            results.append(plain.grads(r1.sum(), [model[0].weight, model[4].weight]))
        plain.assert_close(*results)


def test_explain_names_each_norm_beside_its_layer():
    model = nn.Sequential(nn.GroupNorm(1, 3), nn.ReLU(), *critic("instance"))
    works = [row.work for row in df.explain(df.accelerate(model), torch.randn(2, 3, 5, 5)).layers]
    assert works == [
        "GroupNorm + ReLU + conv2d + bias + InstanceNorm + LeakyReLU(0.2)",
        "conv2d + InstanceNorm + ReLU",
        "conv2d + bias",
    ]


@pytest.mark.filterwarnings("ignore:only 0% of the FLOPs")
def test_a_patched_function_and_odd_inputs_run_as_in_eager(monkeypatch):
    fast, twin = pair(critic("instance"))
    torch.testing.assert_close(*(model(torch.ones(3, 5, 5).double()) for model in (fast, twin)))
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        fast(torch.randn(2, 3, 1, 1).double())
    monkeypatch.setattr(F, "instance_norm", lambda x, *options: 2 * x)
    assert "Normalise" not in compare(fast, twin, torch.randn(2, 3, 5, 5).double())

"""Small models with the idioms of the repositories in docs/codebases.md."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import spectral_norm, weight_norm
from torch.utils._pytree import tree_leaves

import dudley_fast as df

from .support import cases, plain
from .support.critics import compare, images, pair

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.script"),
]


class AliasedSkip(nn.Module):
    """StudioGAN: the in-place ReLU also changes what the skip reads, and what the stem returned."""

    def __init__(self):
        super().__init__()
        self.stem, self.act = spectral_norm(nn.Conv2d(3, 4, 3)), nn.ReLU(inplace=True)
        self.main = spectral_norm(nn.Conv2d(4, 5, 3, padding=1))
        self.skip = spectral_norm(nn.Conv2d(4, 5, 1))
        self.classes = spectral_norm(nn.Embedding(3, 5))

    def forward(self, x):
        shortcut = h = self.stem(x)
        h = self.act(self.main(self.act(h)) + self.skip(shortcut)).sum([2, 3])
        return (self.classes(torch.arange(len(x))) * h).sum(1)


class SumOfBlocks(nn.Module):
    """HiFi-GAN's generator: the first block's result gathers the others', in place."""

    def __init__(self):
        super().__init__()
        self.up = weight_norm(nn.ConvTranspose1d(3, 4, 4, 2, 1))
        self.blocks = nn.ModuleList(
            weight_norm(nn.Conv1d(4, 4, 3, padding=step, dilation=step)) for step in (1, 3, 5)
        )

    def forward(self, x):
        x = self.up(x)
        total = self.blocks[0](F.leaky_relu(x, 0.1)) + x
        for block in self.blocks[1:]:
            total += block(F.leaky_relu(x, 0.1)) + x
        return torch.tanh(total / 3)


class Bands(nn.Module):
    """Vocos: convs read slices of a complex spectrum, and a listed feature is then written to."""

    def __init__(self):
        super().__init__()
        self.bands = nn.ModuleList(
            weight_norm(nn.Conv2d(2, 4, (3, 5), (1, 2), (1, 2))) for _ in range(2)
        )
        self.last = weight_norm(nn.Conv2d(4, 1, 3, padding=1))
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, x):
        spectrum = torch.stft(x.flatten(1), 16, window=self.window, return_complex=True)
        parts = torch.view_as_real(spectrum).transpose(1, 3).split([3, 6], -1)
        features = [
            F.leaky_relu(conv(part), 0.1) for conv, part in zip(self.bands, parts, strict=True)
        ]
        joined = torch.cat(features, -1)
        logits = self.last(joined)
        features.append(logits)
        logits += joined.mean(1, keepdim=True)
        return logits, features


class CausalConv(nn.Module):
    """EnCodec: the padding is worked out from the length, through floats."""

    def __init__(self, inputs, stride):
        super().__init__()
        self.conv = weight_norm(nn.Conv1d(inputs, 4, 4, stride))

    def forward(self, x):
        length, (stride,) = x.shape[-1], self.conv.stride
        spare = math.ceil(length / stride) * stride - length
        return self.conv(F.pad(x, (4 - stride, spare), "reflect"))


def ripple(x: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
    return x + (rate * x).cos() / rate


class Scripted(nn.Module):
    """DAC: a TorchScript function between the convs."""

    def __init__(self):
        super().__init__()
        self.first, self.last = weight_norm(nn.Conv1d(3, 4, 3)), weight_norm(nn.Conv1d(4, 2, 1))
        self.rate, scripted = nn.Parameter(torch.ones(4, 1)), torch.jit.script(ripple)
        self.activation = lambda x, rate: scripted(x, rate)  # which cannot be copied by itself

    def forward(self, x):
        return self.last(self.activation(self.first(x), self.rate))


def stock_convs(output):
    return sum(name.startswith("ConvolutionBackward") for name in cases.graph_nodes(output))


def test_a_skip_that_an_in_place_activation_changes_keeps_the_closed_form():
    fast, twin = pair(AliasedSkip())
    compare(fast, twin, images())
    assert stock_convs(fast(images())) == 0 < stock_convs(twin(images()))
    assert df.explain(fast, images()).closed_form


@pytest.mark.parametrize(
    ("build", "transposed"),
    [
        (SumOfBlocks, 1),
        (Bands, 0),
        (lambda: nn.Sequential(CausalConv(3, 3), nn.ELU(), CausalConv(4, 2)), 0),
        (Scripted, 0),
    ],
    ids=["sum of blocks", "bands", "causal", "scripted"],
)
def test_audio_models_match_eager_at_two_lengths_with_their_convs_fused(build, transposed):
    fast, twin = pair(build())
    for length in (20, 31):
        x = images(shape=(3, length))
        results = []
        for model in (fast, twin):
            outputs = tree_leaves(model(x))
            loss = sum(each.sin().sum() for each in outputs)
            results.append(
                (stock_convs(loss), [*outputs, *plain.grads(loss, [x, *model.parameters()])])
            )
        (left, ours), (all_convs, truths) = results
        plain.assert_close(ours, truths)
        assert left <= transposed < all_convs


class Profiled(nn.Module):
    """NVlabs: a profiler's range around each layer, and weights that are scaled as it runs."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(n, 3, 3, 3) for n in (3, 1))

    def forward(self, x):
        for weight in self.weights:
            with torch.autograd.profiler.record_function("layer"):
                x = F.leaky_relu(F.conv2d(x, (weight * 0.2).to(x.dtype)), 0.2).clamp(-1, 1)
        return x.mean((1, 2, 3))


def test_a_critic_that_is_frozen_between_phases_trains_as_in_eager():
    """NVlabs' loops freeze each network outside its own phase, and take R1 by `autograd.grad`."""
    fast, twin = pair(Profiled())
    real, results = images(), []
    for critic in (fast, twin):
        optimiser, seen = torch.optim.SGD(critic.parameters(), 0.1), []
        for _ in range(5):
            seen += plain.grads(critic.requires_grad_(False)(real).sum(), [real])
            scores, r1 = plain.scores_and_r1(critic.requires_grad_(True), real.detach())
            (F.softplus(scores) + r1).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        results.append([*seen, *critic.parameters()])
    plain.assert_close(*results)
    assert stock_convs(fast(real)) == 0 < stock_convs(twin(real))


@pytest.mark.parametrize(
    "spelling",
    [
        lambda y: y.var(0, unbiased=False),
        lambda y: torch.var(y, -3, keepdim=True),
        lambda y: y.var(dim=[1], correction=0),
        lambda y: y.var((0, 1)),
        lambda y: y.var(False),
    ],
)
def test_a_minibatch_deviation(spelling):
    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 16, 1)

        def forward(self, x):
            variance = spelling(y := self.conv(x))
            return (variance + 1e-3).sqrt().mean() * y.mean((1, 2, 3)), variance

    twin, x, found = Critic(), torch.randn(6, 3, 10, 10) + 3, []
    x[:, :, 0] = x[0, :, 0]
    for model in twin, df.accelerate(copy.deepcopy(twin)):
        scores, r1, variance = df.scores_and_r1(model, x, has_aux=True)
        found.append([scores, r1, variance, *plain.grads(r1.sum(), [model.conv.weight])])
    plain.assert_close(*found, 1e-4)
    assert torch.equal(found[0][2] == 0, found[1][2] == 0)
    nodes = " ".join(cases.graph_nodes(variance))
    assert ("Var" in nodes) == (variance.ndim < 3)

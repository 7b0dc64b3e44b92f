"""Critics that people train, in stock PyTorch and in the styles that their codebases use.

`shrink` divides the widths, for the tests.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from dudley_fast.models.stylegan2 import Blur, ResidualBlock, ScaledLayer

LogitsAndFeatures = tuple[Tensor, list[Tensor]]


class AudioCritic(nn.Module):
    """A row of convs that returns a map of logits, and every layer's features."""

    def __init__(self, convs: list[nn.Module], slope: float) -> None:
        super().__init__()
        self.convs, self.last, self.slope = nn.ModuleList(convs[:-1]), convs[-1], slope

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        features = []
        for conv in self.convs:
            x = F.leaky_relu(conv(x), self.slope)
            features.append(x)
        x = self.last(x)
        return torch.flatten(x, 1, -1), [*features, x]


class PeriodCritic(AudioCritic):
    """One of HiFi-GAN's multi-period critics."""

    def __init__(self, period: int, shrink: int = 1) -> None:
        widths = [1, *(width // shrink for width in (32, 128, 512, 1024))]
        convs = [nn.Conv2d(a, b, (5, 1), (3, 1), (2, 0)) for a, b in pairwise(widths)]
        convs.append(nn.Conv2d(widths[-1], widths[-1], (5, 1), 1, (2, 0)))
        convs.append(nn.Conv2d(widths[-1], 1, (3, 1), 1, (1, 0)))
        super().__init__([nn.utils.weight_norm(conv) for conv in convs], 0.1)
        self.period = period

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        batch, channels, length = x.shape
        if length % self.period:
            x = F.pad(x, (0, self.period - length % self.period), "reflect")
        return super().forward(x.view(batch, channels, -1, self.period))


class ScaleCritic(AudioCritic):
    """One of HiFi-GAN's multi-scale critics, on audio that is halved `scale` times."""

    def __init__(self, scale: int, shrink: int = 1) -> None:
        a, b, c, d = (max(16, width // shrink) for width in (128, 256, 512, 1024))
        grouped = (a, a, 2, 4), (a, b, 2, 16), (b, c, 4, 16), (c, d, 4, 16), (d, d, 1, 16)
        convs = [
            nn.Conv1d(1, a, 15, 1, 7),
            *(nn.Conv1d(i, o, 41, stride, 20, groups=groups) for i, o, stride, groups in grouped),
            nn.Conv1d(d, d, 5, 1, 2),
            nn.Conv1d(d, 1, 3, 1, 1),
        ]
        normalise = nn.utils.weight_norm if scale else nn.utils.spectral_norm
        super().__init__([normalise(conv) for conv in convs], 0.1)
        self.pool = nn.Sequential(*(nn.AvgPool1d(4, 2, 2) for _ in range(scale)))

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        return super().forward(self.pool(x))


class SpectrogramCritic(AudioCritic):
    """One of EnCodec's STFT critics."""

    def __init__(self, window: int = 512, shrink: int = 1) -> None:
        width = 32 // shrink
        convs = [nn.Conv2d(width, width, (3, 9), (1, 2), (d, 4), (d, 1)) for d in (1, 2, 4)]
        convs += [nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, 1, 3, padding=1)]
        first = nn.Conv2d(2, width, (3, 9), padding=(1, 4))
        super().__init__([first, *map(parametrizations.weight_norm, convs)], 0.2)
        self.register_buffer("window", torch.hann_window(window))

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        size = len(self.window)
        options = {"center": False, "normalized": True, "return_complex": True}
        z = torch.stft(x.squeeze(1), size, size // 4, window=self.window, **options)
        return super().forward(torch.stack([z.real, z.imag], 1).transpose(2, 3))


class Committee(nn.ModuleList):
    """Several audio critics on the same input."""

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        logits, features = zip(*[critic(x) for critic in self], strict=True)
        return torch.cat(logits, 1), [value for group in features for value in group]


class BatchNormCritic(nn.Module):
    """DCGAN's for 64 x 64 images, or with `patches` PatchGAN's."""

    def __init__(self, patches: bool = False, shrink: int = 1) -> None:
        super().__init__()
        widths = [width // shrink for width in (64, 128, 256, 512)]
        layers = [nn.Conv2d(3, widths[0], 4, 2, 1, bias=patches), nn.LeakyReLU(0.2, inplace=True)]
        for a, b in pairwise(widths):
            conv = nn.Conv2d(a, b, 4, 1 if patches and b == widths[-1] else 2, 1, bias=False)
            layers += [conv, nn.BatchNorm2d(b), nn.LeakyReLU(0.2, inplace=True)]
        last = nn.Conv2d(widths[-1], 1, 4, padding=int(patches), bias=patches)
        self.main = nn.Sequential(*layers, last)

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x).view(len(x), -1)


class StyleCritic(nn.Module):
    """A slim StyleGAN2 critic for 32 x 32 images. `deviation` adds the minibatch's."""

    def __init__(self, deviation: bool, shrink: int = 1) -> None:
        super().__init__()
        widths = [width // shrink for width in (64, 128, 256, 256)]
        top, self.deviation = widths[-1], deviation
        blocks = [ResidualBlock(a, b) for a, b in pairwise(widths)]
        self.trunk = nn.Sequential(ScaledLayer(3, widths[0], 1), *blocks)
        self.last = ScaledLayer(top + deviation, top, 3)
        self.head = nn.Sequential(ScaledLayer(16 * top, top), ScaledLayer(top, 1, bare=True))

    def forward(self, x: Tensor) -> Tensor:
        x = self.trunk(x)
        batch, _, height, width = x.shape
        if self.deviation:
            group = 4 if batch % 4 == 0 else batch
            spread = (x.view(group, -1, *x.shape[1:]).var(0, unbiased=False) + 1e-8).sqrt()
            x = torch.cat([x, spread.mean((1, 2, 3), True).repeat(group, 1, height, width)], 1)
        return self.head(self.last(x).flatten(1))


class Bottleneck(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.widen = nn.Conv2d(width, 2 * width, 1)
        self.mix = nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=groups)
        self.narrow = nn.Conv2d(2 * width, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = F.leaky_relu(self.widen(x), 0.2, inplace=True)
        y = self.narrow(F.leaky_relu(self.mix(y), 0.2, inplace=True))
        y += x
        return y


class ResidualCritic(nn.Module):
    """R3GAN's shape, for 32 x 32 images."""

    def __init__(self, shrink: int = 1) -> None:
        super().__init__()
        widths = [width // shrink for width in (64, 128, 256, 256)]
        layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 1)]
        for a, b in pairwise(widths):
            layers += [Bottleneck(a, a * shrink // 16), Blur((1.0, 2.0, 1.0), 1, stride=2)]
            layers += [nn.Conv2d(a, b, 1, bias=False)] if a != b else []
        top = widths[-1]
        layers += [Bottleneck(top, top * shrink // 16), nn.Conv2d(top, top, 4, groups=top)]
        self.trunk, self.head = nn.Sequential(*layers), nn.Linear(top, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.trunk(x).view(x.shape[0], -1)).squeeze(1)


# Each family's builder, which takes `shrink`, and the shape of one sample.
FAMILIES: dict[str, tuple[Callable[[int], nn.Module], tuple[int, ...]]] = {
    "HiFi-GAN multi-period": (
        lambda shrink: Committee(PeriodCritic(period, shrink) for period in (2, 3, 5, 7, 11)),
        (1, 8192),
    ),
    "HiFi-GAN multi-scale": (
        lambda shrink: Committee(ScaleCritic(scale, shrink) for scale in range(3)),
        (1, 8192),
    ),
    "EnCodec STFT": (lambda shrink: SpectrogramCritic(512 // shrink, shrink), (1, 12000)),
    "DCGAN": (lambda shrink: BatchNormCritic(False, shrink), (3, 64, 64)),
    "PatchGAN": (lambda shrink: BatchNormCritic(True, shrink), (3, 64, 64)),
    "StyleGAN2": (lambda shrink: StyleCritic(True, shrink), (3, 32, 32)),
    "StyleGAN2, no deviation": (lambda shrink: StyleCritic(False, shrink), (3, 32, 32)),
    "R3GAN": (ResidualCritic, (3, 32, 32)),
}

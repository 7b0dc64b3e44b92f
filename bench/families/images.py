"""Networks for images."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dudley_fast.models.stylegan2 import Blur, ResidualBlock, ScaledLayer


class BatchNormCritic(nn.Module):
    """DCGAN's for 64 x 64 images, or with `patches` PatchGAN's."""

    def __init__(
        self, patches: bool = False, shrink: int = 1, norm: type[nn.Module] = nn.BatchNorm2d
    ) -> None:
        super().__init__()
        widths = [width // shrink for width in (64, 128, 256, 512)]
        layers = [nn.Conv2d(3, widths[0], 4, 2, 1, bias=patches), nn.LeakyReLU(0.2, inplace=True)]
        for a, b in pairwise(widths):
            conv = nn.Conv2d(a, b, 4, 1 if patches and b == widths[-1] else 2, 1, bias=False)
            layers += [conv, norm(b), nn.LeakyReLU(0.2, inplace=True)]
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


class BatchNormGenerator(nn.Module):
    """DCGAN's for 64 x 64 images, with its layers inside a module, as people write it."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for a, b in pairwise([100, 8 * width, 4 * width, 2 * width, width]):
            conv = nn.ConvTranspose2d(a, b, 4, *((2, 1) if layers else ()), bias=False)
            layers += [conv, nn.BatchNorm2d(b), nn.ReLU(inplace=True)]
        last = nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False)
        self.main = nn.Sequential(*layers, last, nn.Tanh())

    def forward(self, noise: Tensor) -> Tensor:
        return self.main(noise)

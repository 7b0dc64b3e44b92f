"""A slim StyleGAN2, as in "Discriminator Variance Regularization for Wasserstein GAN".

The critic has no minibatch deviation, which would couple the samples and cost R1 its closed form.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import checks
from ..convert import accelerate
from .dudley import stage_widths

STYLE_SIZES = (32, 64, 128)
STYLE_LATENT_SIZE = 512
MAPPER_DEPTH, MAPPER_RATE = 8, 0.01


def rectified(x: Tensor, bias: Tensor) -> Tensor:
    biased = x + bias.to(x.dtype).view(1, -1, *[1] * (x.ndim - 2))
    return F.leaky_relu(biased, 0.2) * math.sqrt(2)


class ScaledLayer(nn.Module):
    """A conv, or with no kernel a linear layer, whose weight is scaled at run time.

    Under Adam, `rate` multiplies its learning rate. A `bare` one has no bias or activation.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 0,
        stride: int = 1,
        bare: bool = False,
        rate: float = 1,
    ) -> None:
        super().__init__()
        sides = (kernel, kernel) if kernel else ()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *sides) / rate)
        self.bias = None if bare else nn.Parameter(torch.zeros(outputs))
        self.scale, self.rate = rate / math.sqrt(self.weight[0].numel()), rate
        self.stride, self.padding = stride, kernel // 2 if stride == 1 else 0

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.scale
        if weight.ndim == 2:
            x = F.linear(x, weight)
        else:
            x = F.conv2d(x, weight, stride=self.stride, padding=self.padding)
        if self.bias is None:
            return x
        return rectified(x, self.bias if self.rate == 1 else self.bias * self.rate)


class Blur(nn.Module):
    kernel: Tensor

    def __init__(self, taps: tuple[float, ...], padding: int, stride: int = 1) -> None:
        super().__init__()
        row = torch.tensor(taps) / sum(taps)
        self.register_buffer("kernel", torch.outer(row, row))
        self.padding, self.stride = padding, stride

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.kernel.repeat(x.shape[1], 1, 1, 1)
        return F.conv2d(x, kernel, None, self.stride, self.padding, groups=x.shape[1])


class ResidualBlock(nn.Module):
    """Halves the image."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        taps = (1.0, 3.0, 3.0, 1.0)
        self.main = nn.Sequential(
            ScaledLayer(inputs, inputs, 3), Blur(taps, 2), ScaledLayer(inputs, outputs, 3, 2)
        )
        self.skip = nn.Sequential(
            Blur(taps, 1, stride=2), ScaledLayer(inputs, outputs, 1, bare=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = (self.main(x) + self.skip(x)) / math.sqrt(2)
        return y


class ModulatedConv(nn.Module):
    """Scales the input by the style in place of the weight, so that a batch shares one conv."""

    def __init__(self, inputs: int, outputs: int, to_image: bool = False) -> None:
        super().__init__()
        self.style = ScaledLayer(STYLE_LATENT_SIZE, inputs, bare=True)
        self.style_bias = nn.Parameter(torch.ones(inputs))
        self.conv = ScaledLayer(inputs, outputs, 1 if to_image else 3, bare=True)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise = None if to_image else nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        style = self.style(w) + self.style_bias
        y: Tensor = self.conv(x * style[:, :, None, None].to(x.dtype))
        if self.noise is None:
            return y + self.bias.view(-1, 1, 1)
        energy = (self.conv.weight * self.conv.scale).square().sum((2, 3))
        evened = y * F.linear(style.square(), energy).add(1e-8).rsqrt()[:, :, None, None].to(
            y.dtype
        )
        noise = torch.randn(y.shape[0], 1, *y.shape[2:], device=y.device, dtype=y.dtype)
        return rectified(evened + self.noise * noise, self.bias)


def doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear")


class StyleGenerator(nn.Module):
    def __init__(self, widths: list[int], channels: int, mapper_depth: int) -> None:
        super().__init__()
        size = STYLE_LATENT_SIZE
        mapper = (ScaledLayer(size, size, rate=MAPPER_RATE) for _ in range(mapper_depth))
        self.mapper, self.start = nn.Sequential(*mapper), nn.Parameter(torch.randn(widths[0], 4, 4))
        self.rising = nn.ModuleList(ModulatedConv(a, b) for a, b in pairwise(widths))
        self.level = nn.ModuleList(ModulatedConv(width, width) for width in widths)
        self.to_image = nn.ModuleList(ModulatedConv(width, channels, True) for width in widths)

    def forward(self, noise: Tensor) -> Tensor:
        w = self.mapper(noise * (noise.square().mean(1, keepdim=True) + 1e-8).rsqrt())
        x = self.level[0](self.start.expand(noise.shape[0], -1, -1, -1), w)
        image: Tensor = self.to_image[0](x, w)
        for k, rising in enumerate(self.rising, start=1):
            x = self.level[k](rising(doubled(x), w), w)
            image = doubled(image) + self.to_image[k](x, w)
        return image


def widths_from_the_image(size: int, channels: int, width: int, max_width: int) -> list[int]:
    """One for each resolution from `size` down to 4."""
    checks.one_of("size", size, STYLE_SIZES)
    return stage_widths(2 * size, channels, width, max_width)


def stylegan2_critic(
    size: int = 128, channels: int = 3, width: int = 32, max_width: int = 256
) -> nn.Sequential:
    """(N, channels, size, size) images to (N, 1) raw scores."""
    widths = widths_from_the_image(size, channels, width, max_width)
    blocks, top = [ResidualBlock(a, b) for a, b in pairwise(widths)], widths[-1]
    head = (
        ScaledLayer(top, top, 3),
        nn.Flatten(),
        ScaledLayer(16 * top, top),
        ScaledLayer(top, 1, bare=True),
    )
    return accelerate(nn.Sequential(ScaledLayer(channels, widths[0], 1), *blocks, *head))


def stylegan2_generator(
    size: int = 128,
    channels: int = 3,
    width: int = 32,
    max_width: int = 256,
    mapper_depth: int = MAPPER_DEPTH,
) -> nn.Module:
    """(N, 512) noise to (N, channels, size, size) images, which learn to lie in [-1, 1]."""
    checks.whole_number("mapper_depth", mapper_depth, least=0)
    widths = widths_from_the_image(size, channels, width, max_width)[::-1]
    return accelerate(StyleGenerator(widths, channels, mapper_depth))

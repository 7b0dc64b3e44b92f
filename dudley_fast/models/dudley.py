"""The networks of "Deep Lipschitz Networks and Dudley GANs", tables 2 and 3.

The tables are headed 32 x 32, but their layers fit 64 x 64. Each halving or doubling of the size
drops or adds the widest stage.
"""

from itertools import pairwise

from torch import nn

from .. import checks
from ..convert import accelerate
from ..nn import WNConv2d

IMAGE_SIZES = (32, 64, 128, 256)
LATENT_SIZE = 100


def stage_widths(size: int, channels: int, width: int, max_width: int) -> list[int]:
    """One stride-2 stage for each halving from `size` down to 4."""
    checks.one_of("size", size, IMAGE_SIZES)
    for name, value in (("channels", channels), ("width", width), ("max_width", max_width)):
        checks.whole_number(name, value, least=1)
    return [min(width << stage, max_width) for stage in range(int(size).bit_length() - 3)]


def dudley_critic(
    size: int = 64,
    channels: int = 3,
    width: int = 32,
    max_width: int = 512,
    weight_norm: bool = True,
    batch_norm: bool = False,
) -> nn.Sequential:
    """(N, channels, size, size) images to (N, 1) raw scores. BatchNorm skips the first stage."""
    widths = stage_widths(size, channels, width, max_width)
    conv = WNConv2d if weight_norm else nn.Conv2d
    stages: list[nn.Module] = []
    for inputs, outputs in pairwise([channels, *widths]):
        if batch_norm and stages:
            stages += [
                conv(inputs, outputs, 4, 2, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.LeakyReLU(0.2),
            ]
        elif weight_norm:
            stages.append(WNConv2d(inputs, outputs, 4, 2, 1, negative_slope=0.2))
        else:
            stages += [conv(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)]
    features = conv(widths[-1], 100, 4)
    head = [nn.Flatten(), nn.Linear(100, 1000), nn.ReLU(), nn.Linear(1000, 1)]
    return accelerate(nn.Sequential(*stages, features, *head))


def dudley_generator(
    size: int = 64, channels: int = 3, width: int = 32, max_width: int = 512
) -> nn.Sequential:
    """(N, 100) or (N, 100, 1, 1) noise to (N, channels, size, size) images in [-1, 1]."""
    widths = stage_widths(size, channels, width, max_width)[::-1]
    convs = [nn.ConvTranspose2d(LATENT_SIZE, widths[0], 4, bias=False)]
    convs += [
        nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
        for inputs, outputs in pairwise([*widths, channels])
    ]
    modules: list[nn.Module] = [nn.Flatten(), nn.Unflatten(1, (LATENT_SIZE, 1, 1))]
    for conv in convs:
        nn.init.normal_(conv.weight, std=0.02)
        last = conv is convs[-1]
        modules += (
            [conv, nn.Tanh()] if last else [conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU()]
        )
    return accelerate(nn.Sequential(*modules))

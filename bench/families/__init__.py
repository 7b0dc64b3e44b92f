"""Networks that people train, in stock PyTorch and in the styles that their codebases use.

`shrink` divides the widths, for the tests.
"""

from collections.abc import Callable

from torch import nn

from .audio import Committee, PeriodCritic, ScaleCritic, SpectrogramCritic
from .images import BatchNormCritic, ResidualCritic, StyleCritic
from .video import VideoCritic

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
    "PatchGAN, InstanceNorm": (
        lambda shrink: BatchNormCritic(True, shrink, nn.InstanceNorm2d),
        (3, 64, 64),
    ),
    # With fewer frames, oneDNN gives the last weight a wrong gradient in bfloat16.
    "video PatchGAN": (VideoCritic, (3, 20, 32, 32)),
    "StyleGAN2": (lambda shrink: StyleCritic(True, shrink), (3, 32, 32)),
    "StyleGAN2, no deviation": (lambda shrink: StyleCritic(False, shrink), (3, 32, 32)),
    "R3GAN": (ResidualCritic, (3, 32, 32)),
}

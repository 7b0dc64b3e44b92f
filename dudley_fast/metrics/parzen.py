"""The log-likelihood of real images under Gaussians centred on generated ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WIDTHS = tuple(0.02 * 1.06**step for step in range(68))  # 0.02 to 1


class ParzenScore(NamedTuple):
    nats: float
    width: float


def log_likelihoods(samples: Tensor, images: Tensor, widths: tuple[float, ...]) -> Tensor:
    """The images' mean log-likelihood at each width."""
    samples = samples.flatten(1).float()
    totals = torch.zeros(len(widths), dtype=torch.float64)
    for chunk in images.flatten(1).split(100):
        distances = torch.cdist(chunk.to(samples), samples).square()
        nearest = distances.amin(1, keepdim=True)
        for index, width in enumerate(widths):
            rate = -0.5 / width**2
            # Clamped where a term no longer counts, because denormal numbers are very slow.
            rest = ((distances - nearest) * rate).clamp_(min=-60).exp_().sum(1, keepdim=True)
            totals[index] += (nearest * rate + rest.log()).double().sum().item()
    volumes = [samples.shape[1] * math.log(width * math.sqrt(2 * math.pi)) for width in widths]
    return (
        totals / len(images) - math.log(len(samples)) - torch.tensor(volumes, dtype=torch.float64)
    )


def parzen_score(samples: Tensor, validation: Tensor, test: Tensor) -> ParzenScore:
    """The score of `test`, at the width that suits `validation` best. Pixels are in [0, 1]."""
    for name, images in (("samples", samples), ("validation", validation), ("test", test)):
        if len(images) == 0 or images.shape[1:] != samples.shape[1:]:
            raise ValueError(
                f"{name} must hold images of shape {tuple(samples.shape[1:])}, "
                f"but has shape {tuple(images.shape)}"
            )
        if not images.is_floating_point():
            raise TypeError(f"{name} must hold floats in [0, 1], not {images.dtype}")
    width = WIDTHS[int(log_likelihoods(samples, validation, WIDTHS).argmax())]
    return ParzenScore(log_likelihoods(samples, test, (width,)).item(), width)

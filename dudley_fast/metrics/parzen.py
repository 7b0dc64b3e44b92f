"""The log-likelihood of real images under Gaussians centred on generated ones."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

WIDTHS = tuple(0.02 * 1.06**step for step in range(68))  # 0.02 to 1


class ParzenScore(NamedTuple):
    nats: float
    width: float


def log_likelihoods(blocks: Sequence[Tensor], size: int, widths: Sequence[float]) -> Tensor:
    """The images' mean log-likelihood at each width. An image has `size` values.

    Side by side, `blocks` hold each image's squared distances to all samples.
    """
    totals = torch.zeros(len(widths), dtype=torch.float64)
    for pieces in zip(*(block.split(100) for block in blocks), strict=True):
        distances = torch.cat(pieces, 1)
        nearest = distances.amin(1, keepdim=True)
        for index, width in enumerate(widths):
            rate = -0.5 / width**2
            # Clamped where a term no longer counts, because denormal numbers are very slow.
            rest = ((distances - nearest) * rate).clamp_(min=-60).exp_().sum(1, keepdim=True)
            totals[index] += (nearest * rate + rest.log()).double().sum().item()
    volumes = totals.new_tensor([size * math.log(w * math.sqrt(2 * math.pi)) for w in widths])
    return totals / len(blocks[0]) - math.log(sum(block.shape[1] for block in blocks)) - volumes


def as_rows(name: str, images: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The images flattened, and their squared norms."""
    if len(images) == 0 or images.shape[1:] != shape:
        raise ValueError(
            f"{name} must hold images of shape {tuple(shape)}, but has shape {tuple(images.shape)}"
        )
    if not images.is_floating_point():
        raise TypeError(f"{name} must hold floats in [0, 1], not {images.dtype}")
    rows = images.flatten(1).float()
    return rows, torch.cat([part.square().sum(1) for part in rows.split(100)])


@torch.no_grad()
def parzen_score(
    samples: Tensor | Iterable[Tensor], validation: Tensor, test: Tensor
) -> ParzenScore:
    """The score of `test`, at the width that suits `validation` best. Pixels are in [0, 1].

    `samples` may come as batches, of which only the distances to the real images are kept.
    """
    shape = validation.shape[1:]
    real = [as_rows("validation", validation, shape), as_rows("test", test, shape)]
    distances: tuple[list[Tensor], list[Tensor]] = [], []
    for batch in samples.split(1024) if isinstance(samples, Tensor) else samples:
        fake, fake_squares = as_rows("samples", batch, shape)
        real = [(rows.to(fake), squares.to(fake)) for rows, squares in real]
        for blocks, (rows, squares) in zip(distances, real, strict=True):
            blocks.append((squares[:, None] + fake_squares).addmm_(rows, fake.T, alpha=-2))
    if not distances[0]:
        raise ValueError("samples must hold images, but is empty")
    width = WIDTHS[int(log_likelihoods(distances[0], shape.numel(), WIDTHS).argmax())]
    return ParzenScore(log_likelihoods(distances[1], shape.numel(), [width]).item(), width)

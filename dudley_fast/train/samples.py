"""Drawing images from a generator, and writing them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

BATCH = 64


@contextmanager
def evaluating(model: nn.Module) -> Iterator[nn.Module]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield model.eval()
    finally:
        for module, training in modes.items():
            module.training = training


def generated_batches(
    generator: nn.Module, latent_size: int, count: int, seed: int
) -> Iterator[Tensor]:
    """Raw outputs, on the CPU. Training is not disturbed."""
    first, dice = next(generator.parameters()), torch.Generator().manual_seed(seed)
    for start in range(0, count, BATCH):
        # Always a whole batch, so that the first images do not depend on the count.
        noise = torch.randn(BATCH, latent_size, generator=dice).to(first)
        devices = [first.device] if first.is_cuda else []
        with torch.no_grad(), evaluating(generator), torch.random.fork_rng(devices):
            inner_seed = int(torch.randint(2**62, (), generator=dice))  # for noise inside it
            torch.default_generator.manual_seed(inner_seed)
            for device in devices:
                torch.cuda.default_generators[device.index].manual_seed(inner_seed)
            images = generator(noise)
        yield images[: count - start].cpu()


def generate(generator: nn.Module, latent_size: int, count: int, seed: int) -> Tensor:
    return torch.cat(list(generated_batches(generator, latent_size, count, seed)))


def signed(images: Tensor) -> Tensor:
    """As the critic sees them."""
    return images / 127.5 - 1 if images.dtype == torch.uint8 else images


def as_bytes(images: Tensor) -> Tensor:
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def save_grid(images: Tensor, path: Path) -> None:
    """Samples that are not grey or colour images have no picture."""
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        return
    count, channels, height, width = images.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = F.pad(images, (1, 1, 1, 1, 0, 0, 0, rows * columns - count), value=64)
    grid = cells.unflatten(0, (rows, columns)).permute(0, 3, 1, 4, 2)
    grid = grid.reshape(rows * (height + 2), columns * (width + 2), channels).squeeze(2)
    Image.fromarray(grid.numpy()).save(path, format="PNG")

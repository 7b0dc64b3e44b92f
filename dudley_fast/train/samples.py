"""Drawing images from a generator, and writing them."""

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ..models import LATENT_SIZE, dudley_generator
from .checkpoint import load_checkpoint
from .data import Frame
from .errors import RunError

MAX_SAMPLE_BYTES = 2**31


@torch.no_grad()
def generate(
    generator: nn.Module, frame: Frame, count: int, seed: int, as_bytes: bool = True
) -> Tensor:
    """Images at the data's own size: uint8, or floats in [0, 1]. Training is not disturbed."""
    device, training = next(generator.parameters()).device, generator.training
    dice = torch.Generator().manual_seed(seed)
    dtype, batch = torch.uint8 if as_bytes else torch.float32, 64
    images = torch.empty(count, *frame, dtype=dtype)
    generator.eval()
    try:
        for chunk in images.split(batch):
            # Always a whole batch of noise, so that the first images do not depend on the count.
            noise = torch.randn(batch, LATENT_SIZE, generator=dice).to(device)
            pixels = (frame.crop(generator(noise))[: len(chunk)] + 1) / 2
            chunk.copy_((pixels * 255).round() if as_bytes else pixels)
    finally:
        generator.train(training)
    return images


def save_grid(images: Tensor, path: Path) -> None:
    count, channels, height, width = images.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = F.pad(images, (1, 1, 1, 1, 0, 0, 0, rows * columns - count), value=64)
    grid = cells.unflatten(0, (rows, columns)).permute(0, 3, 1, 4, 2)
    grid = grid.reshape(rows * (height + 2), columns * (width + 2), channels).squeeze(2)
    Image.fromarray(grid.numpy()).save(path, format="PNG")


def sample(run: Path, count: int, seed: int, out: Path, device: torch.device) -> None:
    kind = out.suffix.lower()
    if kind not in (".png", ".npz"):
        raise RunError(f"--out must end in .png or .npz, not {out.name!r}")
    state = load_checkpoint(run)
    frame = Frame(*state["frame"])
    if count > (most := MAX_SAMPLE_BYTES // math.prod(frame)):
        raise RunError(f"--count is past the limit of {most} images of this size (2 GiB)")
    generator = dudley_generator(frame.size, frame.channels)
    generator.load_state_dict(state["generator"])
    images = generate(generator.to(device), frame, count, seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    if kind == ".png":
        save_grid(images, out)
    else:
        with out.open("wb") as file:
            np.savez(file, images=images.permute(0, 2, 3, 1).contiguous().numpy())

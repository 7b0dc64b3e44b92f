"""Training images: loading them, fitting them to the networks, and dealing them into batches."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models import IMAGE_SIZES
from .drawn import draw_shapes
from .errors import RunError
from .idx import find_image_files, read_images


class Images(NamedTuple):
    """uint8, (count, channels, height, width)."""

    train: Tensor
    test: Tensor | None


def load_images(path: Path | None) -> Images:
    if path is None:
        return Images(draw_shapes(8000, seed=0), draw_shapes(5000, seed=1))
    if not path.exists():
        raise RunError(f"{path} does not exist")
    train_file, test_file = find_image_files(path) if path.is_dir() else (path, None)
    images = Images(read_images(train_file), read_images(test_file) if test_file else None)
    if images.test is not None and images.test.shape[1:] != images.train.shape[1:]:
        raise RunError(f"{test_file} and {train_file} hold images of different shapes")
    return images


class Frame(NamedTuple):
    """The data's own image shape, centred on the black square that the networks work on."""

    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        return min(size for size in IMAGE_SIZES if size >= max(self.height, self.width))

    def margins(self) -> tuple[int, int, int, int]:
        spare_h, spare_w = self.size - self.height, self.size - self.width
        return spare_w // 2, spare_w - spare_w // 2, spare_h // 2, spare_h - spare_h // 2

    def pad(self, images: Tensor) -> Tensor:
        return F.pad(images, self.margins())

    def crop(self, images: Tensor) -> Tensor:
        left, _, top, _ = self.margins()
        return images[..., top : top + self.height, left : left + self.width]


class Batches:
    """Deals shuffled epochs end to end. A batch depends only on the seed and the step."""

    def __init__(self, images: Tensor, batch_size: int, seed: int, device: torch.device) -> None:
        self.batch_size, self.seed, self.device = batch_size, seed, device
        roomy = device.type != "cuda" or images.nbytes < torch.cuda.mem_get_info(device)[0] // 4
        self.images = images.to(device) if roomy else images
        self.epoch, self.order = -1, torch.empty(0)

    def shuffled(self, epoch: int) -> Tensor:
        if epoch != self.epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.images))
            self.epoch, self.order = epoch, sent(torch.from_numpy(order), self.images.device)
        return self.order

    def __getitem__(self, step: int) -> Tensor:
        position, end, pieces = step * self.batch_size, (step + 1) * self.batch_size, []
        while position < end:
            epoch, start = divmod(position, len(self.images))
            pieces.append(self.shuffled(epoch)[start : start + end - position])
            position += len(pieces[-1])
        indices = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return sent(self.images.index_select(0, indices), self.device)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, by way of pinned memory, so that the host does not wait."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)

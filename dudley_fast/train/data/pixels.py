"""Decoded images, in memory or in a memory-mapped file."""

import math
import mmap
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from ...models import IMAGE_SIZES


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


class Pixels(Dataset[Tensor]):
    """uint8 images. As a Dataset, it gives them padded to the networks' size."""

    def __init__(
        self, memory: mmap.mmap | bytes, frame: Frame, fingerprint: int, notes: Sequence[str] = ()
    ) -> None:
        """`notes` say what was decided in reading them."""
        self.memory, self.frame, self.fingerprint, self.notes = memory, frame, fingerprint, notes
        count = len(memory) // math.prod(frame)
        self.array = np.frombuffer(memory, np.uint8, count * math.prod(frame)).reshape(
            count, *frame
        )

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> Tensor:
        return self.frame.pad(self.read(np.array([index])))[0]

    def read(self, indices: np.ndarray) -> Tensor:
        """At the data's own size."""
        images = torch.from_numpy(self.array[indices])
        if isinstance(self.memory, mmap.mmap) and sys.platform != "win32":
            # The system keeps the pages cached, but they no longer count as this process's.
            self.memory.madvise(mmap.MADV_DONTNEED)
        return images

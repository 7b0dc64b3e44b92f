"""Deals any Dataset into batches, in an order that depends only on the seed and the step."""

from collections.abc import Generator, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..._torch import stop_workers
from ..errors import RunError
from ..ranks import ignore_stop_signals, rank, world_size
from .pixels import Pixels


def stacked(items: list[Any]) -> Tensor:
    """An item may be a tuple, as with labels, whose first part is the image."""
    images = [item[0] if isinstance(item, tuple | list) else item for item in items]
    if not isinstance(images[0], Tensor | np.ndarray):
        raise TypeError(f"data must give tensors, not {type(images[0]).__name__}")
    return torch.stack([torch.as_tensor(image) for image in images])


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, by way of pinned memory, so that the host does not wait."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Batches:
    """Shuffled epochs, end to end. The ranks take turns along them, so they share each batch."""

    def __init__(
        self,
        data: Dataset[Any],
        batch_size: int,
        turns: int,
        seed: int,
        device: torch.device,
        workers: int = 0,
    ) -> None:
        if isinstance(data, IterableDataset) or not isinstance(data, Sized) or len(data) == 0:
            raise ValueError("data must be a Dataset with a length above 0, and with indices")
        if batch_size % world_size():
            raise RunError(
                f"batch_size is {batch_size}, which {world_size()} processes cannot share"
            )
        self.data: Dataset[Any] = data
        self.count, self.size = len(data), batch_size * turns
        self.seed, self.device, self.workers = seed, device, workers

    def epoch_at(self, step: int) -> int:
        return step * self.size // self.count

    def indices(
        self, first: int, last: int, device: torch.device | None = None
    ) -> Iterator[Tensor]:
        epoch, order = -1, torch.empty(0)
        for step in range(first, last):
            position, end, pieces = step * self.size, (step + 1) * self.size, []
            while position < end:
                if epoch != (epoch := position // self.count):
                    order = torch.from_numpy(
                        np.random.default_rng([self.seed, epoch]).permutation(self.count)
                    )
                    order = sent(order, device or order.device)
                pieces.append(order[position % self.count :][: end - position])
                position += len(pieces[-1])
            yield (pieces[0] if len(pieces) == 1 else torch.cat(pieces))[rank() :: world_size()]

    def between(self, first: int, last: int) -> Generator[Tensor, None, None]:
        if not isinstance(self.data, Pixels):
            return self.loaded(first, last)
        frame, device = self.data.frame, self.device
        padded_bytes = self.count * frame.channels * frame.size**2
        if device.type != "cuda" or padded_bytes > torch.cuda.mem_get_info(device)[0] // 4:
            return (sent(self.read(each), device) for each in self.indices(first, last))
        resident = torch.cat(
            [self.read(part).to(device) for part in torch.arange(self.count).split(4096)]
        )
        return (resident.index_select(0, each) for each in self.indices(first, last, device))

    def loaded(self, first: int, last: int) -> Generator[Tensor, None, None]:
        loader = DataLoader(
            self.data,
            batch_sampler=(each.tolist() for each in self.indices(first, last)),
            num_workers=self.workers,
            collate_fn=stacked,
            worker_init_fn=ignore_stop_signals,
            # Its own generator, because starting a loader draws a random number.
            generator=torch.Generator().manual_seed(self.seed + first),
        )
        batches: Any = iter(loader)
        try:
            yield from (sent(batch, self.device) for batch in batches)
        finally:
            if self.workers:  # now, because at exit Python would count on SIGTERM
                stop_workers(batches)

    def read(self, indices: Tensor) -> Tensor:
        if isinstance(self.data, Pixels):
            return self.data.frame.pad(self.data.read(indices.numpy()))
        return stacked([self.data[index] for index in indices.tolist()])

    def examples(self, count: int) -> Tensor:
        return self.read(torch.from_numpy(np.random.default_rng(0).permutation(self.count)[:count]))

    def shown(self, images: Tensor) -> Tensor:
        return self.data.frame.crop(images) if isinstance(self.data, Pixels) else images

"""Brings a data set's images to one shape and to 8 bits."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image, ImageOps

from ...models import IMAGE_SIZES
from ..errors import RunError
from . import pictures
from .arrays import Array
from .files import File
from .levels import Levels, to_bytes
from .sources import Split

LARGEST_KEPT_SIDE = 128
Size = tuple[int, int]


def target_size(sizes: set[Size], asked: int | None) -> Size:
    if asked:
        return asked, asked
    if len(sizes) == 1 and max(max(sizes)) <= LARGEST_KEPT_SIDE:
        return sizes.pop()
    side = IMAGE_SIZES[0] if max(map(min, sizes), default=0) <= IMAGE_SIZES[0] else IMAGE_SIZES[1]
    return side, side


def fitted(image: Image.Image, size: Size) -> np.ndarray:
    """Its middle, as (height, width, 3)."""
    if image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.LANCZOS)
    return np.asarray(image)


def kind_of(array: Array) -> str:
    """Arrays of one kind share their range. Floats show theirs clearly enough alone."""
    return array.place if array.dtype.kind == "f" else array.dtype.name


class Decoder:
    """Opens every header first, so that most bad files are named before the long part begins."""

    def __init__(self, train: Split, test: Split | None, asked: int | None) -> None:
        self.levels: dict[str, Levels] = defaultdict(Levels)
        self.stacks: set[str] = set()
        self.size = target_size(self.survey(train), asked)
        if test:
            self.survey(test)
        self.ranges = {kind: levels.black_and_white() for kind, levels in self.levels.items()}
        if self.ranges.get(pictures.DEEP_COLOUR, (0, 65535))[1] < 65535:
            raise RunError(
                f"{self.levels[pictures.DEEP_COLOUR].place} and the other 16-bit colour images use "
                "only their lower bits, which cannot be read; scale them up, or save them as .npy"
            )

    def notes(self) -> list[str]:
        whites = {white for _, white in self.ranges.values()} - {1, 255, 65535}
        return [f"Read as {w.bit_length()}-bit images: {w} is white" for w in sorted(whites)]

    def survey(self, split: Split) -> set[Size]:
        sizes = {array.size for array in split.arrays}
        for array in split.arrays:
            for chunk in array.chunks():
                self.levels[kind_of(array)].see(array.place, chunk)
        for file in split.pictures():
            with warnings.catch_warnings(action="ignore"), pictures.opened(file) as image:
                for number, page in enumerate(pictures.pages(image)):
                    if (depth := pictures.depth_of(page)) and not pictures.stated_white(page):
                        self.levels[depth].see(file.place, pictures.deep_values(page)[None])
                    sizes.add(pictures.displayed_size(page))
                    if number:
                        self.stacks.add(file.name)
        return sizes

    def chunks_of(self, split: Split) -> Iterator[np.ndarray]:
        """uint8, (count, height, width, 3)."""
        for array in split.arrays:
            yield from self.of_array(array)
        groups = itertools.groupby(split.pictures(), lambda file: file.name in self.stacks)
        for are_stacks, files in groups:
            if are_stacks:  # a page at a time, since one may hold the whole data set
                yield from (page[None] for page in self.pages_of(files))
            else:
                yield from self.in_threads(files)

    def of_array(self, array: Array) -> Iterator[np.ndarray]:
        for stored in array.chunks():
            chunk = to_bytes(stored.astype(np.float32), *self.ranges[kind_of(array)])
            if array.size == self.size and chunk.shape[3] != 4:
                yield np.broadcast_to(chunk, (*chunk.shape[:3], 3))
            else:
                images = map(Image.fromarray, chunk if chunk.shape[3] > 1 else chunk[..., 0])
                yield np.stack([fitted(pictures.displayed(image), self.size) for image in images])

    def pages_of(self, files: Iterable[File]) -> Iterator[np.ndarray]:
        for file in files:
            with pictures.opened(file) as image:
                for page in pictures.pages(image):
                    yield fitted(pictures.read_page(page, self.ranges), self.size)

    def in_threads(self, files: Iterator[File]) -> Iterator[np.ndarray]:
        threads = min(8, torch.get_num_threads())
        with ThreadPoolExecutor(threads) as pool:
            while groups := list(
                filter(None, (list(itertools.islice(files, 64)) for _ in range(threads)))
            ):
                yield from pool.map(lambda group: np.stack(list(self.pages_of(group))), groups)

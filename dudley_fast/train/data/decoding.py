"""Brings a split's images to one shape."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image, ImageOps

from ...models import IMAGE_SIZES
from .files import File
from .pictures import displayed, displayed_size, read_picture
from .sources import Split

LARGEST_KEPT_SIDE = 128
Size = tuple[int, int]


def target_size(split: Split, asked: int | None) -> Size:
    """Also opens every header, so that most bad files are named before the long part begins."""
    sizes = {array.size for array in split.arrays} | set(map(displayed_size, split.pictures()))
    if asked:
        return asked, asked
    if len(sizes) == 1 and max(max(sizes)) <= LARGEST_KEPT_SIDE:
        return sizes.pop()
    side = IMAGE_SIZES[0] if max(map(min, sizes)) <= IMAGE_SIZES[0] else IMAGE_SIZES[1]
    return side, side


def fitted(image: Image.Image, size: Size) -> np.ndarray:
    """Its middle, as (height, width, 3)."""
    if image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.LANCZOS)
    return np.asarray(image)


def chunks_of(split: Split, size: Size) -> Iterator[np.ndarray]:
    """uint8, (count, height, width, 3)."""
    for array in split.arrays:
        for chunk in array.chunks():
            if array.size == size and chunk.shape[3] != 4:
                yield np.broadcast_to(chunk, (*chunk.shape[:3], 3))
            else:
                images = (
                    Image.fromarray(each if each.shape[2] > 1 else each[..., 0]) for each in chunk
                )
                yield np.stack([fitted(displayed(image), size) for image in images])

    def decoded(files: list[File]) -> np.ndarray:
        return np.stack([fitted(read_picture(file), size) for file in files])

    files, threads = iter(split.pictures()), min(8, torch.get_num_threads())
    with ThreadPoolExecutor(threads) as pool:
        while groups := list(
            filter(None, (list(itertools.islice(files, 64)) for _ in range(threads)))
        ):
            yield from pool.map(decoded, groups)

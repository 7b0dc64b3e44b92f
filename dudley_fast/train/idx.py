"""Reads images in IDX format, as MNIST and Fashion-MNIST come."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..models import IMAGE_SIZES
from .errors import RunError

MAX_BYTES = 16 * 2**30
MAX_SIDE = max(IMAGE_SIZES)

# Unsigned bytes, as (count, height, width) or (count, height, width, channels).
IMAGE_MAGICS = (b"\0\0\x08\x03", b"\0\0\x08\x04")
IMAGE_FILE = re.compile(r"[^.].*(idx[34]([-._]ubyte)?|\.idx)( ?\(\d+\))?(\.gz)?")
READ_ERRORS = (OSError, EOFError, zlib.error, struct.error)


def open_idx(path: Path) -> io.BufferedIOBase:
    # By content: browsers unpack downloads and leave the .gz in the name.
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def read_images(path: Path) -> Tensor:
    """uint8, (count, channels, height, width)."""
    try:
        with open_idx(path) as file:
            magic = file.read(4)
            if magic not in IMAGE_MAGICS:
                raise RunError(f"{path} is not an IDX file of 8-bit images")
            shape = (*struct.unpack(f">{magic[3]}I", file.read(4 * magic[3])), 1)[:4]
            check_shape(path, shape)
            pixels = np.empty(math.prod(shape), dtype=np.uint8)
            found = file.readinto(pixels.data)
            surplus = file.read(1)  # which also makes gzip verify its checksum
    except READ_ERRORS as error:
        raise RunError(f"{path} cannot be read, or is cut short: {error}") from error
    if found < len(pixels) or surplus:
        state = "has data after" if surplus else "is cut short of"
        raise RunError(f"{path} {state} the {shape[0]} images that its header announces")
    return torch.from_numpy(pixels).view(shape).permute(0, 3, 1, 2).contiguous()


def check_shape(path: Path, shape: tuple[int, ...]) -> None:
    _, height, width, channels = shape
    if 0 in shape:
        raise RunError(f"{path} holds no images")
    if max(height, width) > MAX_SIDE:
        raise RunError(f"{path} holds {height} x {width} images; the limit is {MAX_SIDE} a side")
    if channels not in (1, 3):
        raise RunError(f"{path} holds images with {channels} channels; 1 or 3 are supported")
    if math.prod(shape) > MAX_BYTES:
        raise RunError(
            f"{path} announces {math.prod(shape)} bytes; the limit is {MAX_BYTES >> 30} GiB"
        )


def find_image_files(folder: Path) -> tuple[Path, Path | None]:
    """The training file and the test file, at most three folders down."""
    by_name: dict[tuple[Path, str], Path] = {}
    for pattern in ("*", "*/*", "*/*/*"):
        for path in sorted(folder.glob(pattern)):
            name = path.name.lower()
            if IMAGE_FILE.fullmatch(name) and "label" not in name and path.is_file():
                # One file may be there packed, unpacked, and under both usual spellings.
                by_name.setdefault((path.parent, re.sub(r"\.gz$|[-._]", "", name)), path)
        if by_name:
            break
    test = [path for (_, name), path in by_name.items() if re.search("t10k|test", name)]
    train = [path for path in by_name.values() if path not in test]
    if not train:
        raise RunError(
            f"{folder} has no IDX file of training images, like train-images-idx3-ubyte.gz"
        )
    if len(train) > 1 or len(test) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in train + test)
        raise RunError(
            f"{folder} holds several data sets ({names}); name one file, or separate them"
        )
    return train[0], test[0] if test else None

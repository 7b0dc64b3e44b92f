"""Streams images out of IDX files and NumPy's files."""

import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import RunError
from .files import File
from .pictures import MAX_PIXELS

MAX_BYTES = 2**40
CHUNK_BYTES = 2**22
# Unsigned bytes, as (count, height, width) or with channels.
IDX_MAGICS = (b"\0\0\x08\x03", b"\0\0\x08\x04")
CHANNELS = (1, 3, 4)


class Array(NamedTuple):
    size: tuple[int, int]
    place: str
    dtype: np.dtype
    chunks: Callable[[], Iterator[np.ndarray]]  # (count, height, width, channels)


@contextmanager
def stream_of(file: File) -> Iterator[Any]:
    try:
        with file.open() as stream:
            # By content: browsers unpack downloads and leave the .gz in the name.
            packed = stream.read(2) == b"\x1f\x8b"
            stream.seek(0)
            yield gzip.GzipFile(fileobj=stream) if packed else stream
    except (OSError, EOFError, ValueError, zlib.error, struct.error, zipfile.BadZipFile) as error:
        raise RunError(f"{file.place} cannot be read, or is cut short: {error}") from error


def is_one_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] in CHANNELS and shape[1] > max(CHANNELS)


def with_channels_last(
    file: File, shape: tuple[int, ...], size: int
) -> Callable[[np.ndarray], np.ndarray]:
    if len(shape) not in (3, 4):
        raise RunError(f"{file.place} has shape {shape}, not N x H x W with or without channels")
    if 0 in shape:
        raise RunError(f"{file.place} holds no images")
    if math.prod(shape) * size > MAX_BYTES or math.prod(sorted(shape[1:])[-2:]) > MAX_PIXELS:
        raise RunError(
            f"{file.place} has shape {shape}; "
            f"the limits are 1 TiB and {MAX_PIXELS // 10**6} megapixels"
        )
    if is_one_picture(shape):
        raise RunError(
            f"{file.place} has shape {shape}, which looks like one image with channels; "
            "stack all images into one array of N x H x W x C"
        )
    if len(shape) == 3:
        return lambda chunk: chunk[..., None]
    first, last = shape[1] in CHANNELS, shape[3] in CHANNELS
    if first == last:
        trouble = (
            "its second and its last axis could both"
            if first
            else "neither its second nor its last axis could"
        )
        raise RunError(f"{file.place} has shape {shape}, and {trouble} hold 1, 3 or 4 channels")
    return lambda chunk: chunk if last else chunk.transpose(0, 2, 3, 1)


def raw_chunks(
    file: File, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, whole: bool = False
) -> Iterator[np.ndarray]:
    each = math.prod(shape[1:]) * dtype.itemsize
    step = shape[0] if whole else max(1, CHUNK_BYTES // each)
    for start in range(0, shape[0], step):
        wanted = min(step, shape[0] - start) * each
        if len(data := stream.read(wanted)) < wanted:
            raise RunError(
                f"{file.place} is cut short of the {shape[0]} images that its header announces"
            )
        yield np.frombuffer(data, dtype).reshape(-1, *shape[1:], order="F" if whole else "C")
    if stream.read(1):  # which also makes gzip and zip verify their checksums
        raise RunError(
            f"{file.place} has data after the {shape[0]} images that its header announces"
        )


def stored_array(
    file: File, read_header: Callable[[Any], tuple[tuple[int, ...], bool, np.dtype]]
) -> Array:
    with stream_of(file) as stream:
        shape, by_columns, dtype = read_header(stream)
    if dtype.kind not in "buif":
        raise RunError(f"{file.place} holds {dtype}, not numbers")
    arranged = with_channels_last(file, shape, dtype.itemsize)

    def chunks() -> Iterator[np.ndarray]:
        with stream_of(file) as stream:
            read_header(stream)
            yield from map(arranged, raw_chunks(file, stream, shape, dtype, whole=by_columns))

    _, height, width, _ = arranged(np.empty((0, *shape[1:]))).shape
    return Array((height, width), file.place, dtype, chunks)


def idx_array(file: File) -> Array:
    def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
        if (magic := stream.read(4)) not in IDX_MAGICS:
            raise RunError(f"{file.place} is not an IDX file of 8-bit images")
        return struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3])), False, np.dtype(np.uint8)

    return stored_array(file, read_header)


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
        stream
    )


def npy_array(file: File) -> Array:
    return stored_array(file, npy_header)


def images_in(file: File) -> int:
    """For an .npy file that may hold labels instead."""
    with stream_of(file) as stream:
        shape = npy_header(stream)[0]
    return shape[0] if len(shape) > 2 and not is_one_picture(shape) else 0

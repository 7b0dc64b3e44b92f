"""CIFAR-10's binary batches, and the pickles of CIFAR-10 and CIFAR-100 that torchvision keeps."""

import io
import pickle
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import RunError
from .arrays import Array, stream_of
from .files import File

IMAGE_BYTES, CHUNK, MAX_PICKLE_BYTES = 3 * 32 * 32, 1000, 2**30
NUMPY_NAMES = "_reconstruct", "ndarray", "dtype"


def is_binary_batch(file: File) -> bool:
    return bool(re.fullmatch(r"(data_batch_\d+|test_batch)\.bin", file.base))


def is_pickled_batch(file: File) -> bool:
    if file.base not in ("train", "test"):
        return bool(re.fullmatch(r"data_batch_\d+|test_batch", file.base))
    with file.open() as stream:  # CIFAR-100's names could be anything's
        return stream.read(1) == pickle.PROTO


def as_images(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def binary_array(file: File) -> Array:
    def chunks() -> Iterator[np.ndarray]:
        record = 1 + IMAGE_BYTES  # the label comes first
        with stream_of(file) as stream:
            data = stream.read(CHUNK * record)
            while True:
                if not data or len(data) % record:
                    raise RunError(
                        f"{file.place} is cut short, or is not one of CIFAR-10's binary batches"
                    )
                yield as_images(np.frombuffer(data, np.uint8).reshape(-1, record)[:, 1:])
                if not (data := stream.read(CHUNK * record)):
                    return

    return Array((32, 32), file.place, np.dtype(np.uint8), chunks)


class Inert:
    """Stands in for NumPy's classes, and only keeps what they would have been given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class InertUnpickler(pickle.Unpickler):
    """Imports nothing, so the pickle has nothing to call but `Inert`."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] != "numpy" or name not in NUMPY_NAMES:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return Inert


def pickled_rows(file: File) -> np.ndarray:
    with stream_of(file) as stream:
        if len(data := stream.read(MAX_PICKLE_BYTES + 1)) > MAX_PICKLE_BYTES:
            raise RunError(f"{file.place} is past the limit of 1 GiB for a CIFAR batch")
    try:
        batch = InertUnpickler(io.BytesIO(data), encoding="bytes").load()
        _, shape, dtype, by_columns, values = (batch.get(b"data") or batch["data"]).state
        if dtype.arguments[0] not in (b"u1", "u1") or shape[1:] != (IMAGE_BYTES,) or not shape[0]:
            raise ValueError(f"its data is not rows of {IMAGE_BYTES} bytes")
        return np.frombuffer(values, np.uint8).reshape(shape, order="F" if by_columns else "C")
    except Exception as error:  # a damaged pickle raises all kinds
        raise RunError(f"{file.place} is cut short, or is not a CIFAR batch: {error}") from error


def pickled_array(file: File) -> Array:
    def chunks() -> Iterator[np.ndarray]:
        rows = pickled_rows(file)
        return (as_images(rows[start : start + CHUNK]) for start in range(0, len(rows), CHUNK))

    return Array((32, 32), file.place, np.dtype(np.uint8), chunks)

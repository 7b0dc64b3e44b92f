"""Decodes a data set once, into files that are then memory-mapped.

Each path and size has a folder, with `train`, `test`, and `index.json`, which is written last.
"""

import errno
import hashlib
import json
import math
import mmap
import os
import shutil
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from ...caches import cache_folder
from ..errors import RunError
from .decoding import Decoder
from .drawn import draw_shapes
from .files import Listing
from .pixels import Frame, Pixels
from .sources import Finder, is_data, listing_of

DECODER_VERSION = 2


class ImageSet(NamedTuple):
    train: Pixels
    test: Pixels | None

    def __str__(self) -> str:
        channels, height, width = self.train.frame
        tests = f" and {len(self.test):,} test" if self.test else ""
        kind = "grey" if channels == 1 else "colour"
        counts = f"{len(self.train):,} training{tests} images, {height} x {width}, {kind}"
        return "\n".join((counts, *self.train.notes))


def load_images(path: Path | str | None, size: int | None = None) -> ImageSet:
    """The images at `path`, or drawn shapes. `size` crops and scales them to a square."""
    if path is None:
        drawn = (draw_shapes(count, seed, size or 28) for seed, count in enumerate((8000, 5000)))
        train, test = (Pixels(d.tobytes(), Frame(*d.shape[1:]), zlib.crc32(d.data)) for d in drawn)
        return ImageSet(train, test)
    path = Path(path)
    files, place = listing_of(path), os.fsencode(f"{path.resolve()} {size}")
    root = cache_folder() / "data"
    folder = root / hashlib.sha256(place).hexdigest()[:24]
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        stamp = stamp_of(files)
        try:
            return mapped(folder, stamp)
        except (OSError, ValueError, LookupError, TypeError):  # missing, stale or damaged
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            index = decode(files, str(path), size, folder)
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(f"{root}: {error.strerror}; DUDLEY_FAST_CACHE moves it") from error
            raise
        (folder / "index.json").write_text(
            json.dumps(index | {"stamp": stamp, "source": str(path.resolve())})
        )
        return mapped(folder, stamp)


def stamp_of(files: Listing) -> str:
    """Changes when a data file is added, removed, renamed or written."""
    digest = hashlib.sha256(bytes([DECODER_VERSION]))
    for file in filter(is_data, files()):
        status = os.stat(file.place)
        digest.update(
            repr((file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
        )
    return digest.hexdigest()


def mapped(folder: Path, stamp: str) -> ImageSet:
    index = json.loads((folder / "index.json").read_text())
    if index["stamp"] != stamp:
        raise ValueError("the files have changed")
    frame, splits = Frame(*index["frame"]), {}
    for name, (count, fingerprint) in index["splits"].items():
        with (folder / name).open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(memory) != count * math.prod(frame):
            raise ValueError("the cache is cut short")
        splits[name] = Pixels(memory, frame, fingerprint, index["notes"])
    return ImageSet(splits["train"], splits.get("test"))


def decode(files: Listing, place: str, asked: int | None, folder: Path) -> dict[str, Any]:
    with ExitStack() as cleanup:
        finder = Finder(cleanup, folder)
        train, test = finder.splits(files, place)
        if test and test.arrays and test.arrays[0].size != train.arrays[0].size:
            raise RunError(f"{place} holds training and test images of different shapes")
        decoder, splits = Decoder(train, test, asked), {"train": train, "test": test}
        greys = {
            name: write_split(decoder.chunks_of(split), folder / name)
            for name, split in splits.items()
            if split
        }
    if empty := [name for name in greys if not (folder / name).stat().st_size]:
        raise RunError(f"{place} holds no images in its {empty[0]} set")
    frame = Frame(1 if greys["train"] else 3, *decoder.size)
    return {
        "frame": frame,
        "splits": {name: finish(folder / name, frame) for name in greys},
        "notes": finder.notes + decoder.notes(),
    }


def write_split(chunks: Iterable[np.ndarray], path: Path) -> bool:
    """Writes it in colour, and says whether all of it is grey."""
    grey = True
    with path.open("wb") as file, tqdm(desc="Decoding", unit=" images", delay=2) as bar:
        for chunk in chunks:
            planar = np.ascontiguousarray(chunk.transpose(0, 3, 1, 2))
            grey = grey and bool((planar == planar[:, :1]).all())
            file.write(planar.data)
            bar.update(len(chunk))
    return grey


def finish(path: Path, frame: Frame) -> tuple[int, int]:
    """Keeps one channel of grey images, in place. Returns the count and the checksum."""
    pixels, count, checksum = frame.height * frame.width, 0, 0
    with path.open("r+b") as file:
        while data := file.read(256 * 3 * pixels):
            chunk: np.ndarray = np.frombuffer(data, np.uint8).reshape(-1, 3, pixels)
            if frame.channels == 1:
                chunk = chunk.mean(1).round().astype(np.uint8)
                file.seek(count * pixels)
                file.write(chunk.data)
            count, checksum = count + len(chunk), zlib.crc32(chunk.data, checksum)
            file.seek(count * 3 * pixels)
        file.truncate(count * math.prod(frame))
        os.fsync(file.fileno())
    return count, checksum

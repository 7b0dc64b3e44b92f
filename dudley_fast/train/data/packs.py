"""Streams the image files that are packed into LMDB databases, Parquet files and tar shards."""

import importlib
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from typing import Any

from ..errors import RunError, is_out_of_memory, listed
from .archives import glance, opened
from .files import File
from .pictures import is_picture
from .splits import Route

MAX_RECORD_BYTES = 2**30
RECORDS_AT_ONCE = 256


def is_lmdb(file: File) -> bool:
    return file.base == "data.mdb"


def is_parquet(file: File) -> bool:
    return file.base.endswith(".parquet")


def series_of(file: File) -> str:
    """A shard's name without its number, or the count and hash that Hugging Face adds."""
    return re.sub(r"-\d+-of-\d+[^.]*|\d+", "", file.base)


def record(file: File, key: str, data: bytes) -> File:
    return File(f"{file.name}/{key}", f"{file.place}: {key}", partial(io.BytesIO, data))


@contextmanager
def reading(file: File, module: str, extra: str) -> Iterator[Any]:
    """Gives the optional library, and names the file in its errors."""
    try:
        yield importlib.import_module(module)
    except ImportError as error:
        raise RunError(
            f"{file.place} cannot be read ({error}). "
            f"Install the extra, with `pip install '.[{extra}]'` in a clone"
        ) from error
    except Exception as error:
        if isinstance(error, RunError) or is_out_of_memory(error):
            raise
        raise RunError(f"{file.place} cannot be read, or is cut short: {error}") from error


def lmdb_pictures(file: File) -> Iterator[File]:
    """Each value is an image file, as in LSUN."""
    path, next_key = str(file.path), b""
    with reading(file, "lmdb", "lmdb") as lmdb:
        while True:
            # Opened anew, because the pages that it maps count as memory until it is closed.
            with lmdb.open(path, subdir=False, readonly=True, lock=False) as database:
                pages = os.stat(path).st_size // database.stat()["psize"]
                if pages <= database.info()["last_pgno"]:
                    raise EOFError("its last pages are missing")  # reading them would crash
                with database.begin() as transaction:
                    cursor = transaction.cursor()
                    if not cursor.set_range(next_key):
                        return
                    items = list(islice(cursor, RECORDS_AT_ONCE))
            yield from (record(file, repr(key)[2:-1], data) for key, data in items)
            next_key = items[-1][0] + b"\0"


@contextmanager
def parquet_table(file: File) -> Iterator[Any]:
    with reading(file, "pyarrow.parquet", "parquet") as parquet, file.open() as stream:
        yield parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)


def image_column(file: File) -> str | None:
    """Hugging Face keeps an image as a pair of its file's `bytes` and `path`."""
    with parquet_table(file) as table:
        paths = [column.path for column in table.schema]
        names = [name for name in table.schema_arrow.names if f"{name}.bytes" in paths]
    if len(names) > 1 and "image" not in names:
        raise RunError(
            f"{file.place} has several columns of images ({listed(names)}); "
            "rename the one that you mean to image"
        )
    return "image" if "image" in names else next(iter(names), None)


def parquet_pictures(file: File) -> Iterator[File]:
    column, rows = image_column(file), count()
    with parquet_table(file) as table:
        for batch in table.iter_batches(RECORDS_AT_ONCE, columns=[column], use_threads=False):
            for image, row in zip(batch[column].to_pylist(), rows, strict=False):
                if not (image and image["bytes"]):
                    raise RunError(
                        f"{file.place}: row {row} holds no image, or only its path; "
                        "name the folder of the image files"
                    )
                yield record(file, f"row {row}", image["bytes"])


def route_of(pack: File) -> Route:
    return *pack.folder, series_of(pack)


def shard_members(shard: File) -> Iterator[File]:
    """Its images, named as if the shard were a folder."""
    for member in filter(is_picture, glance(shard)):
        yield member._replace(name="/".join((*route_of(shard), member.name)))


def shard_pictures(file: File) -> Iterator[File]:
    for member in one_a_sample(shard_members(file)):
        with opened(member) as stream:
            if len(data := stream.read(MAX_RECORD_BYTES + 1)) > MAX_RECORD_BYTES:
                raise RunError(f"{member.place} is past the limit of 1 GiB for a shard's image")
        yield member._replace(open=partial(io.BytesIO, data))


def one_a_sample(members: Iterable[File]) -> Iterator[File]:
    """WebDataset names the parts of one sample alike, as in 7.jpg and 7.mask.png."""
    last_key, last_part = None, None
    for member in members:
        key, _, rest = member.base.partition(".")
        part = re.sub(r"\d+|[^.]*$", "", rest)
        if (member.folder, key) == last_key and part != last_part:
            raise RunError(
                f"{member.place} is a second image of its sample, such as a mask; "
                "unpack the images that you mean"
            )
        last_key, last_part = (member.folder, key), part
        yield member

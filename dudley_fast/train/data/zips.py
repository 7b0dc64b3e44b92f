"""The files of a zip archive, in a folder's order and in constant memory.

`zipfile` keeps half a kilobyte for each entry of a directory, so it is shown one page at a time.
"""

import io
import stat
import struct
import threading
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import IO, Any

from ..errors import RunError
from ..folder import RUN_MARKS
from .files import File, is_litter, wanted_among
from .ordering import SortedOnDisk
from .splits import Route, label_of

PAGE = 1000
# The records that end a zip file, in their order. The first two come with the zip64 extension.
END_64, LOCATOR, END = map(struct.Struct, ("<4sQ20xQQQ", "<4s4xQI", "<4s8xII2x"))
ENTRY = struct.Struct("<28x3H12x")  # with the lengths of the three fields that follow it
LONGEST_COMMENT = 2**16


class ZipListing:
    def __init__(self, stream: IO[bytes], place: str) -> None:
        self.stream, self.place, self.lock = stream, place, threading.Lock()
        self.start, self.size, self.stated_start = find_directory(stream)
        self.run_marks: dict[Route, set[str]] = defaultdict(set)
        self.ordered = SortedOnDisk(self.keyed_records())

    def __call__(self) -> Iterator[File]:
        for archive, entry, _ in self.entries(record for _, record in self.ordered):
            folders, name = parts_of(entry)
            is_wanted = wanted_among(self.run_marks.get(folders, ()))
            if name and is_wanted(name) and not any(map(is_litter, folders)):
                place = f"{self.place}: {entry.filename}"
                if stat.S_ISLNK(entry.external_attr >> 16) and label_of(name).is_whole_word:
                    raise RunError(f"{place} is a link, which only works once it is unpacked")
                yield File("/".join((*folders, name)), place, partial(archive.open, entry))

    def keyed_records(self) -> Iterator[tuple[str, bytes]]:
        for _, entry, record in self.entries(self.records()):
            folders, name = parts_of(entry)
            if name in RUN_MARKS:
                self.run_marks[folders].add(name)
            # So that a folder's own files come before its subfolders.
            yield "".join(f"{folder}\1" for folder in folders) + f"\0{name}", record

    def records(self) -> Iterator[bytes]:
        self.stream.seek(self.start)
        while self.stream.tell() < self.start + self.size:
            head = self.stream.read(ENTRY.size)
            yield head + self.stream.read(sum(ENTRY.unpack(head)))

    def entries(
        self, records: Iterator[bytes]
    ) -> Iterable[tuple[zipfile.ZipFile, zipfile.ZipInfo, bytes]]:
        while page := list(islice(records, PAGE)):
            archive = zipfile.ZipFile(self.with_directory(page))
            for entry, record in zip(archive.infolist(), page, strict=True):
                yield archive, entry, record

    def with_directory(self, page: list[bytes]) -> Any:
        size, start = sum(map(len, page)), self.stated_start
        ends = (
            END_64.pack(b"PK\6\6", END_64.size - 12, len(page), size, start),
            LOCATOR.pack(b"PK\6\7", start + size, 1),
            END.pack(b"PK\5\6", 2**32 - 1, 2**32 - 1),
        )
        return Spliced(self.stream, self.lock, self.start, b"".join((*page, *ends)))


def parts_of(entry: zipfile.ZipInfo) -> tuple[Route, str]:
    *folders, name = entry.filename.replace("\\", "/").split("/")
    return tuple(folders), name


def find_directory(stream: IO[bytes]) -> tuple[int, int, int]:
    """Its start, its size, and the start that it states, which ignores anything put in front."""
    extension = END_64.size + LOCATOR.size
    first = stream.seek(max(0, stream.seek(0, 2) - LONGEST_COMMENT - END.size - extension))
    tail = stream.read()
    if (end := tail.rfind(b"PK\5\6", 0, len(tail) - END.size + 4)) < 0:
        raise zipfile.BadZipFile("its directory is missing")
    _, size, stated_start = END.unpack_from(tail, end)
    if end >= extension and tail.startswith(b"PK\6\7", end - LOCATOR.size):
        *_, size, stated_start = END_64.unpack_from(tail, end := end - extension)
    if size > first + end:
        raise zipfile.BadZipFile("its start is missing")
    return first + end - size, size, stated_start


class Spliced(io.RawIOBase):
    """`stream` up to `cut`, and then `tail`. Several share the stream and its lock."""

    def __init__(self, stream: IO[bytes], lock: "threading.Lock", cut: int, tail: bytes) -> None:
        self.stream, self.lock, self.cut, self.tail, self.position = stream, lock, cut, tail, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.cut + len(self.tail))[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position < self.cut:
            with self.lock:
                self.stream.seek(self.position)
                data = self.stream.read(min(len(buffer), self.cut - self.position))
        else:
            data = self.tail[self.position - self.cut :][: len(buffer)]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

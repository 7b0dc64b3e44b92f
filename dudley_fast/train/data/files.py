"""The files of a folder or a zip archive, in one order, without the litter."""

import os
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from ..checkpoint import NAME

LITTER_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


class File(NamedTuple):
    name: str  # within the data set, with forward slashes
    place: str  # for messages
    open: Callable[[], IO[bytes]]

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2].lower()


def is_litter(part: str) -> bool:
    return (part.startswith(".") and part not in (".", "..")) or part in LITTER_FOLDERS


def file_at(place: str, name: str) -> File:
    return File(name, place, lambda: open(place, "rb"))


def folder_files(folder: Path) -> Iterator[File]:
    seen = set()

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or (
            NAME in names and "real.png" in names
        ):  # a loop of links, or a run's pictures
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_litter(name))
        prefix = Path(parent).relative_to(folder).as_posix() + "/"
        names.sort()
        for name in names:
            if not is_litter(name):
                yield file_at(os.path.join(parent, name), prefix.removeprefix("./") + name)


def zip_files(archive: zipfile.ZipFile) -> Iterator[File]:
    def order(entry: zipfile.ZipInfo) -> tuple[list[str], str]:
        *folders, name = entry.filename.replace("\\", "/").split("/")
        return folders, name

    for entry in sorted(archive.infolist(), key=order):
        folders, name = order(entry)
        if name and not any(map(is_litter, (*folders, name))):
            place = f"{archive.filename}: {entry.filename}"
            yield File("/".join((*folders, name)), place, partial(archive.open, entry))

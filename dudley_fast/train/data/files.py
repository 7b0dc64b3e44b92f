"""The files of a folder or a zip archive, in one order, without the litter."""

import os
import stat
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import RunError
from ..folder import is_a_runs_picture, looks_like_a_run
from .splits import Route, label_of, precedence

LITTER_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


class File(NamedTuple):
    name: str  # within the data set, with forward slashes
    place: str  # for messages
    open: Callable[[], IO[bytes]]

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2].lower()

    @property
    def folder(self) -> Route:
        return tuple(self.name.split("/")[:-1])


Listing = Callable[[], Iterable[File]]


def is_litter(part: str) -> bool:
    return (part.startswith(".") and part not in (".", "..")) or part in LITTER_FOLDERS


def wanted_among(names: Collection[str]) -> Callable[[str], bool]:
    """For the files of one folder: neither litter nor a picture that a run drew."""
    beside_a_run = looks_like_a_run(names)
    return lambda name: not is_litter(name) and not (beside_a_run and is_a_runs_picture(name))


def file_at(place: str, name: str) -> File:
    return File(name, place, lambda: open(place, "rb"))


def refuse(error: OSError) -> None:
    raise error


def folders_in(root: Path) -> dict[Path, Route]:
    """Each real folder once, however many links lead to it, and none that belongs to a run."""
    routes: dict[Path, Route] = {}
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        path = Path(parent)
        real, route = path.resolve(), path.relative_to(root).parts
        is_known = real in routes and precedence(route) >= precedence(routes[real])
        leads_back = path.is_symlink() and path.parent.resolve().is_relative_to(real)
        if route and (is_known or leads_back or looks_like_a_run(names)):
            folders.clear()
            continue
        routes[real] = route
        folders[:] = sorted(name for name in folders if not is_litter(name))
        for name in names:
            if "." not in name and not (path / name).exists():  # perhaps to a folder of images
                raise RunError(f"{path / name} is a link to something that is not there")
    return routes


def folder_listing(root: Path) -> Listing:
    routes = sorted(folders_in(root).values())

    def files() -> Iterator[File]:
        for route in routes:
            parent, _, names = next(os.walk(root.joinpath(*route), onerror=refuse))
            names.sort()
            for name in filter(wanted_among(names), names):
                yield file_at(os.path.join(parent, name), "/".join((*route, name)))

    return files


def zip_files(archive: zipfile.ZipFile) -> Iterator[File]:
    def order(entry: zipfile.ZipInfo) -> tuple[list[str], str]:
        *folders, name = entry.filename.replace("\\", "/").split("/")
        return folders, name

    ordered = sorted(archive.infolist(), key=order)
    for folders, group in groupby(ordered, lambda entry: order(entry)[0]):
        entries = [(order(entry)[1], entry) for entry in group]
        is_wanted = wanted_among([name for name, _ in entries])
        for name, entry in entries:
            if name and is_wanted(name) and not any(map(is_litter, folders)):
                place = f"{archive.filename}: {entry.filename}"
                if stat.S_ISLNK(entry.external_attr >> 16) and label_of(name).is_whole_word:
                    raise RunError(f"{place} is a link, which only works once it is unpacked")
                yield File("/".join((*folders, name)), place, partial(archive.open, entry))

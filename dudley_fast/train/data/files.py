"""The files of a folder, in one order, without the litter."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import RunError
from ..folder import RUN_MARKS, is_a_runs_picture, looks_like_a_run
from .ordering import in_order
from .splits import Route, precedence

LITTER_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


class File(NamedTuple):
    name: str  # within the data set, with forward slashes
    place: str  # for messages
    open: Callable[[], IO[bytes]]
    path: str | None = None  # unless it is inside an archive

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
    return File(name, place, lambda: open(place, "rb"), place)


def names_in(folder: Path, of_folders: bool) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if is_folder == of_folders:
                yield entry.name
            elif entry.is_symlink() and "." not in entry.name and not os.path.exists(entry):
                # Perhaps to a folder of images.
                raise RunError(f"{entry.path} is a link to something that is not there")


def run_marks_in(folder: Path) -> list[str]:
    return [name for name in RUN_MARKS if (folder / name).is_file()]


def folders_in(root: Path) -> dict[Path, Route]:
    """Each real folder once, however many links lead to it, and none that belongs to a run."""
    routes: dict[Path, Route] = {}
    waiting: list[Route] = [()]
    while waiting:
        path = root.joinpath(*(route := waiting.pop()))
        real = path.resolve()
        is_known = real in routes and precedence(route) >= precedence(routes[real])
        leads_back = path.is_symlink() and path.parent.resolve().is_relative_to(real)
        if not route or not (is_known or leads_back or looks_like_a_run(run_marks_in(path))):
            routes[real] = route
            folders = sorted(names_in(path, of_folders=True), reverse=True)
            waiting += [(*route, name) for name in folders if not is_litter(name)]
    return routes


def folder_listing(root: Path) -> Listing:
    routes = sorted(folders_in(root).values())

    def files() -> Iterator[File]:
        for route in routes:
            folder = root.joinpath(*route)
            is_wanted = wanted_among(run_marks_in(folder))
            for name in in_order(filter(is_wanted, names_in(folder, of_folders=False))):
                yield file_at(os.path.join(folder, name), "/".join((*route, name)))

    return files

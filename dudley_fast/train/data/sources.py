"""Works out which of the files at a path are the training images, and which the test images."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import RunError, listed
from . import arrays
from .archives import glance, is_archive, unpacked
from .arrays import Array
from .files import File, Listing, file_at, folder_listing, folders_in
from .pictures import SUFFIXES
from .splits import Route, divide_arrays, divide_folders

IDX_FILE = re.compile(r"(?!.*label).*(idx[34]([-._]ubyte)?|\.idx)( ?\(\d+\))?(\.gz)?")
CIFAR_FILE = re.compile(r"(data_batch_\d+|test_batch)\.bin")
UNREAD_FILE = re.compile(
    r"data_batch_1|.*\.(7z|rar|zst|arrow|parquet|h5|hdf5|mat|mdb|tfrecords?(-.*)?|dcm|nii(\.gz)?)"
)
MOST_STRAYS = 10  # so many images may be previews of a data set, or the logo in its manual


class Split(NamedTuple):
    """One of the two is empty."""

    arrays: Sequence[Array] = ()
    pictures: Listing = tuple


Splits = tuple[Split, Split | None]


class Candidate(NamedTuple):
    """Something that may be the data set."""

    name: str
    images: float
    read: Callable[[], Splits]


def is_picture(file: File) -> bool:
    return file.base.endswith(SUFFIXES)


def is_npy(file: File) -> bool:
    return file.base.endswith(".npy")


def is_data(file: File) -> bool:
    if is_picture(file) or is_npy(file) or is_archive(file):
        return True
    return any(pattern.fullmatch(file.base) for pattern in (IDX_FILE, CIFAR_FILE))


def images_in(file: File) -> float:
    """Roughly: a data file that is neither a picture nor a NumPy array counts as many."""
    return 1 if is_picture(file) else arrays.images_in(file) if is_npy(file) else math.inf


def listing_of(path: Path) -> Listing:
    if not path.exists():
        raise RunError(f"{path} does not exist")
    return folder_listing(path) if path.is_dir() else lambda: [file_at(str(path), path.name)]


def holds_data(root: Path, folder: Path) -> bool:
    """Whether `folder` lies within the data set at `root`, and has any of its files under it."""
    route = folders_in(root).get(folder.resolve())
    return route is not None and any(
        file.folder[: len(route)] == route for file in filter(is_data, folder_listing(root)())
    )


class Finder:
    """`notes` collects what a user should know of the choices made."""

    def __init__(self, cleanup: ExitStack, scratch: Path) -> None:
        self.cleanup, self.scratch, self.depth = cleanup, scratch, 0
        self.notes: list[str] = []

    def splits(self, files: Listing, place: str) -> Splits:
        others = [file for file in files() if not is_picture(file) and is_data(file)]
        folders = Counter(file.folder for file in files() if is_picture(file))
        for pattern, read in ((IDX_FILE, arrays.idx_array), (CIFAR_FILE, arrays.cifar_array)):
            if found := [file for file in others if pattern.fullmatch(file.base)]:
                rest = [file.name for file in others if file not in found]
                self.leave_out([named_pictures(files, folders), *rest] if folders else rest)
                joins = pattern is CIFAR_FILE and len({file.folder for file in found}) == 1
                return self.of_arrays(without_copies(found), read, place, joins)

        candidates: list[Candidate] = []
        for candidate in self.candidates(files, folders, others, place):
            candidates = sorted([*candidates, candidate], key=lambda each: -each.images)
            if len(candidates) > 1 and candidates[1].images > MOST_STRAYS:
                break  # there may be thousands of shards
        if not candidates or candidates[0].images <= MOST_STRAYS:
            refuse_unread_formats(files, place)
        if not candidates:
            raise RunError(
                f"{place} holds no images: no image files, IDX files, CIFAR-10 batches or NumPy "
                "arrays"
            )
        largest, *strays = candidates
        if any(each.images > min(MOST_STRAYS, largest.images / 4) for each in strays):
            raise several(place, [each.name for each in candidates])
        self.leave_out([each.name for each in strays])
        return largest.read()

    def candidates(
        self, files: Listing, folders: Counter[Route], others: Sequence[File], place: str
    ) -> Iterator[Candidate]:
        if folders:
            read = partial(self.of_pictures, files, folders, place)
            yield Candidate(named_pictures(files, folders), folders.total(), read)
        counts = {file: arrays.images_in(file) for file in filter(is_npy, others)}
        archives = list(filter(is_archive, others)) if self.depth < 2 else []
        stacked = [file for file, count in counts.items() if count]
        if counts and not (stacked or folders or archives):
            stacked = [next(iter(counts))]  # reading it says what is wrong with it
        if stacked:
            read = partial(self.of_arrays, stacked, arrays.npy_array, place)
            yield Candidate(listed([file.name for file in stacked]), max(counts.values()), read)
        if len(archives) == 1 and not (folders or stacked):
            yield Candidate(archives[0].name, math.inf, partial(self.of_archive, archives[0]))
        elif archives:
            yield from self.unlike_loose_files(archives, files)

    def unlike_loose_files(self, archives: Sequence[File], files: Listing) -> Iterator[Candidate]:
        """People keep an archive beside what they unpacked from it."""
        loose = Counter(file.base for file in files())
        for archive in archives:
            inside = [(file.base, images_in(file)) for file in glance(archive) if is_data(file)]
            count = sum(images for _, images in inside)
            if count and all(n <= loose[name] for name, n in Counter(n for n, _ in inside).items()):
                self.notes.append(f"Left out, as it is unpacked already: {archive.name}")
            elif count:
                yield Candidate(archive.name, count, partial(self.of_archive, archive))

    def leave_out(self, names: Sequence[str]) -> None:
        if names:
            self.notes.append(f"Left out: {listed(names)}")

    def of_archive(self, file: File) -> Splits:
        self.depth += 1
        return self.splits(unpacked(file, self.cleanup, self.scratch), file.place)

    def of_arrays(
        self, files: Sequence[File], read: Callable[[File], Array], place: str, joins: bool = False
    ) -> Splits:
        routes = {(*file.folder, file.name.rpartition("/")[2]): file for file in files}
        *parts, notes = divide_arrays(routes, place)
        train, test = ([file for route, file in routes.items() if route in part] for part in parts)
        if not joins and (len(train) > 1 or len(test) > 1):
            raise several(place, [file.name for file in files])
        self.notes += notes
        return Split([read(file) for file in train]), Split([read(test[0])]) if test else None

    def of_pictures(self, files: Listing, folders: Counter[Route], place: str) -> Splits:
        def within(routes: set[Route]) -> Split:
            return Split(
                pictures=lambda: (f for f in files() if is_picture(f) and f.folder in routes)
            )

        train, test, notes = divide_folders(folders, place)
        self.notes += notes
        return within(train), within(test) if test else None


def named_pictures(files: Listing, folders: Counter[Route]) -> str:
    first, count = next(filter(is_picture, files())).name, folders.total()
    return first if count == 1 else f"{count:,} image files such as {first}"


def several(place: str, names: Sequence[str]) -> RunError:
    advice = (
        "unpack it, as a zip file if it is .npz, and name the one that you mean"
        if is_archive(file_at(place, place))
        else "name the one that you mean, or separate them"
    )
    return RunError(f"{place} holds several data sets ({listed(names, 6)}); {advice}")


def refuse_unread_formats(files: Listing, place: str) -> None:
    names = [file.name for file in files() if UNREAD_FILE.fullmatch(file.base)]
    if any(name.endswith("data_batch_1") for name in names):
        raise RunError(
            f"{place} holds CIFAR-10's Python version, which is pickled; use its binary version"
        )
    if names:
        raise RunError(
            f"{place} holds {listed(names)}, in a format that is not read; "
            "save its images as image files or as one .npy array, or move it away"
        )


def without_copies(files: Sequence[File]) -> list[File]:
    """One file may be there packed, unpacked, under both usual spellings, and in its own folder."""

    def key(file: File) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(re.sub(r"\.gz$|[-._]", "", part) for part in file.name.lower().split("/"))
        )

    return list({key(file): file for file in files}.values())

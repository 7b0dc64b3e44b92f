"""Works out which of the files at a path are the training images, and which the test images."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..errors import RunError, listed
from . import arrays, cifar, packs
from .archives import glance, is_archive, is_tar, on_disk, unpacked
from .arrays import Array
from .files import File, Listing, file_at, folder_listing, folders_in
from .ordering import in_order
from .pictures import is_picture
from .splits import WORDS, Route, divide_arrays, divide_folders
from .unread import refuse_unread_formats

IDX_FILE = re.compile(r"(?!.*label).*(idx[34]([-._]ubyte)?|\.idx)( ?\(\d+\))?(\.gz)?")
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


def is_idx(file: File) -> bool:
    return bool(IDX_FILE.fullmatch(file.base))


# Formats that are taken before any other: how to know a file, and how to read it.
STANDARD_SETS = (
    (is_idx, arrays.idx_array),
    (cifar.is_binary_batch, cifar.binary_array),
    (cifar.is_pickled_batch, cifar.pickled_array),
)


def is_npy(file: File) -> bool:
    return file.base.endswith(".npy")


def is_data(file: File) -> bool:
    kinds = is_picture, is_npy, is_archive, packs.is_lmdb, packs.is_parquet
    return any(is_one(file) for is_one in kinds) or any(test(file) for test, _ in STANDARD_SETS)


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
        for is_one, read in STANDARD_SETS:
            if found := list(filter(is_one, others)):
                rest = [file.name for file in others if file not in found]
                self.leave_out([named_pictures(files, folders), *rest] if folders else rest)
                joins = is_one is not is_idx and len({file.folder for file in found}) == 1
                return self.of_arrays(without_copies(found), read, place, joins)

        candidates: list[Candidate] = []
        for candidate in self.candidates(files, folders, others, place):
            candidates = sorted([*candidates, candidate], key=lambda each: -each.images)
            if len(candidates) > 1 and candidates[1].images > MOST_STRAYS:
                break  # there may be thousands of archives
        tables = list(filter(packs.is_parquet, others))
        if not candidates or candidates[0].images <= MOST_STRAYS:
            # Only now, because Parquet files beside other images are their labels.
            tables = list(map(self.on_disk, tables))
            if columns := {file: name for file in tables if (name := packs.image_column(file))}:
                self.leave_out([each.name for each in candidates])
                self.notes.append(f"Read from the column {listed(sorted(set(columns.values())))}")
                return self.of_packs(list(columns), packs.parquet_pictures, place)
            refuse_unread_formats(files, place, is_all=not candidates)
        if not candidates:
            raise RunError(
                f"{place} holds no images: no image files, IDX files, CIFAR batches, NumPy arrays, "
                "LMDB, or Parquet with a column of images"
            )
        largest, *strays = candidates
        if any(each.images > min(MOST_STRAYS, largest.images / 4) for each in strays):
            raise several(place, [each.name for each in candidates])
        self.leave_out([each.name for each in strays] + [file.name for file in tables])
        return largest.read()

    def candidates(
        self, files: Listing, folders: Counter[Route], others: Sequence[File], place: str
    ) -> Iterator[Candidate]:
        if folders:
            read = partial(self.of_pictures, lambda _: files(), folders, place)
            yield Candidate(named_pictures(files, folders), folders.total(), read)
        counts = {file: arrays.images_in(file) for file in filter(is_npy, others)}
        archives = list(filter(is_archive, others)) if self.depth < 2 else []
        stacked = [file for file, count in counts.items() if count]
        if counts and not (stacked or folders or archives):
            stacked = [next(iter(counts))]  # reading it says what is wrong with it
        if stacked:
            read = partial(self.of_arrays, stacked, arrays.npy_array, place)
            yield Candidate(listed([file.name for file in stacked]), max(counts.values()), read)
        if databases := list(filter(packs.is_lmdb, others)):
            read = partial(self.of_databases, databases, place)
            yield Candidate(listed([file.name for file in databases]), math.inf, read)
        if len(archives) == 1 and not (folders or stacked or databases):
            yield Candidate(archives[0].name, math.inf, partial(self.of_archive, archives[0]))
            return
        for series in in_series(archives):
            yield from self.among_archives(series, files, place)

    def among_archives(self, series: list[File], files: Listing, place: str) -> Iterator[Candidate]:
        names = listed([file.name for file in series])
        if all(is_unpacked(part, files) for part in (series[:1], series[1:]) if part):
            self.notes.append(f"Left out, as it is unpacked already: {names}")
        elif len(series) > 1 and any(map(is_picture, glance(series[0]))):
            yield Candidate(names, math.inf, partial(self.of_shards, series, place))
        else:
            for archive in series:
                if count := sum(map(images_in, filter(is_data, glance(archive)))):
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

    def on_disk(self, file: File) -> File:
        return on_disk(file, self.cleanup, self.scratch)

    def of_databases(self, files: Sequence[File], place: str) -> Splits:
        return self.of_packs(list(map(self.on_disk, files)), packs.lmdb_pictures, place)

    def of_packs(
        self, files: Sequence[File], pictures: Callable[[File], Iterable[File]], place: str
    ) -> Splits:
        """Files that differ only in their numbers are one split."""
        routes = {file: packs.route_of(file) for file in files}
        train, test, notes = divide_arrays(set(routes.values()), place)
        if len(train) > 1:
            raise several(place, [file.name for file in files if routes[file] in train])
        self.notes += notes

        def within(part: set[Route]) -> Split:
            chosen = [file for file in files if routes[file] in part]
            return Split(pictures=lambda: chain.from_iterable(map(pictures, chosen)))

        return within(train), within(test) if test else None

    def of_shards(self, shards: Sequence[File], place: str) -> Splits:
        def files_in(routes: set[Route]) -> Iterator[File]:
            tops = {route[:end] for route in routes for end in range(1, len(route) + 1)}
            chosen = (shard for shard in shards if packs.route_of(shard) in tops)
            return chain.from_iterable(map(packs.shard_pictures, chosen))

        folders = Counter(file.folder for shard in shards for file in packs.shard_members(shard))
        self.notes.append(f"Read as shards of one set: {listed([file.name for file in shards])}")
        return self.of_pictures(files_in, folders, place)

    def of_pictures(
        self, files_in: Callable[[set[Route]], Iterable[File]], folders: Counter[Route], place: str
    ) -> Splits:
        """`files_in` gives at least the files in those folders."""

        def within(routes: set[Route]) -> Split:
            return Split(
                pictures=lambda: (
                    file for file in files_in(routes) if is_picture(file) and file.folder in routes
                )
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


def in_series(archives: Sequence[File]) -> list[list[File]]:
    """Tar files are shards of one set if their names differ only in numbers and splits."""
    found: dict[str | File, list[File]] = defaultdict(list)
    for file in archives:
        series = re.sub("|".join(WORDS.values()), "", packs.series_of(file))
        found[series if is_tar(file) else file].append(file)
    return list(found.values())


def is_unpacked(archives: Sequence[File], files: Listing) -> bool:
    """People keep an archive beside what they unpacked from it."""
    packed = chain.from_iterable(map(glance, archives))
    inside = in_order(file.base for file in packed if is_data(file) and images_in(file))
    loose, first = in_order(file.base for file in files()), next(inside, None)
    # Both are sorted, so each search goes on where the last one ended.
    return first is not None and all(name in loose for name in chain([first], inside))


def without_copies(files: Sequence[File]) -> list[File]:
    """One file may be there packed, unpacked, under both usual spellings, and in its own folder."""

    def key(file: File) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(re.sub(r"\.gz$|[-._]", "", part) for part in file.name.lower().split("/"))
        )

    return list({key(file): file for file in files}.values())

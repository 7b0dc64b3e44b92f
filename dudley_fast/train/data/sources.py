"""Works out which of the files at a path are the training images, and which the test images."""

import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import RunError
from . import arrays
from .arrays import Array
from .files import File, file_at, folder_files, zip_files
from .pictures import SUFFIXES

IDX_FILE = re.compile(r"(?!.*label).*(idx[34]([-._]ubyte)?|\.idx)( ?\(\d+\))?(\.gz)?")
CIFAR_FILE = re.compile(r"(data_batch_\d+|test_batch)\.bin")
ZIP_FILE, TAR_FILE = re.compile(r".*\.(zip|npz)"), re.compile(r".*\.(tar|tgz|tar\.(gz|xz|bz2))")
TEST_WORD = re.compile(r"(^|[^a-z])(t10k|test)")
MAX_UNPACKED_BYTES = 2**36

Listing = Callable[[], Iterable[File]]


class Split(NamedTuple):
    """One of the two is empty."""

    arrays: Sequence[Array] = ()
    pictures: Listing = tuple


def is_data(file: File) -> bool:
    patterns = IDX_FILE, CIFAR_FILE, ZIP_FILE, TAR_FILE
    return file.base.endswith((*SUFFIXES, ".npy")) or any(p.fullmatch(file.base) for p in patterns)


def listing_of(path: Path) -> Listing:
    if not path.exists():
        raise RunError(f"{path} does not exist")
    return (
        (lambda: folder_files(path)) if path.is_dir() else lambda: [file_at(str(path), path.name)]
    )


def find_splits(
    files: Listing, place: str, cleanup: ExitStack, scratch: Path, depth: int = 0
) -> tuple[Split, Split | None]:
    others = [file for file in files() if is_data(file) and not file.base.endswith(SUFFIXES)]

    def named(pattern: re.Pattern[str]) -> list[File]:
        return [file for file in others if pattern.fullmatch(file.base)]

    if idx_files := named(IDX_FILE):
        return array_splits(without_copies(idx_files), arrays.idx_array, place)
    if batches := named(CIFAR_FILE):
        return array_splits(
            batches,
            arrays.cifar_array,
            place,
            joins=len({f.name.rpartition("/")[0] for f in batches}) == 1,
        )
    if any(file.base.endswith(SUFFIXES) for file in files()):
        return picture_splits(files)
    if npy_files := [file for file in others if file.base.endswith(".npy")]:
        return array_splits(
            list(filter(arrays.holds_images, npy_files)) or npy_files[:1], arrays.npy_array, place
        )
    if len(others) > 1:
        raise several(place, others)
    if others and depth < 2:
        inside = unpacked(others[0], cleanup, scratch)
        return find_splits(inside, others[0].place, cleanup, scratch, depth + 1)
    if any(file.base == "data_batch_1" for file in files()):
        raise RunError(
            f"{place} holds CIFAR-10's Python version, which is pickled; use its binary version"
        )
    raise RunError(
        f"{place} holds no images: no image files, IDX files, CIFAR-10 batches or NumPy arrays"
    )


def several(place: str, files: Sequence[File]) -> RunError:
    names = ", ".join(file.name for file in files[:6])
    return RunError(f"{place} holds several data sets ({names}); name one file, or separate them")


def without_copies(files: Sequence[File]) -> list[File]:
    """One file may be there packed, unpacked, under both usual spellings, and in its own folder."""

    def key(file: File) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(re.sub(r"\.gz$|[-._]", "", part) for part in file.name.lower().split("/"))
        )

    return list({key(file): file for file in files}.values())


def array_splits(
    files: Sequence[File], read: Callable[[File], Array], place: str, joins: bool = False
) -> tuple[Split, Split | None]:
    test = [file for file in files if TEST_WORD.search(file.base)]
    train = [file for file in files if file not in test]
    if not train:
        train, test = test, []
    if not joins and (len(train) > 1 or len(test) > 1):
        raise several(place, files)
    return Split([read(file) for file in train]), Split([read(test[0])]) if test else None


def picture_splits(files: Listing) -> tuple[Split, Split | None]:
    """A folder named "test" is held out only if there is also one named "train"."""

    def pictures() -> Iterator[File]:
        return (file for file in files() if file.base.endswith(SUFFIXES))

    def is_in(name: str, file: File) -> bool:
        return not {name, f"{name}ing"}.isdisjoint(file.name.lower().split("/")[:-1])

    def is_test(file: File) -> bool:
        return is_in("test", file) and not is_in("train", file)

    if not (any(map(is_test, pictures())) and any(is_in("train", file) for file in pictures())):
        return Split(pictures=pictures), None
    train = Split(pictures=lambda: (file for file in pictures() if not is_test(file)))
    return train, Split(pictures=lambda: filter(is_test, pictures()))


def unpacked(file: File, cleanup: ExitStack, scratch: Path) -> Listing:
    try:
        if ZIP_FILE.fullmatch(file.base):
            archive = cleanup.enter_context(zipfile.ZipFile(cleanup.enter_context(file.open())))
            archive.filename = file.place
            return lambda: zip_files(archive)
        # A tar file can only be read in its own order.
        folder, total = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=scratch))), 0
        with file.open() as stream, tarfile.open(fileobj=stream) as tar:
            for member in tar:
                if (total := total + member.size) > MAX_UNPACKED_BYTES:
                    raise RunError(
                        f"{file.place} is past the limit of 64 GiB for a tar file; unpack it"
                    )
                tar.extract(member, folder, set_attrs=False, filter="data")
            rest: Any = tar.fileobj  # read to its end, where compressed files have their checksum
            if not sum(map(len, iter(lambda: rest.read(2**20), b""))):
                raise EOFError("its end marker is missing")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise RunError(f"{file.place} is cut short, or is not an archive: {error}") from error
    return lambda: (
        each._replace(place=f"{file.place}: {each.name}") for each in folder_files(folder)
    )

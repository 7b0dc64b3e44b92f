"""The files in a zip or tar file."""

import gzip
import lzma
import re
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..errors import RunError
from .files import File, Listing, file_at, folder_listing, is_litter
from .zips import ZipListing

ZIP_FILE, TAR_FILE = re.compile(r".*\.(zip|npz)"), re.compile(r".*\.(tar|tgz|tar\.(gz|xz|bz2))")
MAX_UNPACKED_BYTES = 2**36
DAMAGE = zipfile.BadZipFile, tarfile.TarError, EOFError, struct.error, zlib.error, lzma.LZMAError


def is_tar(file: File) -> bool:
    return bool(TAR_FILE.fullmatch(file.base))


def is_archive(file: File) -> bool:
    return is_tar(file) or bool(ZIP_FILE.fullmatch(file.base))


@contextmanager
def opened(file: File) -> Iterator[IO[bytes]]:
    try:
        with file.open() as stream:
            yield stream
    except (*DAMAGE, gzip.BadGzipFile) as error:
        raise RunError(f"{file.place} is cut short, or is not an archive: {error}") from error


def members(tar: Any) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # which would grow with each
        yield member
    # tarfile takes a missing or damaged header for the end, which is two blocks of zeros.
    if set(tar.fileobj.read(tarfile.BLOCKSIZE)) != {0}:
        raise EOFError("its end marker is missing")
    while tar.fileobj.read(2**20):  # to the end, where compressed files have their checksum
        pass


def glance(file: File) -> Iterator[File]:
    """Its files, with nothing unpacked. A tar's come in its order, and open only until the next."""
    with opened(file) as stream:
        if not is_tar(file):
            yield from ZipListing(stream, file.place)()
            return
        with tarfile.open(fileobj=stream) as tar:
            for member in members(tar):
                if member.isfile() and not any(map(is_litter, member.name.split("/"))):
                    extract: Any = partial(tar.extractfile, member)
                    yield File(member.name, f"{file.place}: {member.name}", extract)


def scratch_folder(cleanup: ExitStack, scratch: Path) -> Path:
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=scratch)))


def unpacked(file: File, cleanup: ExitStack, scratch: Path) -> Listing:
    if not is_tar(file):
        return ZipListing(cleanup.enter_context(opened(file)), file.place)
    # A tar file can only be read in its own order.
    folder, total = scratch_folder(cleanup, scratch), 0
    with opened(file) as stream, tarfile.open(fileobj=stream) as tar:
        for member in members(tar):
            if (total := total + member.size) > MAX_UNPACKED_BYTES:
                raise RunError(
                    f"{file.place} is past the limit of 64 GiB for a tar file; unpack it"
                )
            tar.extract(member, folder, set_attrs=False, filter="data")
    files = folder_listing(folder)
    return lambda: (each._replace(place=f"{file.place}: {each.name}") for each in files())


def on_disk(file: File, cleanup: ExitStack, scratch: Path) -> File:
    """With a path, for a reader that maps it or jumps about in it."""
    if file.path:
        return file
    path = scratch_folder(cleanup, scratch) / "unpacked"
    with opened(file) as stream, path.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return file_at(str(path), file.name)._replace(place=file.place)

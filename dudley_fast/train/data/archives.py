"""The files in a zip or tar file."""

import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import RunError
from .files import File, Listing, folder_listing, is_litter, zip_files

ZIP_FILE, TAR_FILE = re.compile(r".*\.(zip|npz)"), re.compile(r".*\.(tar|tgz|tar\.(gz|xz|bz2))")
MAX_UNPACKED_BYTES = 2**36


def is_archive(file: File) -> bool:
    return bool(ZIP_FILE.fullmatch(file.base) or TAR_FILE.fullmatch(file.base))


@contextmanager
def opened(file: File) -> Iterator[Any]:
    try:
        with file.open() as stream:
            if ZIP_FILE.fullmatch(file.base):
                with zipfile.ZipFile(stream) as archive:
                    archive.filename = file.place
                    yield archive
            else:
                with tarfile.open(fileobj=stream) as tar:
                    yield tar
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise RunError(f"{file.place} is cut short, or is not an archive: {error}") from error


def glance(file: File) -> Iterator[File]:
    """Its files in their own order, with nothing unpacked. Each opens only until the next."""
    with opened(file) as archive:
        if isinstance(archive, zipfile.ZipFile):
            yield from zip_files(archive)
            return
        for member in archive:
            if member.isfile() and not any(map(is_litter, member.name.split("/"))):
                place = f"{file.place}: {member.name}"
                yield File(member.name, place, partial(archive.extractfile, member))


def unpacked(file: File, cleanup: ExitStack, scratch: Path) -> Listing:
    if ZIP_FILE.fullmatch(file.base):
        return partial(zip_files, cleanup.enter_context(opened(file)))
    # A tar file can only be read in its own order.
    folder, total = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=scratch))), 0
    with opened(file) as tar:
        for member in tar:
            if (total := total + member.size) > MAX_UNPACKED_BYTES:
                raise RunError(
                    f"{file.place} is past the limit of 64 GiB for a tar file; unpack it"
                )
            tar.extract(member, folder, set_attrs=False, filter="data")
        # Read to its end, where compressed files have their checksum.
        if not sum(map(len, iter(lambda: tar.fileobj.read(2**20), b""))):
            raise EOFError("its end marker is missing")
    files = folder_listing(folder)
    return lambda: (each._replace(place=f"{file.place}: {each.name}") for each in files())

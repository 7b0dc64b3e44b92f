"""Names data in a format that is not read, and says how to convert it."""

import re

from ..errors import RunError, listed
from .files import File, Listing

TABLE = r".*\.[ct]sv(\.gz)?"
ADVICE = {
    r".*\.(h5|hdf5?|he5)": (
        'HDF5, which is not read. Convert it with numpy.save("train.npy", h5py.File(PATH)[KEY])'
    ),
    r".*\.arrow": (
        "Arrow, which is not read. Convert it with the to_parquet method of Hugging Face's datasets"
    ),
    r".*\.(7z|rar|zst|mat|mdb|tfrecords?(-.*)?|dcm|nii(\.gz)?)": (
        "a format that is not read. Save its images as image files or as one .npy array"
    ),
    TABLE: (
        "CSV, which is not read. If it has a header, and a row is a label and 28 x 28 pixels, "
        'convert it with numpy.save("train.npy", '
        'numpy.loadtxt(PATH, delimiter=",", skiprows=1)[:, 1:].reshape(-1, 28, 28))'
    ),
}
SMALL_TABLE_BYTES = 2**20


def may_be_labels(file: File) -> bool:
    if not re.fullmatch(TABLE, file.base):
        return False
    with file.open() as stream:
        return len(stream.read(SMALL_TABLE_BYTES)) < SMALL_TABLE_BYTES


def refuse_unread_formats(files: Listing, place: str, is_all: bool) -> None:
    """`is_all` is false where there are a few images too, which may be previews."""
    for pattern, advice in ADVICE.items():
        found = (file for file in files() if re.fullmatch(pattern, file.base))
        if names := [file.name for file in found if is_all or not may_be_labels(file)]:
            aside = "" if is_all else ", or move it away"
            raise RunError(f"{place} holds {listed(names)}, in {advice}{aside}")

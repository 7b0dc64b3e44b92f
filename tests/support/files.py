"""Data files, made as people's tools make them."""

import io
import struct
import tarfile
import zipfile

import numpy as np
from PIL import Image

GREY = np.arange(5 * 6 * 7, dtype=np.uint8).reshape(5, 6, 7)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], -1)
TRAIN = "train-images-idx3-ubyte"
# Named much like a run's own.
USERS_FILES = dict.fromkeys(
    (
        *("samples.png", "samples-best.png", "samples-000007.png", "samples-0000001.png"),
        *("checkpoint-best.pt", "events.out.tfevents.1700000000.host.1.0", "kept/real.png"),
    ),
    b"mine",
)


def header(*shape):
    return bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)


def idx(images):
    return header(*images.shape) + images.tobytes()


def saved(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def npy(array):
    return saved(lambda buffer: np.save(buffer, array))


def picture(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    return saved(lambda buffer: image.save(buffer, kind, **options))


def pictures(images, pattern="{}.png"):
    return {pattern.format(k): picture(image) for k, image in enumerate(images)}


def zipped(files):
    def save(buffer):
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in reversed(files.items()):
                archive.writestr(name, data)

    return saved(save)


def tarred(files, mode="w:gz"):
    def save(buffer):
        with tarfile.open(fileobj=buffer, mode=mode) as archive:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))

    return saved(save)


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder

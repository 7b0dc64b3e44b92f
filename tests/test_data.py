"""Data as people have it, its cache, and batches."""

import gzip
import os
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, TiffImagePlugin

from dudley_fast.train import RunError
from dudley_fast.train.data import Batches, Frame, cache, load_images

from .support.files import (
    COLOUR,
    GREY,
    TRAIN,
    header,
    idx,
    npy,
    picture,
    pictures,
    saved,
    tarred,
    write,
    zipped,
)

LITTER = {
    "notes.txt": b"x",
    "labels.csv": b"1,2",
    ".DS_Store": b"x",
    "Thumbs.db": b"x",
    "._0.png": b"resource fork",
    "0.png:Zone.Identifier": b"x",
    "__MACOSX/0.png": b"x",
    ".ipynb_checkpoints/0-checkpoint.png": picture(GREY[0]),
}


def deep(bits):
    return (GREY * ((2**bits - 1) / 255)).round().astype(np.uint16)


def stack(pages, **options):
    first, *rest = map(Image.fromarray, pages)
    return picture(first, "TIFF", save_all=True, append_images=rest, **options)


def deep_colour(grey):
    """A PNG with three equal channels of 16 bits, which Pillow does not write."""
    head = struct.pack(">II5B", *grey.shape[::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in grey))
    chunks = b"IHDR" + head, b"IDAT" + rows, b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


FROM_GREY = {
    "IDX": {TRAIN: idx(GREY), "train-labels-idx1-ubyte": header(5) + bytes(5), **LITTER},
    "IDX, gzipped": {f"{TRAIN}.gz": gzip.compress(idx(GREY))},
    "IDX, unpacked in place": {f"{TRAIN}.gz": idx(GREY)},
    "IDX, capitals": {"TRAIN-IMAGES.IDX3-UBYTE": idx(GREY)},
    "IDX, second download": {f"{TRAIN} (1).gz": gzip.compress(idx(GREY))},
    "IDX, torchvision": {
        f"MNIST/raw/{TRAIN}": idx(GREY),
        f"MNIST/raw/{TRAIN}.gz": gzip.compress(idx(GREY)),
    },
    "IDX, Kaggle": {
        "archive.zip": zipped({f"{TRAIN}/{TRAIN}": idx(GREY), "train-images.idx3-ubyte": idx(GREY)})
    },
    "a folder": pictures(GREY) | LITTER,
    "nested folders": pictures(GREY, "a b/ü {}/x.PNG"),
    "another extension": pictures(GREY, "{}.JPG"),
    "grey saved as colour": pictures(GREY[..., None].repeat(3, -1)),
    "16 bits": pictures(GREY.astype(np.uint16) * 257),
    "16-bit TIFF": {
        f"{k}.tif": picture(g.astype(">u2") * np.uint16(257), "TIFF") for k, g in enumerate(GREY)
    },
    "float TIFF": {f"{k}.tiff": picture(g / np.float32(255), "TIFF") for k, g in enumerate(GREY)},
    "a palette": {f"{k}.gif": picture(g, "GIF") for k, g in enumerate(GREY)},
    "a zip": {"x.ZIP": zipped(pictures(GREY, "a/{}/b.png") | LITTER)},
    "a zip from Windows": {"x.zip": zipped(pictures(GREY, "a\\{}.png"))},
    "a tar": {"x.tar.gz": tarred(pictures(GREY, "./a/{}.png") | LITTER)},
    "beside a run": pictures(GREY)
    | {"runs/a/checkpoint.pt": b"", "runs/a/real.png": picture(COLOUR[0])},
    "in a run's own folder": pictures(GREY)
    | dict.fromkeys(("checkpoint.pt", "real.png", "curves.png", "samples-000500.png"), b""),
    "zipped with a run": {
        "x.zip": zipped(pictures(GREY) | {"run/checkpoint.pt": b"", "run/real.png": b""})
    },
    "npy beside a preview": {"x.npy": npy(GREY), "preview.png": picture(COLOUR[0])},
    "npy beside its mean": {"x.npy": npy(GREY), "mean.npy": npy(COLOUR[0])},
    "npz beside a preview": {"x.npz": saved(lambda f: np.savez(f, GREY)), "a.jpg": b""},
    "a zip beside a preview": {"x.zip": zipped(pictures(GREY)), "preview.png": b""},
    "a tar beside a preview": {"x.tgz": tarred(pictures(GREY)), "docs/preview.png": b""},
    "a zipped npy and preview": {"x.zip": zipped({"x.npy": npy(GREY), "preview.png": b""})},
    "a zip beside labels": {"x.zip": zipped(pictures(GREY)), "y.npy": npy(np.arange(5))},
    "a zip beside annotations": {"x.zip": zipped(pictures(GREY)), "y.zip": zipped(LITTER)},
    "beside its zip": pictures(GREY, "x/{}.png") | {"x.zip": zipped(pictures(GREY) | LITTER)},
    "beside its tar": pictures(GREY) | {"x.tar": tarred(pictures(GREY, "./{}.png"), "w")},
    "beside statistics": pictures(GREY) | {"fid.npz": saved(lambda f: np.savez(f, np.eye(3)))},
    "beside a manual": pictures(GREY) | {"manual.zip": zipped({"logo.png": b""})},
    "8 bits in 16": pictures(GREY.astype(np.uint16)),
    "12 bits in 16": pictures(deep(12)),
    "8 bits in 32": {f"{k}.tif": picture(g.astype(np.int32), "TIFF") for k, g in enumerate(GREY)},
    "PGM with its own white": {
        f"{k}.pgm": b"P5 7 6 2550 " + (10 * g.astype(int)).astype(">u2").tobytes()
        for k, g in enumerate(GREY)
    },
    "16-bit colour": {f"{k}.png": deep_colour(g) for k, g in enumerate(deep(16))},
    "a TIFF stack": {"x.tif": stack(GREY, compression="tiff_lzw")},
    "stacks among pictures": pictures(GREY[:1])
    | {"a.tif": stack(GREY[1:4]), "b.tif": stack(GREY[4:])},
    "a stack of 14 bits": {"x.tif": stack(deep(14), description="ImageJ=1.54\nimages=5\n")},
    "a stack of floats to 255": {"x.tif": stack(GREY.astype(np.float32))},
    "a stack of floats from -1": {"x.tif": stack(GREY / np.float32(127.5) - 1)},
    "a turned stack": {"x.tif": stack(np.rot90(GREY, axes=(1, 2)), tiffinfo={274: 6})},
    "a stack where zero is white": {"x.tif": stack(65535 - deep(16), tiffinfo={262: 0})},
    "npy, 10 bits in 32": {"x.npy": npy(deep(10).astype(np.int32))},
    "npy, 12 bits in 16": {"x.npy": npy(deep(12))},
    "npy": {"images.npy": npy(GREY), "labels.npy": npy(np.arange(5))},
    "npy, 0 to 1": {"x.npy": npy(GREY[:, None] / 255)},
    "npy, -1 to 1": {"x.npy": npy((GREY[..., None] / 127.5 - 1).astype(">f4"))},
    "npy, floats to 255": {"x.npy": npy(GREY.astype(np.float16))},
    "npy, int64 by columns": {"x.npy": npy(np.asfortranarray(GREY.astype(np.int64)))},
    "npz": {"x.npz": saved(lambda file: np.savez_compressed(file, GREY, labels=np.arange(5)))},
}


@pytest.fixture
def load(tmp_path):
    return lambda files, size=None: load_images(write(tmp_path / "data", files), size)


@pytest.mark.parametrize("name", FROM_GREY)
def test_every_usual_form_gives_the_same_images(name, load):
    images = load(FROM_GREY[name])
    assert np.array_equal(images.train.array, GREY[:, None])
    assert images.train.fingerprint == zlib.crc32(GREY.data)
    assert images.test is None


@pytest.mark.parametrize(
    "files",
    [
        {"train.idx": idx(COLOUR), "test.idx": idx(COLOUR[:2])},
        pictures(COLOUR, "train/a/{}.png") | pictures(COLOUR[:2], "test/a/{}.png"),
        {
            "x.npz": saved(
                lambda f: np.savez(f, x_train=COLOUR, y_train=np.arange(5), x_test=COLOUR[:2])
            )
        },
        {"train.npy": npy(COLOUR.transpose(0, 3, 1, 2)), "test.npy": npy(COLOUR[:2])},
    ],
)
def test_colour_images_and_a_test_set(files, load):
    images = load(files)
    assert np.array_equal(images.train.array, COLOUR.transpose(0, 3, 1, 2))
    assert np.array_equal(images.test.array, images.train.array[:2])


@pytest.mark.parametrize("pack", [dict, lambda files: {"cifar-10-binary.tar.gz": tarred(files)}])
def test_cifars_binary_batches(pack, load):
    records = np.random.default_rng(0).integers(256, size=(6, 3073), dtype=np.uint8)
    names = "data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"
    files = {
        f"cifar/{name}": part.tobytes()
        for name, part in zip(names, np.split(records, 3), strict=True)
    }
    train, test = load(pack(files))
    assert np.array_equal(
        np.concatenate([train.array, test.array]), records[:, 1:].reshape(6, 3, 32, 32)
    )
    assert len(test) == 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_orientation_tag_is_followed(orientation, load):
    # How a camera must store an upright picture for each tag.
    stored = [
        lambda a: a,
        np.fliplr,
        lambda a: np.rot90(a, 2),
        np.flipud,
        lambda a: a.swapaxes(0, 1),
        np.rot90,
        lambda a: np.rot90(a, 2).swapaxes(0, 1),
        lambda a: np.rot90(a, -1),
    ][orientation - 1](COLOUR[0])
    (exif := Image.Exif())[0x0112] = orientation
    kinds = {"a.png": ("PNG", {}), "b.webp": ("WEBP", {"lossless": True}), "c.tif": ("TIFF", {})}
    files = {
        name: picture(stored.copy(), kind, exif=exif, **more)
        for name, (kind, more) in kinds.items()
    }
    assert np.array_equal(load(files).train.array, COLOUR[[0, 0, 0]].transpose(0, 3, 1, 2))


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


def with_palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, 9, 9, 9])
    return image


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (picture(flat("RGBA", (255, 0, 0, 0))), (255, 255, 255)),
        (picture(flat("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
        (picture(flat("LA", (0, 51))), (204, 204, 204)),
        (picture(with_palette(), transparency=1), (255, 255, 255)),
        (picture(flat("RGB", (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
        (picture(flat("1", 1)), (255, 255, 255)),
        (picture(flat("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (picture(flat("RGB", (200, 30, 90)), "JPEG", progressive=True, quality=98), (200, 30, 90)),
        (picture(flat("RGB", (200, 30, 90)), "BMP"), (200, 30, 90)),
        (picture(flat("RGB", (200, 30, 90)), icc_profile=b"damaged"), (200, 30, 90)),
        # A profile with red and blue exchanged.
        (
            picture(
                flat("RGB", (200, 30, 90)),
                icc_profile=SRGB.replace(b"rXYZ", b"****")
                .replace(b"bXYZ", b"rXYZ")
                .replace(b"****", b"bXYZ"),
            ),
            (90, 30, 200),
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_an_image_reads_as_it_displays(data, shown, load):
    images = load({"a.png": data, "b.png": picture(flat("RGB", "red"))}).train.array
    assert np.abs(images[0].reshape(3, -1).T.astype(int) - shown).max() <= 2


def test_a_tiffs_thumbnail_is_no_image_of_its_own(load):
    def save(file):
        with TiffImagePlugin.AppendingTiffWriter(file) as writer:
            for page, kind in ((GREY[4], 0), (GREY[4, ::2, ::2], 1)):
                Image.fromarray(page).save(writer, "TIFF", tiffinfo={254: kind})
                writer.newFrame()

    assert np.array_equal(load({"a.tif": saved(save)}).train.array, GREY[4:, None])


def test_a_depth_that_the_header_states_holds_however_dark_the_image(load):
    packed = picture(np.full((2, 3), 0x11, np.uint8), "TIFF")  # as 2 x 2 values of 0x111
    for tag, old, new in ((256, 3, 2), (258, 8, 12)):
        kind = 4 if tag == 256 else 3
        packed = packed.replace(*(struct.pack("<HHII", tag, kind, 1, n) for n in (old, new)))
    assert (load({"a.tif": packed}).train.array == 17).all()


@pytest.mark.parametrize("form", [pictures, lambda images, name: {f"{name}.npy": npy(images)}])
def test_the_test_set_has_the_training_sets_depth(form, load):
    images = load(form(deep(12), "train/{}.png") | form(deep(12)[:1], "test/{}.png"))
    assert np.array_equal(images.test.array[:, 0], GREY[:1])
    assert "Read as 12-bit images" in str(images)


def test_other_sizes_are_cropped_to_their_middle_and_scaled(load):
    wide = np.zeros((100, 300, 3), np.uint8)
    wide[:, 90:210, 0] = 255
    files = pictures([wide, wide.swapaxes(0, 1).copy(), wide[:1, 150:151]])
    for size, side in ((None, 64), (128, 128)):
        images = load(files, size).train.array
        assert images.shape == (3, 3, side, side)
        assert (images[:, 0] == 255).all()


def huge_png():
    data = bytearray(picture(GREY[0]))
    data[16:24] = struct.pack(">II", 20_000, 5000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


NOISE = np.random.default_rng(0).integers(256, size=(3, 40, 40, 3), dtype=np.uint8)
BAD = [
    ({}, "holds no images"),
    ({name: data for name, data in LITTER.items() if "csv" not in name}, "holds no images"),
    ({"x.zip": zipped({"a.txt": b""})}, "x.zip holds no images"),
    (pictures(GREY) | {"a/bad.png": b""}, "bad.png cannot be read"),
    (pictures(GREY) | {"page.jpg": b"<html>404</html>"}, "page.jpg cannot be read"),
    (pictures(GREY) | {"half.jpg": picture(NOISE[0], "JPEG")[:-300]}, "half.jpg .* truncated"),
    (pictures(GREY) | {"phone.HEIC": b"x"}, "phone.HEIC .* not in a supported format"),
    ({"x.zip": zipped({"a/half.png": picture(NOISE[0])[:-900]})}, "x.zip: a/half.png cannot"),
    ({"big.png": huge_png()}, "big.png is past the limit of 80 megapixels"),
    ({"x.zip": zipped(pictures(NOISE))[:-30]}, "x.zip is cut short"),
    ({"x.tgz": tarred(pictures(NOISE))[:-900]}, "x.tgz is cut short"),
    ({"x.tar": tarred(pictures(NOISE), "w")[:5632]}, "x.tar is cut short"),
    ({"x.tar": tarred({"../a.png": b""}, "w")}, "outside the destination"),
    ({TRAIN: b"<html>404</html>"}, "not an IDX file"),
    ({TRAIN: idx(GREY)[:10]}, "cut short"),
    ({TRAIN: idx(GREY)[:-1]}, "cut short of the 5 images"),
    ({TRAIN: idx(GREY) + b"\0"}, "has data after"),
    ({TRAIN: gzip.compress(idx(GREY))[:-6]}, "cut short"),
    ({TRAIN: header(0, 28, 28)}, "holds no images"),
    ({TRAIN: header(2**31, 28, 28)}, "limits are 1 TiB"),
    ({f"MNIST/{TRAIN}": idx(GREY), f"Fashion/{TRAIN}": idx(GREY)}, "several data sets"),
    ({TRAIN: idx(GREY), "t10k-images-idx3-ubyte": idx(GREY[:, :3])}, "different shapes"),
    ({"data_batch_1.bin": bytes(3000)}, "cut short"),
    ({"data_batch_1": b"pickle"}, "data_batch_1 is cut short, or is not a CIFAR batch"),
    ({"x.npy": npy(GREY)[:-1]}, "cut short"),
    ({"x.npy": npy(GREY.reshape(5, -1))}, r"has shape \(5, 42\)"),
    ({"x.npy": npy(np.zeros((2, 3, 8, 3)))}, "could both hold"),
    ({"x.npy": npy(GREY / 40 - 2)}, "values from -2"),
    ({"x.npy": npy(GREY * np.nan)}, "values from nan"),
    ({"x.npy": npy(GREY.astype(object))}, "holds object"),
    ({"x.npz": saved(lambda file: np.savez(file, a=GREY, b=GREY))}, "several data sets.*unpack"),
    ({"x.npy": npy(GREY.astype(np.int64) // 13)}, "values from 0 to 16, so white is unknown"),
    ({"x.npy": npy(NOISE[0])}, "looks like one image"),
    (pictures(GREY) | {"x.npy": npy(GREY)}, r"several data sets \(5 image files .*, x.npy"),
    (pictures(GREY[:2]) | {"x.zip": zipped(pictures(GREY))}, "several data sets .*x.zip"),
    (pictures(GREY[:1]) | {f"{k}.tar": tarred(pictures(GREY)) for k in "ab"}, "a.tar, b.tar"),
    (pictures(GREY[:1]) | {"data/train.tfrecord": b""}, "train.tfrecord, in a format"),
    (pictures(GREY[:1]) | {"usps.H5": b""}, "usps.H5, in HDF5, .* Convert it with numpy.save"),
    (pictures(GREY[:1]) | {"train.csv": b"0," * 2**20}, "train.csv, in CSV"),
    ({"x.tar": tarred(pictures(NOISE), "w").replace(b"1.png", b"?.png")}, "x.tar is cut short"),
    (pictures(GREY[:1]) | {"x.zip": zipped(pictures(NOISE))[:-30]}, "x.zip is cut short, or"),
    ({"ct.tif": stack(GREY.astype(np.int32) - 1000)}, "ct.tif has values from -1000"),
    ({"hdr.tif": stack(GREY / np.float32(10))}, "hdr.tif has values from 0 to 20.9"),
    (pictures([*GREY.astype(np.uint16), deep(16)[4]]), "5.png has .* 5 of the images stay below"),
    ({"a.png": deep_colour(deep(12)[4])}, "a.png and the other 16-bit colour images use only"),
    ({"a.ppm": b"P6 1 1 65535 " + bytes([0, 200] * 3)}, "a.ppm and the other 16-bit colour"),
    ({"x.tif": stack([GREY[0], GREY[0, ::2, ::2]])}, "x.tif .* pages differ in size"),
    ({"x.tif": stack(GREY[:4], description="ImageJ=1\nchannels=2\n")}, "pages are the channels"),
    ({"x.tif": stack(GREY[:1], description="ImageJ=1\nimages=900\n")}, "only 1 of its 900"),
]


@pytest.mark.parametrize(("files", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_data_is_refused_with_its_cause_and_leaves_no_cache(files, message, load, tmp_path):
    with pytest.raises(RunError, match=message):
        load(files)
    assert not [path for path in (tmp_path / "cache/data").iterdir() if path.is_dir()]


def test_the_cache_is_reused_until_a_file_changes(load, tmp_path, monkeypatch):
    decodes, decode = [], cache.decode
    monkeypatch.setattr(cache, "decode", lambda *args: decodes.append(1) or decode(*args))
    files = {f"{k}.bmp": picture(image, "BMP") for k, image in enumerate(GREY)}
    load(files)
    load({"notes.txt": b"new"})
    assert len(decodes) == 1

    first = tmp_path / "data/0.bmp"
    times = first.stat().st_atime_ns, first.stat().st_mtime_ns
    first.write_bytes(files["4.bmp"])  # of the same size, and then of the same date
    os.utime(first, ns=times)
    assert np.array_equal(load({}).train.array[0, 0], GREY[4])
    first.unlink()
    assert len(load({}).train) == 4
    (stored,) = tmp_path.glob("cache/data/*/train")
    stored.write_bytes(bytes(9))
    assert np.array_equal(load({}).train.array[:, 0], GREY[1:])
    assert len(decodes) == 4


@pytest.mark.parametrize(("height", "width", "size"), [(28, 28, 32), (6, 7, 32), (33, 20, 64)])
def test_cropping_undoes_padding(height, width, size):
    frame, images = Frame(1, height, width), torch.rand(2, 1, height, width)
    assert frame.pad(images).shape == (2, 1, size, size)
    assert torch.equal(frame.crop(frame.pad(images)), images)


@pytest.mark.parametrize("count", [3, 10])
def test_each_epoch_deals_every_image_once_even_below_a_batch(count):
    batches = Batches(
        torch.utils.data.TensorDataset(torch.arange(count)), 4, 1, 0, torch.device("cpu")
    )
    dealt = torch.cat(list(batches.between(0, count)))
    assert all(sorted(epoch) == list(range(count)) for epoch in dealt.view(4, count).tolist())
    assert len(dealt.view(4, count).unique(dim=0)) > 1
    assert torch.equal(next(batches.between(1, 2)), dealt[4:8])

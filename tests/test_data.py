"""IDX files as people have them, batches, and the Parzen score."""

import gzip
import math
import struct

import pytest
import torch

from dudley_fast.metrics import parzen_score
from dudley_fast.train.data import Batches, Frame, load_images
from dudley_fast.train.errors import RunError

IMAGES = torch.arange(5 * 6 * 7, dtype=torch.uint8).view(5, 6, 7)
TRAIN = "train-images-idx3-ubyte"


def header(*shape):
    return bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)


def idx(images):
    return header(*images.shape) + images.contiguous().numpy().tobytes()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {TRAIN: idx(IMAGES), "train-labels-idx1-ubyte": header(5) + bytes(5), "notes.txt": b"x"},
        {f"{TRAIN}.gz": gzip.compress(idx(IMAGES))},
        {f"{TRAIN}.gz": idx(IMAGES)},
        {"TRAIN-IMAGES.IDX3-UBYTE": idx(IMAGES)},
        {f"{TRAIN} (1).gz": gzip.compress(idx(IMAGES))},
        {f"MNIST/raw/{TRAIN}": idx(IMAGES), f"MNIST/raw/{TRAIN}.gz": gzip.compress(idx(IMAGES))},
        {f"{TRAIN}/{TRAIN}": idx(IMAGES), "train-images.idx3-ubyte": idx(IMAGES)},
        {TRAIN: idx(IMAGES), f"._{TRAIN}": b"resource fork", f"{TRAIN}.gz:Zone.Identifier": b"x"},
    ],
    ids=[
        "plain",
        "gzip",
        "unpacked in place",
        "capitals",
        "second download",
        "torchvision",
        "kaggle",
        "litter",
    ],
)
def test_every_usual_folder_gives_the_same_images(files, tmp_path):
    images = load_images(write(tmp_path, files))
    assert torch.equal(images.train, IMAGES[:, None])
    assert images.test is None


def test_colour_images_and_a_test_file(tmp_path):
    colour = IMAGES.view(5, 2, 7, 3)
    images = load_images(write(tmp_path, {"train.idx": idx(colour), "test.idx": idx(colour[:2])}))
    assert torch.equal(images.train, colour.permute(0, 3, 1, 2))
    assert torch.equal(images.test, images.train[:2])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no IDX file of training images"),
        ({TRAIN: b""}, "not an IDX file"),
        ({TRAIN: b"<html>404</html>"}, "not an IDX file"),
        ({TRAIN: idx(IMAGES)[:10]}, "cut short"),
        ({TRAIN: idx(IMAGES)[:-1]}, "cut short of the 5 images"),
        ({TRAIN: idx(IMAGES) + b"\0"}, "has data after"),
        ({TRAIN: gzip.compress(idx(IMAGES))[:-6]}, "cut short"),
        ({TRAIN: header(0, 28, 28)}, "holds no images"),
        ({TRAIN: header(1, 300, 28)}, "limit is 256"),
        ({TRAIN: header(2**31, 28, 28)}, "limit is 16 GiB"),
        ({TRAIN: header(1, 3, 28, 28)}, "28 channels"),
        ({f"a-{TRAIN}": idx(IMAGES), f"b-{TRAIN}": idx(IMAGES)}, "several data sets"),
        ({f"MNIST/{TRAIN}": idx(IMAGES), f"Fashion/{TRAIN}": idx(IMAGES)}, "several data sets"),
        ({TRAIN: idx(IMAGES), "t10k-images-idx3-ubyte": idx(IMAGES[:, :3])}, "different shapes"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(files, message, tmp_path):
    with pytest.raises(RunError, match=message):
        load_images(write(tmp_path, files))


@pytest.mark.parametrize(("height", "width", "size"), [(28, 28, 32), (6, 7, 32), (33, 20, 64)])
def test_cropping_undoes_padding(height, width, size):
    frame, images = Frame(1, height, width), torch.rand(2, 1, height, width)
    assert frame.pad(images).shape == (2, 1, size, size)
    assert torch.equal(frame.crop(frame.pad(images)), images)


@pytest.mark.parametrize("count", [3, 10])
def test_each_epoch_deals_every_image_once_even_below_a_batch(count):
    batches = Batches(torch.arange(count), 4, seed=0, device=torch.device("cpu"))
    dealt = torch.cat([batches[step] for step in range(count)])
    assert all(sorted(epoch) == list(range(count)) for epoch in dealt.view(4, count).tolist())
    assert len(dealt.view(4, count).unique(dim=0)) > 1
    assert torch.equal(batches[1], dealt[4:8])


def test_the_parzen_score_of_a_gaussian_around_one_sample():
    images = 0.5 + 0.1 * torch.randn(4000, 1, 3, 3)
    nats, width = parzen_score(torch.full((7, 1, 3, 3), 0.5), images[:2000], images[2000:])
    assert width == pytest.approx(0.1, rel=0.04)
    assert nats == pytest.approx(-9 / 2 * math.log(2 * math.pi * math.e * 0.01), abs=0.15)

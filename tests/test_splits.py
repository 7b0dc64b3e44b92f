"""Held-out images stay out of the training set, however people name or link them."""

import stat
import zipfile

import numpy as np
import pytest

from dudley_fast.train import RunError
from dudley_fast.train.data import load_images

from .support.files import npy, picture, saved, write


def shade(number):
    return np.full((6, 7), number, np.uint8)


def folders(root, names):
    """The k-th holds one picture, of shade k."""
    return write(root, {f"{name}/a.png": picture(shade(k)) for k, name in enumerate(names.split())})


def shades(images):
    return [split and sorted(split.array[:, 0, 0, 0].tolist()) for split in images]


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        ("train val test", [0], [2]),
        ("train/cats valid/cats", [0], [1]),
        ("Training Validation dev", [0], [1, 2]),
        ("train held-out", [0], [1]),
        ("seg_train/seg_train seg_test/seg_test seg_pred/seg_pred", [0], [1]),
        ("training_set test_set", [0], [1]),
        ("trainA trainB testA testB", [0, 1], [2, 3]),
        ("coco/train2017 coco/val2017", [0], [1]),
        ("train test1", [0], [1]),
        ("TrainImages testimages", [0], [1]),
        ("mnisttrain mnisttest", [0], [1]),
        ("train public_test", [0], [1]),
        ("train_v2 val", [0], [1]),
        ("trainval test", [0], [1]),
        ("cats/train cats/test dogs/train dogs/test", [0, 2], [1, 3]),
        ("test_project/train test_project/val", [0], [1]),
        ("train_test_split/train train_test_split/test", [0], [1]),
        ("train_data/train train_data/val test_data", [0], [2]),
        ("train test .", [0], [1]),
        ("cats dogs test", [0, 1], [2]),
        ("faces faces_val", [0], [1]),
        ("train/train train/test_tube test/train test/test_tube", [0, 1], [2, 3]),
        ("bullet_train test_tube beaker cat", [0, 1, 2, 3], None),
        ("train bus tram", [0, 1, 2], None),
        ("valley contest latest restraint", [0, 1, 2, 3], None),
        ("test/cats test/dogs", [0, 1], None),
    ],
)
def test_folders(names, train, test, tmp_path):
    assert shades(load_images(folders(tmp_path / "data", names))) == [train, test]


@pytest.mark.parametrize(
    "names", ["val test", "photos my_test", "train bus tram car test", ". test/a test/b"]
)
def test_unclear_folders_are_refused(names, tmp_path):
    with pytest.raises(RunError, match=r"unclear which images to train on, given .*test"):
        load_images(folders(tmp_path / "data", names))


def test_what_is_held_out_and_left_out_is_said_from_the_cache_too(tmp_path):
    data = folders(tmp_path / "data", "set/train/cats set/val/cats set/test/cats")
    for _ in range(2):
        notes = str(load_images(data)).splitlines()[1:]
        assert notes == ["Held out as test images: set/test", "Left out: set/val"]


@pytest.mark.parametrize(
    ("links", "train", "test"),
    [
        ({"train": "raw/a", "test": "raw/b"}, [0], [1]),
        ({"train": "raw", "val": "raw/b"}, [0], [1]),
        ({"test": "raw/b"}, [0], [1]),
        ({"splits/train/x": "raw/a", "splits/val/x": "raw/b"}, [0], [1]),
        ({"train/a.png": "raw/a/a.png", "test/a.png": "raw/b/a.png"}, [0], [1]),
        ({"train": "raw/a", "test": "raw/a", "val": "raw/b", "raw/a/up": "."}, [0], [1]),
        ({"again": "raw", "raw/a/loop": "raw"}, [0, 1], None),
    ],
)
def test_links(links, train, test, tmp_path):
    data = folders(tmp_path / "data", "raw/a raw/b")
    for name, target in links.items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).symlink_to(data / target)
    assert shades(load_images(data)) == [train, test]


def test_a_link_that_cannot_be_followed_is_named(tmp_path):
    data = folders(tmp_path / "data", "test")
    (data / "train").symlink_to(tmp_path / "unmounted")
    with pytest.raises(RunError, match="train is a link to something that is not there"):
        load_images(data)
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        (link := zipfile.ZipInfo("val")).external_attr = stat.S_IFLNK << 16
        archive.writestr(link, "raw/b")
    with pytest.raises(RunError, match="val is a link"):
        load_images(tmp_path / "x.zip")


@pytest.mark.parametrize(
    ("names", "test"),
    [
        ("train_images val_images test_images", 2),
        ("x_train x_valid", 1),
        ("Xtrain Xtest", 1),
        ("trainX testX", 1),
        ("images faces_test", 1),
        ("train/images val/images", 1),
    ],
)
@pytest.mark.parametrize("packed", [True, False])
def test_arrays(names, test, packed, tmp_path):
    arrays = {name: shade(10 * k)[None] for k, name in enumerate(names.split())}
    files = {f"{name}.npy": npy(array) for name, array in arrays.items()}
    files = {"x.npz": saved(lambda file: np.savez(file, **arrays))} if packed else files
    assert shades(load_images(write(tmp_path / "data", files))) == [[0], [10 * test]]

"""Data sets as they are downloaded: LMDB, Parquet, CIFAR's pickles, tar shards and odd zips."""

import io
import os
import pickle
import re
import sys
import zipfile

import numpy as np
import pytest

from dudley_fast.train import RunError
from dudley_fast.train.data import load_images, packs, zips
from dudley_fast.train.data.ordering import in_order

from .support.files import COLOUR, picture, pictures, saved, tarred, write, zipped
from .support.packs import cifar_pickle, image_cells, lmdb_file, parquet_file

FILES = [picture(image, "WEBP", lossless=True) for image in COLOUR]
ROWS = np.random.default_rng(0).integers(256, size=(6, 3072), dtype=np.uint8)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "RECORDS_AT_ONCE", 2)
    monkeypatch.setattr(zips, "PAGE", 2)
    return lambda files, name="": load_images(write(tmp_path / "data", files) / name)


def table(files, **others):
    return parquet_file(2, img=image_cells(files), label=range(len(files)), **others)


def shard(images, pattern="{}.png", mode="w"):
    return tarred(pictures(images, pattern) | {"0.cls": b"7", "0.json": b"{}"}, mode)


def lsun(name, files):
    return {f"{name}_lmdb/data.mdb": lmdb_file(files), f"{name}_lmdb/lock.mdb": bytes(8192)}


LSUN = lsun("bedroom_train", FILES)
HUB = {
    "README.md": b"",
    "data/train-00000-of-00002-9f3ab1.parquet": table(FILES[:3]),
    "data/train-00001-of-00002-c07de2.parquet": table(FILES[3:]),
}
SHARDS = {"set-train-0000.tar": shard(COLOUR[:3]), "set-train-0001.tar": shard(COLOUR[3:])}
WHOLE = {
    "LSUN": LSUN,
    "LSUN's zip": {"bedroom_train_lmdb.zip": zipped(LSUN)},
    "LSUN beside its zip": LSUN | {"bedroom_train_lmdb.zip": zipped(LSUN)},
    "LSUN beside a preview": LSUN | pictures(COLOUR[:1]),
    "Parquet": HUB,
    "Parquet in a zip": {"x.zip": zipped(HUB)},
    "Parquet beside a preview and labels": HUB
    | {"preview.png": b"", "metadata.parquet": parquet_file(label=[1])},
    "Parquet with masks": {
        "x.parquet": parquet_file(mask=image_cells(FILES[::-1]), image=image_cells(FILES))
    },
    "shards": SHARDS,
    "shards, gzipped": {
        f"{k}.tar.gz": shard(COLOUR[k : k + 1], "./cat.{}.png", "w:gz") for k in range(5)
    },
    "shards as img2dataset writes them": {
        "00000.tar": shard(COLOUR[:3]),
        "00001.tar": shard(COLOUR[3:]),
        "00000.parquet": parquet_file(url=["a"]),
        "00000_stats.json": b"{}",
    },
    "shards beside a preview": SHARDS | {"preview.png": b""},
    "shards, unpacked": SHARDS
    | pictures(COLOUR[:3], "a/{}.png")
    | pictures(COLOUR[3:], "b/{}.png"),
}
WITH_TESTS = {
    "LSUN": LSUN | lsun("bedroom_val", FILES[:2]),
    "Parquet": HUB | {"data/test-00000-of-00001-5b.parquet": table(FILES[:2])},
    "Parquet in folders": {"train/0000.parquet": table(FILES), "test/0.parquet": table(FILES[:2])},
    "shards": SHARDS | {"set-validation-00.tar": shard(COLOUR[:2])},
    "shards in folders": {"train/0.tar": shard(COLOUR), "val/0.tar": shard(COLOUR[:2])},
    "shards with folders inside": {
        "part1.tar": shard(COLOUR[:3], "train/{}.png"),
        "part2.tar": tarred(
            pictures(COLOUR[:2], "test/{}.png") | pictures(COLOUR[3:], "train/{}.png")
        ),
    },
}


@pytest.mark.parametrize("name", WHOLE)
def test_every_packing_gives_the_same_images(name, load):
    images = load(WHOLE[name])
    assert np.array_equal(images.train.array, COLOUR.transpose(0, 3, 1, 2))
    assert images.test is None


@pytest.mark.parametrize("name", WITH_TESTS)
def test_a_packed_test_set_is_held_out(name, load):
    images = load(WITH_TESTS[name])
    assert np.array_equal(images.train.array, COLOUR.transpose(0, 3, 1, 2))
    assert np.array_equal(images.test.array, images.train.array[:2])


@pytest.mark.parametrize("name", ["bedroom_train_lmdb", "bedroom_train_lmdb/data.mdb", "x.parquet"])
def test_one_pack_can_be_named_and_is_left_as_it_was(name, load, tmp_path):
    files = {"x.parquet": table(FILES), "bedroom_train_lmdb/data.mdb": lmdb_file(FILES)}
    assert len(load(files, name).train) == 5
    found = [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
    assert sorted(path.read_bytes() for path in found) == sorted(files.values())


def cifar(folder, names, dump=cifar_pickle):
    parts = [*np.split(ROWS[:4], len(names) - 1), ROWS[4:]]
    files = {f"{folder}/{name}": dump(part) for name, part in zip(names, parts, strict=True)}
    return files | {f"{folder}/meta": pickle.dumps({}), f"{folder}/file.txt~": b""}


CIFAR_10 = cifar("cifar-10-batches-py", ["data_batch_1", "data_batch_2", "test_batch"])
CIFAR_100 = cifar("cifar-100-python", ["train", "test"])
CIFARS = {
    "10": CIFAR_10 | {"cifar-10-python.tar.gz": tarred(CIFAR_10)},
    "100": CIFAR_100 | {"cifar-100-python.tar.gz": tarred(CIFAR_100)},
    "100, still packed": {"cifar-100-python.tar.gz": tarred(CIFAR_100)},
    "saved again by Python 3": cifar(
        "x", ["train", "test"], lambda rows: pickle.dumps({"data": np.asfortranarray(rows)}, 4)
    ),
}


@pytest.mark.parametrize("name", CIFARS)
def test_cifar_as_torchvision_leaves_it(name, load):
    train, test = load(CIFARS[name])
    assert np.array_equal(train.array, ROWS[:4].reshape(4, 3, 32, 32))
    assert np.array_equal(test.array, ROWS[4:].reshape(2, 3, 32, 32))


@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")
def test_our_cifar_files_are_what_torchvisions_own_call_reads():
    assert np.array_equal(pickle.loads(cifar_pickle(ROWS), encoding="latin1")["data"], ROWS)


def test_a_pickles_code_does_not_run(load, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(RunError, match=r"asks to run \w+\.mkdir"):
        load({"data_batch_1": pickle.dumps({"data": MakesAFolder()})})
    assert not (tmp_path / "made").exists()


BAD = [
    ({"data.mdb": lmdb_file(FILES * 40)[:-4096]}, "data.mdb .* last pages are missing"),
    ({"data.mdb": b"<html>404</html>" * 999}, "data.mdb cannot be read"),
    ({"data.mdb": lmdb_file([FILES[0], b"5"])}, "data.mdb: 0+1 cannot be read as an image"),
    ({"data.mdb": lmdb_file([])}, "holds no images in its train set"),
    (LSUN | lsun("tower_train", FILES), "several data sets .*tower_train_lmdb"),
    ({"x.parquet": table(FILES)[:-9]}, "x.parquet cannot be read, or is cut short"),
    ({"x.parquet": table([*FILES, b"?"])}, "x.parquet: row 5 cannot be read as an image"),
    ({"x.parquet": table([*FILES, None])}, "row 5 holds no image, or only its path"),
    ({"x.parquet": table(FILES, edges=image_cells(FILES))}, r"columns of images \(img, edges\)"),
    ({"x.parquet": parquet_file(label=[1])}, "no images: .* Parquet with a column of images"),
    ({f"{name}/train.parquet": table(FILES) for name in ("cats", "dogs")}, "several data sets"),
    (SHARDS | {"set-train-0002.tar": shard(COLOUR)[:1024]}, "0002.tar is cut short"),
    (SHARDS | {"set-train-0002.tar": shard(COLOUR)[:1560]}, "0002.tar.* is cut short"),
    (SHARDS | {"set-train-2.tar": tarred({"7.png": b"?"})}, "2.tar: 7.png cannot be read"),
    (
        SHARDS | {"set-train-2.tar": tarred({"7.png": FILES[0], "7.mask.png": FILES[1]})},
        "7.mask.png is a second image of its sample",
    ),
    (CIFAR_10 | CIFAR_100, "several data sets"),
    ({"train": cifar_pickle(ROWS)[:-99]}, "train is cut short"),
    ({"train": cifar_pickle(ROWS[:, :784])}, "not rows of 3072 bytes"),
    ({"train": cifar_pickle(ROWS.astype(np.int8))}, "its data is not rows of"),
    ({"x.zip": zipped(pictures(COLOUR))[-99:]}, "x.zip .* its start is missing"),
]


@pytest.mark.parametrize(("files", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_pack_is_refused_with_its_cause(files, message, load):
    with pytest.raises(RunError, match=message):
        load(files)


def test_a_missing_extra_is_named_only_where_it_is_needed(load, monkeypatch):
    for module in ("lmdb", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    for name, extra in (("data.mdb", "lmdb"), ("x.parquet", "parquet")):
        with pytest.raises(RunError, match=rf"pip install '\.\[{extra}\]'"):
            load({f"{extra}/{name}": b""}, extra)
    labelled = pictures(COLOUR.repeat(3, 0), "images/{}.png") | {"images/labels.parquet": b""}
    assert len(load(labelled, "images").train) == 15


def test_the_advice_for_csv_works(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = saved(lambda file: np.savetxt(file, ROWS[:, :785], "%d", ",", header="label,pixel0"))
    with pytest.raises(RunError, match="in CSV") as refusal:
        load({"train.csv": rows})
    eval(
        re.search(r"numpy\.save.*", str(refusal.value))[0], {"numpy": np, "PATH": "data/train.csv"}
    )
    assert np.array_equal(load_images("train.npy").train.array.reshape(6, -1), ROWS[:, 1:785])


class Pipe(io.BytesIO):
    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("oddity", ["comment", "prefix", "zip64", "streamed"])
def test_a_zip_read_in_pages_has_its_files_in_a_folders_order(oddity, load, monkeypatch):
    names = "z.png", "a/b.png", "a/é.png", "a/b/0.png", "a b/0.png"
    if oddity == "zip64":
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 9)
    with zipfile.ZipFile(
        stream := Pipe() if oddity == "streamed" else io.BytesIO(), "w"
    ) as archive:
        archive.comment = b"?" * 65_535 * (oddity == "comment")
        for index in (3, 0, 4, 2, 1):
            archive.writestr(names[index], FILES[index])
    images = load({"x.zip": b"#!/bin/sh\n" * (oddity == "prefix") + stream.getvalue()})
    assert np.array_equal(images.train.array, COLOUR.transpose(0, 3, 1, 2))


def test_names_on_disk_sort_as_pythons_do():
    names = ["b", "B", "", "10", "9", "é", "\udcff", "\uffff", "😀", "a\0", "a", "a"]
    assert list(in_order(names)) == sorted(names)

"""Reading a data set and dealing it take no more memory for more images."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from dudley_fast.train.data import load_images, zips

from .support.files import COLOUR, picture, tarred, write, zipped
from .support.packs import image_cells, lmdb_file, parquet_file

PEAKS = """
import re, sys, torch
from dudley_fast.train.data import Batches, load_images
for path in sys.argv[1:]:
    batches = Batches(load_images(path).train, 64, 1, 0, torch.device("cpu"))
    assert sum(map(len, batches.between(0, 500))) == 32_000
    print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


def growth_in_mib(*paths):
    """Of a new process's peak, from each path to the next."""
    return np.diff(
        list(map(int, subprocess.check_output([sys.executable, "-c", PEAKS, *paths]).split()))
    )


def test_memory_stays_flat_from_50_000_to_500_000_images(tmp_path):
    paths = [tmp_path / f"{count}.npy" for count in (50_000, 500_000)]
    for path in paths:
        np.lib.format.open_memmap(path, "w+", np.uint8, (int(path.stem), 20, 20))[-1] = 255
    assert growth_in_mib(*paths) < 30  # where the pixels take 172 more


def test_a_packs_files_do_not_stay_in_memory(tmp_path):
    def packings(count):
        noise = np.random.default_rng(0)  # which follows the picture, and cannot be compressed
        files = [picture(COLOUR[0], "BMP") + noise.bytes(2**15) for _ in range(count)]
        halves = ({f"{k}.bmp": file for k, file in enumerate(files[h::2])} for h in (0, 1))
        yield {"data.mdb": lmdb_file(files)}
        yield {"x.parquet": parquet_file(image=image_cells(files))}
        yield {f"{number}.tar": tarred(half, "w") for number, half in enumerate(halves)}

    paths = [
        write(tmp_path / f"{count}-{number}", files)
        for count in (600, 3000)
        for number, files in enumerate(packings(count))
    ]
    assert growth_in_mib(*paths)[2:].sum() < 30  # where the files take 75 more


PACKINGS = {
    "a folder": dict,
    "a zip": lambda files: {"x.zip": zipped(files)},
    "a tar": lambda files: {"x.tar": tarred(files, "w")},
    "a folder beside its zip": lambda files: files | {"x.zip": zipped(files)},
}


@pytest.mark.parametrize("name", PACKINGS)
def test_nothing_is_kept_for_each_file(name, tmp_path, monkeypatch):
    """Python's own count of bytes shows at a thousand files what a million would cost."""
    monkeypatch.setattr(zips, "PAGE", 20)
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    data, peaks = picture(COLOUR[0], "BMP"), []
    for count in (10, 150, 1000):  # the first loads modules
        files = {f"{'long name ' * 20}{k}.bmp": data for k in range(count)}
        folder = write(tmp_path / str(count), PACKINGS[name](files))
        tracemalloc.start()
        assert len(load_images(folder).train) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 100_000  # where the names alone take twice that

"""The CUDA kernels' own source on CPU threads, under AddressSanitizer and ThreadSanitizer."""

import ctypes
import os
import pickle
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dudley_fast.backends.gpu import native
from dudley_fast.backends.gpu.triton import TritonBackend
from dudley_fast.binding.forms import mapped

from .support import extension, filters

pytestmark = pytest.mark.compiles

SANITIZERS = {"address": "libasan.so", "thread": "libtsan.so"}
# A fault for each sanitizer: the file, the right text, the wrong text, and the expected report.
PLANTED = {
    "address": ("filters.cuh", "split < job.splits", "split <= job.splits", "heap-buffer-overflow"),
    "thread": ("block.cuh", "__syncthreads();  // the next call", "//", "data race"),
}


class SanitizedExtension:
    """Forwards each launch, with its buffers, to a child process."""

    Type = SimpleNamespace(float32="float32", bfloat16="bfloat16", float16="float16")

    def __init__(self, folder, sanitizer, csrc=extension.CSRC):
        extension.build(folder, f"-fsanitize={sanitizer}", csrc=csrc)
        runtime = subprocess.check_output(
            ["g++", f"-print-file-name={SANITIZERS[sanitizer]}"], text=True
        )
        options = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
        self.environment = os.environ | options | {"LD_PRELOAD": runtime.strip()}
        self.folder, self.sizes = folder, {}

    def address(self, tensor):
        self.sizes[tensor.data_ptr()] = tensor.nbytes
        return {"address": tensor.data_ptr()}

    def __getattr__(self, name):
        return partial(self.launch, name)

    def launch(self, kernel, jobs, device, stream):
        jobs = mapped(torch.Tensor, self.address, jobs)
        buffers = {address: ctypes.string_at(address, size) for address, size in self.sizes.items()}
        self.sizes.clear()
        child = subprocess.run(
            [
                sys.executable,
                "-S",
                Path(extension.__file__).with_name("sanitized_child.py"),
                self.folder,
            ],
            input=pickle.dumps((kernel, jobs, buffers)),
            env=self.environment,
            capture_output=True,
        )
        if child.returncode:
            raise RuntimeError(child.stderr.decode())
        for address, data in pickle.loads(child.stdout).items():
            ctypes.memmove(address, data, len(data))


def check(module, dtypes):
    for dtype in dtypes:
        backend = TritonBackend(native.NativeWeightNorm(module))
        filters.check(backend, filters.awkward_layers(dtype, "cpu"), dtype)


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_kernels_are_clean_and_match_the_reference(sanitizer, tmp_path):
    module = SanitizedExtension(tmp_path, sanitizer)
    check(module, (torch.float32, torch.bfloat16, torch.float16))


@pytest.mark.exhaustive
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_a_planted_fault_is_caught(sanitizer, tmp_path):
    name, right, wrong, report = PLANTED[sanitizer]
    source = shutil.copytree(extension.CSRC.parent, tmp_path / "csrc") / "cuda" / name
    source.write_text(source.read_text().replace(right, wrong))
    module = SanitizedExtension(tmp_path, sanitizer, source.parent)
    with pytest.raises(RuntimeError, match=report):
        check(module, [torch.float32])

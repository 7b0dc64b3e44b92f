import os
from pathlib import Path

import pytest
import torch

import dudley_fast as df
from dudley_fast import _torch
from dudley_fast.backends.choice import why_not
from dudley_fast.backends.gpu.native import load_extension
from dudley_fast.binding import forget_bindings
from dudley_fast.checks import FLOAT_DTYPES

from .support import extension
from .support.command import cli
from .support.files import GREY, TRAIN, idx, write

# Triton reads this as each kernel is defined, so one process has the GPU or the interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if INTERPRETED:
    from .support import interpreter, pretend_gpu

    interpreter.install()
if "PYTEST_XDIST_WORKER" in os.environ:
    # For child processes too: threads that spin on a busy machine can be a hundred times slower.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--mnist", help="a folder of MNIST's IDX files, for the tests on real data")
    parser.addoption("--older-triton", help="a folder with Triton 3.6, to check its machine code")
    parser.addoption(
        "--exhaustive", action="store_true", help="also run the slowest compile checks"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("slow: pass --exhaustive")


@pytest.fixture
def mnist(request):
    folder = request.config.getoption("--mnist")
    if folder is None:
        pytest.skip("needs real data: pass --mnist FOLDER")
    return Path(folder)


@pytest.fixture(autouse=True)
def _seeded(monkeypatch, tmp_path):
    torch.manual_seed(0)
    forget_bindings()  # they would outlast what a test patches
    monkeypatch.delenv("DUDLEY_FAST_BACKEND", raising=False)
    monkeypatch.setenv("DUDLEY_FAST_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def precision():
    """Sets float32's arithmetic for convs and linear layers alike. It starts as "ieee"."""
    settings = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = [setting.fp32_precision for setting in settings]

    def choose(name):
        for setting in settings:
            setting.fp32_precision = name

    choose("ieee")
    yield choose
    torch.backends.cudnn.allow_tf32 = True  # the old API's default, which a test may have changed
    for setting, name in zip(settings, before, strict=True):
        setting.fp32_precision = name


@pytest.fixture
def in_functions(monkeypatch):
    """The aten back end never steps aside, so that small layers show what large ones do."""
    monkeypatch.setattr("dudley_fast.autograd.eager.ALWAYS_IN_FUNCTIONS", FLOAT_DTYPES)


@pytest.fixture
def launches(monkeypatch):
    """The names of the Triton kernels launched so far."""
    from triton.runtime.jit import KernelInterface

    names, original = [], KernelInterface.__getitem__

    def record(kernel, grid):
        names.append(kernel.fn.__name__.removesuffix("_kernel"))
        return original(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", record)
    return names


@pytest.fixture(params=["interpreter", "gpu"])
def device(request, monkeypatch, precision):
    """Where the Triton kernels run. They are forced, and fresh buffers are full of NaN."""
    if request.param == "gpu" and INTERPRETED:
        pytest.skip("needs a CUDA GPU")
    if request.param == "interpreter" and not INTERPRETED:
        pytest.skip("this process compiles for the GPU; set TRITON_INTERPRET=1 for the interpreter")

    def poisoned(allocate, filler=85):
        def allocate_and_poison(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            with torch._C.DisableTorchFunction():  # no part of a recorded pass
                if tensor.numel() < 2**27:
                    # Bytes of 255 are NaN too, where an arena holds floats.
                    tensor.data.fill_(torch.nan if tensor.is_floating_point() else filler)
            return tensor

        return allocate_and_poison

    monkeypatch.setattr(torch, "empty", poisoned(torch.empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    for kind, allocate in _torch.allocators.items():
        monkeypatch.setitem(_torch.allocators, kind, poisoned(allocate, 255))
    with df.use_backend("triton"):
        yield torch.device("cpu" if INTERPRETED else "cuda")


@pytest.fixture(params=["stand-in", "gpu"])
def gpu(request, monkeypatch):
    """Runs a test on "cuda". True where that is real, and False on the stand-in."""
    if request.param == "gpu":
        if INTERPRETED:
            pytest.skip("needs a CUDA GPU")
        yield True
        return
    if torch.cuda.is_available():
        pytest.skip("the stand-in is for machines without a GPU")
    for name in ("TIMED_CALLS", "TIMED_ROUNDS"):  # the interpreter is slow
        monkeypatch.setattr(f"dudley_fast.backends.gpu.tuned.{name}", 1)
    with pretend_gpu.pretending():
        yield False


@pytest.fixture(scope="session")
def emulated_extension(tmp_path_factory):
    """csrc/, compiled to run on CPU threads."""
    return extension.load(extension.build(tmp_path_factory.mktemp("extension")))


@pytest.fixture
def native(device, request):
    """Forces the "native" back end: the real extension on a GPU, and its emulation otherwise."""
    if device.type == "cuda":
        if reason := why_not("native", torch.device("cuda", 0), torch.float32):
            pytest.skip(reason)
        module = extension.Recorder(load_extension())
    else:
        module = extension.Recorder(request.getfixturevalue("emulated_extension"))
    with extension.serving_as_native(module):
        yield module


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A folder of five tiny images, with a test set. Scores on it take few samples."""
    monkeypatch.setattr("dudley_fast.train.evaluate.PARZEN_SAMPLES", 70)
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "digits", {TRAIN: idx(GREY), "t10k-images-idx3-ubyte": idx(GREY)})


@pytest.fixture
def run(data, tmp_path):
    assert (
        cli("train", data, "--steps", 2, "--seed", 3, "--set", "batch_size=4", "--set", "width=4")
        == 0
    )
    return tmp_path / "runs" / "digits"

"""Builds csrc/cuda for the CPU, and puts it in the real extension's place."""

import importlib.util
import subprocess
import sysconfig
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pybind11

import dudley_fast as df
from dudley_fast.backends import choice
from dudley_fast.binding import forget_bindings

CSRC = Path(__file__).parents[2] / "csrc" / "cuda"


def build(folder, *flags, csrc=CSRC):
    library = folder / "_C.so"
    includes = [
        f"-I{path}" for path in (csrc, pybind11.get_include(), sysconfig.get_path("include"))
    ]
    sources = [csrc / "bindings.cpp", Path(__file__).with_name("cuda_on_cpu.cpp")]
    options = ["-std=c++20", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", *flags]
    subprocess.run(["g++", *options, *includes, *sources, "-o", library], check=True)
    return library


def load(library):
    spec = importlib.util.spec_from_file_location("_C", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Idle:
    """Does nothing. A mock would keep the gradients, and autograd would then copy them."""

    Type = SimpleNamespace(float32=0, bfloat16=1, float16=2)

    def __getattr__(self, name):
        return lambda *args: ""


class Recorder:
    """An extension that notes its launches."""

    def __init__(self, module, launches=None):
        self.module, self.launches = module, [] if launches is None else launches

    def __getattr__(self, name):
        def launch(*args):
            self.launches.append(name)
            getattr(self.module, name)(*args)

        return (
            launch if name in ("prepare_filters", "project_grads") else getattr(self.module, name)
        )


def forget_backends():
    choice.load_backend.cache_clear()
    forget_bindings()


@contextmanager
def serving_as_native(module):
    stand_ins = {
        "load_extension": lambda: module,
        "why_not": lambda *_: None,
        "why_not_cpu": lambda dtype: "the emulation takes its place",
    }
    forget_backends()
    try:
        with mock.patch.multiple(choice, **stand_ins), df.use_backend("native"):
            yield
    finally:
        forget_backends()

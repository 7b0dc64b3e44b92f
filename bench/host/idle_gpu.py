"""Gives CPU tensors to the GPU's "auto" back end, on a driver that runs no kernel.

Once a step is warm, none of this file is called: no mock or mode adds to its time or its counts.
It lasts for the rest of the process.
"""

import ctypes
import functools
import subprocess
import sysconfig
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any
from unittest import mock

import pybind11
import torch

from dudley_fast.backends import choice
from dudley_fast.backends.gpu import tuned
from dudley_fast.backends.gpu.tuner import Contest, Tuner
from tests.support import extension, stub_driver


class TritonWins(Tuner):
    """Each contest goes to its last tile, so that no other is compiled."""

    def __init__(self, device: torch.device) -> None:
        self.winners, self.is_capturing = {}, lambda: False

    def decide(self, key: Hashable, contest: Contest) -> str:
        return list(contest.candidates)[-1]


def build_extension(folder: Path) -> Path:
    includes = extension.CSRC, pybind11.get_include(), sysconfig.get_path("include")
    sources = extension.CSRC / "bindings.cpp", Path(__file__).with_name("idle_launch.cpp")
    command = "g++", "-std=c++20", "-O2", "-shared", "-fPIC", *(f"-I{each}" for each in includes)
    subprocess.run([*command, *sources, "-o", folder / "_C.so"], check=True)
    return folder / "_C.so"


class IdleGpu:
    def __init__(self, folder: Path) -> None:
        driver, library = stub_driver.load_stub(folder), build_extension(folder)
        self.on_launch = ctypes.c_void_p.in_dll(driver, "on_launch")
        self.prepared, self.projected = (
            ctypes.c_long.in_dll(ctypes.CDLL(library), f"{name}_launches")
            for name in ("prepare", "project")
        )
        load, module = choice.load_backend, extension.load(library)
        with (
            mock.patch.multiple(choice, why_not=lambda *_: None, load_extension=lambda: module),
            mock.patch.object(tuned, "gpu_tuner", TritonWins),
        ):
            on_gpu = load("auto", torch.device("cuda", 0), torch.float32)
        choice.load_backend = functools.cache(
            lambda name, *rest: on_gpu if name == "auto" else load(name, *rest)
        )

    def launches(self, work: Callable[[], object]) -> tuple[int, int]:
        """All of our launches in one call, and those among them that prepare weights."""
        by_triton: list[Any] = []
        counter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(by_triton.append)
        self.on_launch.value = ctypes.cast(counter, ctypes.c_void_p).value
        self.prepared.value = self.projected.value = 0
        try:
            work()
        finally:
            self.on_launch.value = None
        return len(by_triton) + self.prepared.value + self.projected.value, self.prepared.value

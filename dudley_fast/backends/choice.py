"""Which back end serves a tensor."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from .aten import AtenBackend
from .interface import Backend
from .native import NativeWeightNorm, load_extension

NAMES = ("auto", "triton", "native", "aten")
VARIABLE = "DUDLEY_FAST_BACKEND"
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

forced_name: ContextVar[str | None] = ContextVar("dudley_fast_backend", default=None)


def checked_name(name: str, argument: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, NAMES))}, not {name!r}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on the named back end. Their backward passes follow, wherever they run.

    A forced back end raises where it cannot serve; only "auto" chooses.
    """
    token = forced_name.set(checked_name(name, "the back end's name"))
    try:
        yield
    finally:
        forced_name.reset(token)


@cache
def why_not_triton(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    from ..kernels.launch import INTERPRETED
    from ..kernels.r1 import squared_norms

    # Meta tensors are for compiling the kernels without running them.
    if device.type == "meta" or (INTERPRETED and device.type == "cpu"):
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"its kernels need an NVIDIA GPU, and the device is {device}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"its kernels need compute capability 8.0, which device {device} lacks"
    try:
        squared_norms(torch.zeros(1, 1, 1, 1, device=device, dtype=torch.float32))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # most often, Triton found no C compiler for its launcher
        reason = f"Triton cannot launch a kernel: {error}"
        warnings.warn(f"dudley_fast has only the aten back end, because {reason}", stacklevel=2)
        return reason
    return None


@cache
def why_not_native(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"its kernels need an NVIDIA GPU, and the device is {device}"
    try:
        extension = load_extension()
    except ImportError as error:
        return f"the CUDA extension was not built, which needs nvcc at install time ({error})"
    with torch.cuda.device(device):
        if fault := extension.probe(device.index):
            return f"the CUDA extension cannot run on device {device}: {fault}"
    return why_not_triton(device)


def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the named back end cannot serve such tensors, or None if it can."""
    if name in ("auto", "aten"):
        return None
    if dtype not in KERNEL_DTYPES:
        return f"its kernels take float32, bfloat16 and float16, not dtype {dtype}"
    return why_not_triton(device) if name == "triton" else why_not_native(device)


@cache
def load_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    if reason := why_not(name, device, dtype):
        raise RuntimeError(f'the "{name}" back end was forced, but {reason}')
    if name == "aten" or (
        name == "auto" and (device.type != "cuda" or why_not("triton", device, dtype))
    ):
        return AtenBackend()

    from ..kernels import weight_norm
    from .triton import TritonBackend, WeightNormKernels
    from .tuned import TunedBackend, gpu_tuner

    kernels: WeightNormKernels = weight_norm
    if name != "triton" and not why_not("native", device, dtype):
        kernels = NativeWeightNorm(load_extension())
    return TunedBackend(kernels, gpu_tuner(device)) if name == "auto" else TritonBackend(kernels)


def chosen_name() -> str:
    return forced_name.get() or checked_name(os.environ.get(VARIABLE) or "auto", VARIABLE)


def backend_for(x: Tensor) -> Backend:
    return load_backend(chosen_name(), x.device, x.dtype)


def backend_name(device: torch.device, dtype: torch.dtype) -> str:
    """For people to read."""
    name = chosen_name()
    if name != "auto":
        return name
    on_gpu = load_backend(name, device, dtype).runs_kernels
    return "the faster of Triton and cuDNN" if on_gpu else "aten"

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

from .. import _torch
from ..plan.geometry import Geometry
from ..plan.plans import Sizes
from .aten.backend import AtenBackend
from .cpu.backend import CpuBackend, chosen_build, load_cpu_extension
from .gpu.native import NativeWeightNorm, load_extension
from .interface import Backend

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
    from .gpu.kernels.launch import INTERPRETED
    from .gpu.kernels.penalty import squared_norms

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
        return f"its kernels need a CPU or an NVIDIA GPU, and the device is {device}"
    try:
        extension = load_extension()
    except ImportError as error:
        return f"the CUDA extension was not built, which needs nvcc at install time ({error})"
    with torch.cuda.device(device):
        if fault := extension.probe(device.index):
            return f"the CUDA extension cannot run on device {device}: {fault}"
    return why_not_triton(device)


def why_not_cpu(dtype: torch.dtype) -> str | None:
    if dtype != torch.float32:
        return f"its CPU kernels take float32, not dtype {dtype}"
    try:
        load_cpu_extension()
    except ImportError as error:
        return f"the CPU extension was not built, which needs a C++ compiler ({error})"
    return None


def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the named back end cannot serve such tensors, or None if it can."""
    if name in ("auto", "aten"):
        return None
    if name == "native" and device.type == "cpu":
        return why_not_cpu(dtype)
    if dtype not in KERNEL_DTYPES:
        return f"its kernels take float32, bfloat16 and float16, not dtype {dtype}"
    return why_not_triton(device) if name == "triton" else why_not_native(device)


@cache
def load_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    if reason := why_not(name, device, dtype):
        raise RuntimeError(f'the "{name}" back end was forced, but {reason}')
    if device.type == "cpu" and name in ("auto", "native") and not why_not_cpu(dtype):
        return CpuBackend(load_cpu_extension(), chosen_build(), forced=name == "native")
    if name == "aten" or (
        name == "auto" and (device.type != "cuda" or why_not("triton", device, dtype))
    ):
        return AtenBackend()

    from .gpu.kernels import weight_norm
    from .gpu.triton import TritonBackend, WeightNormKernels
    from .gpu.tuned import TunedBackend, gpu_tuner

    kernels: WeightNormKernels = weight_norm
    if name != "triton" and not why_not("native", device, dtype):
        kernels = NativeWeightNorm(load_extension())
    return TunedBackend(kernels, gpu_tuner(device)) if name == "auto" else TritonBackend(kernels)


def chosen_name() -> str:
    return forced_name.get() or checked_name(os.environ.get(VARIABLE) or "auto", VARIABLE)


def backend_for(x: Tensor) -> Backend:
    name = chosen_name()
    if name == "auto" and x.is_cpu and (_torch.dispatch_mode_count() or is_stand_in(x)):
        name = "aten"  # tracers and counters cannot see into a kernel that takes addresses
    return load_backend(name, x.device, x.dtype)


def is_stand_in(x: Tensor) -> bool:
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def backend_name(
    device: torch.device,
    dtype: torch.dtype,
    geometry: Geometry,
    shape: tuple[int, ...] | None = None,
) -> str:
    """Where a layer's convs run, for people to read. Without its input's `shape`, usually."""
    name = chosen_name()
    if name != "auto":
        return name
    backend = load_backend(name, device, dtype)
    if shape is not None:
        backend = backend.for_plan(Sizes((geometry,), (shape,), planar_outputs=False))
    if isinstance(backend, CpuBackend) and backend.serves(geometry):
        return "native"
    if not backend.waits_on_launches:
        return "aten"
    return "cuDNN" if geometry.frames else "the faster of Triton and cuDNN"

"""Sends launches through Triton's real compiler and launcher, as far as a stub of libcuda.

The kernels take tuples with absent members, and constant tuples, which only the launcher flattens.
Each launch must hand over exactly the parameters that its PTX declares. No kernel runs, so their
results are zeros. The last line printed counts what reached the driver.
"""

import ctypes
import itertools
import json
import os
import re
import subprocess
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.driver import CudaDriver

from dudley_fast import _torch
from dudley_fast.backends import choice
from dudley_fast.backends.gpu import tuned

from . import extension


def load_stub(folder):
    library = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_name("libcuda_stub.c")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
    )
    Path(folder, "libcuda.so").symlink_to(library)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    stub = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    driver = CudaDriver()
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    return stub


def as_parameter(value):
    if isinstance(value, torch.Tensor):
        return ctypes.c_uint64(value.data_ptr())
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int32(value)


def is_constant(arg, slot):
    return slot.is_constexpr or (type(arg) is int and arg == 1 and not slot.do_not_specialize)


@cache
def declared_bits(compiled):
    return list(map(int, re.findall(r"\.param \.[a-z](\d+).*_param_\d+", compiled.asm["ptx"])))


def zeroed(allocate):
    def allocate_zeros(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # no part of a recorded pass
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                ctypes.memset(tensor.data_ptr(), 0, tensor.untyped_storage().nbytes())
        return tensor

    return allocate_zeros


@contextmanager
def serving(folder, cuda):
    stub, handed_over, original = load_stub(folder), [], triton.runtime.JITFunction.run
    expected, loaded, ahead, in_graph, native = [], set(), set(), Counter(), []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(parameters):
        found = [type(each).from_address(parameters[k]).value for k, each in enumerate(expected)]
        handed_over[:] = [found]

    def run(kernel, *args, **options):
        if options["warmup"]:
            ahead.add(compiled := original(kernel, *args, **options))
            return compiled
        slots = zip(args, kernel.params, strict=True)
        leaves = tree_leaves([arg for arg, slot in slots if not is_constant(arg, slot)])
        expected[:] = [as_parameter(leaf) for leaf in leaves if leaf is not None]
        compiled = original(kernel, *args, **options)
        assert handed_over.pop() == [each.value for each in expected]
        bits = [8 * ctypes.sizeof(each) for each in expected]
        expected.clear()  # a replayed launch does not come through here
        # Triton adds two pointers to scratch memory.
        assert declared_bits(compiled) == [*bits, 64, 64]
        if cuda.capturing:
            assert compiled in loaded, f"{compiled.name} is loaded during a capture"
            in_graph[compiled.name] += 1
        loaded.add(compiled)
        return compiled

    timer, ticks = tuned.gpu_seconds, itertools.count()

    def later_is_faster(work):
        assert timer(work) > 0
        return -next(ticks)

    ctypes.c_void_p.in_dll(stub, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    recorder = extension.Recorder(extension.Idle(), native)
    with (
        mock.patch.object(triton.runtime.JITFunction, "run", run),
        mock.patch.multiple(torch, empty=zeroed(torch.empty), empty_like=zeroed(torch.empty_like)),
        mock.patch.dict(_torch.allocators, cpu=zeroed(_torch.allocators["cpu"])),
        mock.patch.object(choice, "load_extension", return_value=recorder),
        mock.patch.multiple(tuned, agrees=lambda *_, **__: True, gpu_seconds=later_is_faster),
    ):
        try:
            yield
        finally:
            convs = {kernel for kernel in loaded if kernel.name.startswith("conv")}
            counts = {
                "kernels": len(loaded | ahead),
                "compiled ahead": len(ahead),
                "convs compiled late": len(convs - ahead),
                "in the graph": in_graph,
                "native launches": len(native),
            }
            print(json.dumps(counts))

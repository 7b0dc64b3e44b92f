"""Compiles the Triton kernels for a GPU that is not there.

A stand-in driver lets launches on meta tensors go through the real JIT and ptxas. They are
recorded instead of run. This needs a process in which the interpreter is off.
"""

import re
import subprocess
import tempfile
from collections import Counter

import torch
import triton
from triton.backends.compiler import GPUTarget

from dudley_fast.geometry import Geometry

# The most shared memory that one block may have, in bytes.
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 120: 101_376}


def disassemble(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.run(
            [tool, option, file.name], capture_output=True, check=True
        ).stdout.decode()


def describe(name, cubin, shared, with_opcodes):
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", disassemble(cubin, "-res-usage")))
    report = {
        "name": name,
        "shared": shared,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
    }
    if with_opcodes:
        opcodes = re.findall(
            r"\b(HGMMA|HMMA|LDGSTS[.\w]*|ATOM\w*|REDG?)\b", disassemble(cubin, "-sass")
        )
        report["opcodes"] = dict(Counter(opcodes))
    return report


class AbsentGpu:
    """The part of Triton's driver interface that a launch uses."""

    def __init__(self, architecture):
        self.architecture = architecture
        self.utils = self
        self.kernels, self.geometry = [], None
        self.on_launch = lambda kernel: None

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # the JIT keeps one cache a device

    def get_current_stream(self, device=None):
        return 0

    def get_active_torch_device(self):
        return torch.device("meta")

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[self.architecture], "multiprocessor_count": 132}

    def load_binary(self, name, cubin, shared, device):
        kernel = describe(name, cubin, shared, self.architecture == 90 and self.is_wide_conv())
        if self.geometry is not None:
            kernel["channels"] = self.geometry.in_channels, self.geometry.out_channels
        self.kernels.append(kernel)
        return object(), kernel, kernel["registers"], kernel["spilled"] // 4, 1024

    def is_wide_conv(self):
        """Disassembling is slow, and only these kernels are expected to have the best opcodes."""
        return (
            self.geometry is not None
            and self.geometry.stride_h == 2 <= self.geometry.in_channels // 16
        )

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        """Triton calls this just before `load_binary`."""
        constants = [getattr(value, "value", value) for value in source.constants.values()]
        self.geometry = next((value for value in constants if isinstance(value, Geometry)), None)
        return lambda x, y, z, stream, kernel, *rest: self.on_launch(kernel)


def pretend(architecture):
    gpu = AbsentGpu(architecture)
    triton.runtime.driver.set_active(gpu)
    return gpu

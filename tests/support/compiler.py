"""Compiles the Triton kernels for a GPU that is not there.

A stand-in driver lets launches on meta tensors go through the real JIT and ptxas. They are
recorded instead of run. This needs a process in which the interpreter is off.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget

from dudley_fast.backends.gpu.kernels.tiles import ceil_div

from . import machine_code

# The most shared memory that one block may have, in bytes.
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 120: 101_376}


def serial_steps(name, arguments):
    """The turns of a conv kernel's main loop."""
    geometry, tile = arguments["G"], arguments["T"]
    if name == "conv_forward_kernel":
        depth = geometry.filter_length
    elif name == "conv_input_grad_kernel":
        gaps = arguments["GAP_H"], arguments["GAP_W"]
        taps_h, taps_w = map(ceil_div, geometry.kernel, gaps)
        depth = taps_h * taps_w * geometry.group_outputs
    else:
        pixels = arguments["batch"] * arguments["out_h"] * arguments["out_w"]
        depth = min(arguments["length"], pixels)
    return ceil_div(depth, tile.depth)


class AbsentGpu:
    """The part of Triton's driver interface that a launch uses."""

    def __init__(self, architecture):
        self.architecture = architecture
        self.utils = self
        self.kernels = []
        self.on_launch = lambda kernel, blocks, steps: None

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
        kernel = {"name": name, "shared": shared, **machine_code.resources(cubin)}
        if self.architecture == 90 and name.startswith("conv"):  # disassembling is slow
            kernel |= machine_code.audit(cubin)
        self.kernels.append(kernel)
        return object(), kernel, kernel["registers"], kernel["spilled"] // 4, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        names = source.fn.arg_names

        def launch(blocks, y, z, stream, kernel, *rest):
            arguments, steps = dict(zip(names, rest[-len(names) :], strict=True)), None
            if geometry := arguments.get("G"):
                kernel["channels"] = geometry.in_channels, geometry.out_channels
                kernel["tile"] = arguments["T"]._asdict()
                steps = serial_steps(kernel["name"], arguments)
            self.on_launch(kernel, blocks, steps)

        return launch


def pretend(architecture):
    gpu = AbsentGpu(architecture)
    triton.runtime.driver.set_active(gpu)
    return gpu

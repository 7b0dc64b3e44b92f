"""Sends a step through Triton's real launcher, as far as a stub of libcuda.

The kernels take tuples with absent members, and constant tuples, which only the launcher flattens.
This checks that each launch hands over exactly the parameters that its PTX declares.

    python -m tests.support.real_launcher SCRATCH_FOLDER
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.driver import CudaDriver

import dudley_fast as df
from dudley_fast.backends import choice


def install(folder):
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
    choice.why_not_triton = lambda device: None
    return stub


def as_parameter(value):
    if isinstance(value, torch.Tensor):
        return ctypes.c_uint64(value.data_ptr())
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int32(value)


def main(folder):
    stub, expected, verdicts = install(folder), [], []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(parameters):
        found = [type(each).from_address(parameters[k]).value for k, each in enumerate(expected)]
        verdicts.append(found == [each.value for each in expected])

    ctypes.c_void_p.in_dll(stub, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    original = triton.runtime.JITFunction.run

    def run(kernel, *args, **options):
        runtime = [
            arg for arg, slot in zip(args, kernel.params, strict=True) if not slot.is_constexpr
        ]
        expected[:] = [as_parameter(leaf) for leaf in tree_leaves(runtime) if leaf is not None]
        compiled = original(kernel, *args, **options)
        declared = re.findall(r"\.param \.[a-z](\d+).*_param_\d+", compiled.asm["ptx"])
        # Triton adds two pointers to scratch memory.
        assert list(map(int, declared)) == [8 * ctypes.sizeof(each) for each in expected] + [64, 64]
        return compiled

    triton.runtime.JITFunction.run = run
    critic = torch.nn.Sequential(df.WNConv2d(2, 8, 2, negative_slope=0.2), df.WNConv2d(8, 1, 2))
    trunk = [
        torch.nn.ConvTranspose2d(2, 2, 2, bias=False),
        torch.nn.BatchNorm2d(2),
        torch.nn.ReLU(),
    ]
    generator = df.accelerate(
        torch.nn.Sequential(*trunk, torch.nn.ConvTranspose2d(2, 2, 2, bias=False))
    )
    with df.use_backend("triton"):
        fake = generator(torch.randn(3, 2, 1, 1))
        df.DudleyLoss().critic(critic, fake.detach(), fake).loss.backward()
    assert all(verdicts)
    print(len(verdicts))


if __name__ == "__main__":
    main(sys.argv[1])

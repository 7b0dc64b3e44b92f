"""Compares what replayed launches hand a stub of libcuda with what Triton's own JIT hands it.

Each launch of a replay is followed by the JIT's, on tensors at the same addresses. This needs a
process in which the interpreter is off.
"""

import ctypes
import json
import tempfile
from functools import partial
from unittest import mock

import torch
import triton
from torch import nn

import dudley_fast as df
from dudley_fast.backends import choice
from dudley_fast.binding.recording import Recorder

from . import stub_driver

CONFIG_BYTES = 28  # of CUlaunchConfig: the grid, the block and the shared memory
STREAM_OFFSET = 32


class Driver:
    def __init__(self, folder):
        self.stream, self.kernels, self.launches, self.jit_runs = 0, {}, [], 0
        stub = stub_driver.load_stub(folder)
        triton.runtime.driver.active.get_current_stream = lambda *_: self.stream
        pointer = ctypes.c_void_p
        self.hook = ctypes.CFUNCTYPE(None, ctypes.POINTER(pointer), pointer, pointer)(self.note)
        pointer.in_dll(stub, "on_launch").value = ctypes.cast(self.hook, pointer).value

    def note(self, parameters, function, config):
        sizes = enumerate(self.kernels.get(function, ()))
        values = [ctypes.string_at(parameters[k], bits // 8) for k, bits in sizes]
        stream = ctypes.c_void_p.from_address(config + STREAM_OFFSET).value or 0
        self.launches.append((function, ctypes.string_at(config, CONFIG_BYTES), stream, values))

    def run(self, original, kernel, *args, **options):
        compiled = original(kernel, *args, **options)
        self.kernels[compiled.function] = stub_driver.declared_bits(compiled)
        self.again, self.args = partial(original, kernel, **options), args
        self.jit_runs += 1
        return compiled

    def note_launch(self, original, recorder, *launch):
        original(recorder, *launch)
        original(recorder, self.again, self.args, by_address=False)


def patched(owner, name, replacement):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *a, **kw: replacement(original, *a, **kw))


def batch(samples, offset):
    values = torch.randn(offset + samples * 16 * 4 * 4)[offset:]
    return values.view(samples, 4, 4, 16).permute(0, 3, 1, 2)


def compare(driver):
    conv = df.WNConv2d(16, 16, 3, padding=1, negative_slope=0.2)
    critic, objective = (
        nn.Sequential(conv, conv, nn.Flatten(), df.WNLinear(256, 1)),
        df.DudleyLoss(),
    )

    def step(x):
        scores, r1 = df.scores_and_r1(critic, x)
        df.functional.critic_loss(
            scores, -scores, r1, multiplier=objective.multiplier
        ).loss.backward()

    functions, compared = {}, 0
    for samples, offset in ((4, 0), (4, 1), (3, 0)):
        for _ in range(4):
            step(batch(samples, offset))
        for driver.stream, more in ((0, 0), (7, 4)):  # four floats further is as well aligned
            driver.launches.clear()
            driver.jit_runs = 0
            step(batch(samples, offset + more))
            replayed, by_the_jit = driver.launches[::2], driver.launches[1::2]
            assert driver.jit_runs == 0
            assert replayed == by_the_jit
            assert all(stream == driver.stream and values for _, _, stream, values in replayed)
            functions[samples, offset] = {launch[0] for launch in replayed}
            compared += len(replayed)
    assert functions[4, 0] != functions[4, 1]  # a misaligned input has kernels of its own
    return compared


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        driver = Driver(folder)
        with (
            patched(triton.runtime.JITFunction, "run", driver.run),
            patched(Recorder, "note_launch", driver.note_launch),
            mock.patch.object(choice, "why_not", return_value=None),
            df.use_backend("triton"),
        ):
            print(json.dumps({"compared": compare(driver), "triton": triton.__version__}))

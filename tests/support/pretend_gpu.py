"""A stand-in GPU, so that code which only a GPU runs cannot go stale.

This project's code is told that every tensor is on the GPU that it last named. torch itself is
told the truth, and computes on the CPU. So host and device memory are not told apart.

    python -m tests.support.pretend_gpu KERNELS MODULE [ARGUMENTS]

KERNELS is `aten`, which takes the kernels' place, or `stub`, for Triton's real launcher.
"""

import contextlib
import functools
import importlib
import os
import runpy
import sys
import tempfile
from types import ModuleType
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from dudley_fast.backends import choice
from dudley_fast.backends.aten.backend import AtenBackend
from dudley_fast.binding import forget_bindings

from .pretend_cuda import Cuda, index_of

OURS = "dudley_fast", "bench", "tests"


def asked_by_us():
    # `__package__`, because a module that runs as a script is named `__main__`.
    return (sys._getframe(2).f_globals.get("__package__") or "").partition(".")[0] in OURS


class OnTheCpu(TorchFunctionMode):
    device, index = "cpu", 0

    def placed(self, value):
        kind = value.type if isinstance(value, torch.device) else value
        if not isinstance(kind, str) or not kind.startswith("cuda"):
            return value
        if not torch.compiler.is_compiling():
            self.index = index_of(value)
        return "cpu"

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            self.placed("cuda")
            return args[0]
        if func is torch.Tensor.get_device:
            return self.index
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to:
            args = [self.placed(arg) for arg in args]
        if "device" in kwargs and func is not torch._C._nn._parse_to:
            kwargs = {**kwargs, "device": self.placed(kwargs["device"])}
        return func(*args, **kwargs)


def tensor_patches(mode):
    def told(name, pretence):
        truth = getattr(torch._C.TensorBase, name)

        def getter(tensor):
            # Inside a custom op the mode is off, and could not place what is made there.
            placing = asked_by_us() and torch._C._len_torch_function_stack()
            with torch._C.DisableTorchFunction():
                pretends = placing and torch._C.TensorBase.is_cpu.__get__(tensor)
                return pretence() if pretends else truth.__get__(tensor)

        return mock.patch.object(torch.Tensor, name, property(getter))

    yield told("device", lambda: torch.device("cuda", mode.index))
    yield told("is_cuda", lambda: True)
    yield told("is_cpu", lambda: False)


def wrapping(owner, name, wrapper):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kw: wrapper(original, *args, **kw))


def torch_patches(mode, cuda):
    def on_the_cpu(original, autocast, device_type, *args, **kwargs):
        original(autocast, "cpu", *args, **kwargs)

    def mirrored(original, *args):
        outcome = original(*args)
        torch.set_autocast_enabled("cuda", torch.is_autocast_enabled("cpu"))
        torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
        return outcome

    def backward(original, outputs, *args, **kwargs):
        check_accumulators(outputs, cuda)
        with mode:  # which is off inside the call that led here
            return original(outputs, *args, **kwargs)

    yield wrapping(torch.autocast, "__init__", on_the_cpu)
    yield wrapping(torch.autocast, "__enter__", mirrored)
    yield wrapping(torch.autocast, "__exit__", mirrored)
    yield wrapping(torch.autograd, "_engine_run_backward", backward)
    yield wrapping(torch.random, "fork_rng", lambda original, *_, **__: original(devices=[]))


def check_accumulators(outputs, cuda):
    """A gradient accumulator stays on its first stream, and any other aborts a capture."""
    seen, waiting = set(), [getattr(output, "grad_fn", None) for output in outputs]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [below for below, _ in node.next_functions]
        if hasattr(node, "variable"):
            stream = node.metadata.setdefault("stream", cuda.active_stream)
            assert stream is cuda.active_stream or not cuda.capturing, "a stale accumulator"


def launch_patch(mode, cuda):
    from triton.runtime.jit import KernelInterface

    def launcher(original, kernel, grid):
        def run(*args, **options):
            with _disable_current_modes():
                return original(kernel, grid)(*args, **options)

        def launch(*args, **options):
            assert cuda.index == mode.index, "a launch on another GPU than its tensors'"
            if cuda.capturing and os.environ.get("TRITON_INTERPRET") == "1":
                return cuda.capturing.record_launch(run, args, options)
            return run(*args, **options)

        return launch

    return wrapping(KernelInterface, "__getitem__", launcher)


def forget_devices():
    from dudley_fast.backends.gpu.tuned import gpu_tuner

    for cached in (choice.load_backend, choice.why_not_triton, choice.why_not_native, gpu_tuner):
        cached.cache_clear()
    forget_bindings()


@contextlib.contextmanager
def pretending(kernels=True):
    """Yields what stands for `torch.cuda`. Without `kernels`, aten serves as every back end."""
    mode, cuda = OnTheCpu(), Cuda()

    class TwoFaced(ModuleType):
        def __getattribute__(self, name):
            return getattr(cuda, name) if asked_by_us() else super().__getattribute__(name)

    patches = [*tensor_patches(mode), *torch_patches(mode, cuda), launch_patch(mode, cuda)]
    if not kernels:
        aten, reason = AtenBackend(), "this is a stand-in"
        patches.append(
            mock.patch.multiple(
                choice, load_backend=lambda *_: aten, why_not_native=lambda _: reason
            )
        )
    with contextlib.ExitStack() as stack:
        stack.callback(forget_devices)
        for patch in patches:
            stack.enter_context(patch)
        torch.cuda.__class__ = TwoFaced
        stack.callback(setattr, torch.cuda, "__class__", ModuleType)
        with mode:
            yield cuda


def main(kernels, module, *arguments):
    from . import stub_driver

    sys.argv = [module, *arguments]
    with contextlib.ExitStack() as stack:
        cuda = stack.enter_context(pretending(kernels != "aten"))
        # Dynamo traces as ever. Inductor's C++ would take a minute for each case.
        without_inductor = functools.partial(torch.compile, backend="eager")
        stack.enter_context(mock.patch.object(torch, "compile", without_inductor))
        if kernels == "stub":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(stub_driver.serving(folder, cuda))
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    # Under its own name, because Dynamo looks the mode's globals up, and `__main__` will change.
    importlib.import_module(__spec__.name).main(*sys.argv[1:])

"""Makes Triton's interpreter (3.6 to 3.8) a fair stand-in for a GPU.

The stock one computes garbage for bfloat16, treats TF32 as float32, lets kernels read and write
out of bounds, and (in 3.6) cannot index with a scalar under numpy 2.4.
"""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

# The address ranges of the running kernel's tensors.
extents = []
# The source files whose view of `triton.language` the running kernel has patched.
patched = set()


def wraps(owner, name):
    """Replace a method with the decorated function, which gets the original as well."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return replace


def from_bfloat16(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def to_bfloat16(array):
    rounded = torch.from_numpy(np.array(array, dtype=np.float32)).to(torch.bfloat16)
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def truncated_to_tf32(handle):
    bits = np.ascontiguousarray(handle.data).view(np.uint32)
    return TensorHandle((bits >> 13 << 13).view(np.float32), tl.float32)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def check_bounds(pointers, mask):
    used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if used.size:
        low, high = int(used.min()), int(used.max())
        if not any(start <= low and high < end for start, end in extents):
            raise IndexError("a kernel's access is out of bounds")


def install():
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    @wraps(interpreter, "_patch_lang_tensor")
    def index_with_scalars(original, tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    @wraps(InterpreterBuilder, "cast_impl")
    def cast(original, self, source, target):
        source = from_bfloat16(source)
        if target.scalar == tl.bfloat16:
            return to_bfloat16(source.data)
        return original(self, source, target)

    @wraps(InterpreterBuilder, "create_dot")
    def dot(original, self, a, b, acc, precision, *rest):
        if a.dtype.scalar == tl.float32 and precision.name == "TF32":
            a, b = truncated_to_tf32(a), truncated_to_tf32(b)
        return original(self, from_bfloat16(a), from_bfloat16(b), acc, precision, *rest)

    @wraps(InterpreterBuilder, "binary_op")
    def no_bfloat16_arithmetic(original, self, a, b, *rest):
        assert a.dtype.scalar != tl.bfloat16, "kernels compute in float32"
        return original(self, a, b, *rest)

    @wraps(GridExecutor, "_init_args_hst")
    def note_extents(original, self, args, kwargs):
        extents[:] = [extent(tensor) for tensor in tensors_in([args, list(kwargs.values())])]
        patched.clear()
        return original(self, args, kwargs)

    # The stock call patches the language anew for each device function, which is slow.
    def call_device_function(self, *args, **kwargs):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_device_function

    # The tensors are on the CPU already, so the kernel wrote to them directly.
    GridExecutor._restore_args_dev = lambda *args: None

    @wraps(InterpreterBuilder, "create_masked_load")
    def load(original, self, pointers, mask, *rest):
        check_bounds(pointers, mask)
        return original(self, pointers, mask, *rest)

    @wraps(InterpreterBuilder, "create_masked_store")
    def store(original, self, pointers, values, mask, *rest):
        check_bounds(pointers, mask)
        return original(self, pointers, values, mask, *rest)


@contextmanager
def last_programs_only(count):
    """Run only the end of each grid, which makes tensors of several gigabytes affordable."""

    def shortened(*args):
        whole = range(*args)
        return whole[-count:] if len(whole) > 100_000 else whole

    with mock.patch.object(interpreter, "range", shortened, create=True):
        yield

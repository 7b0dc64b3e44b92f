"""Counts what a GPU would launch, on meta tensors."""

from contextlib import contextmanager
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

from . import extension

# Ops that launch nothing, beside views.
FREE_OPS = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "promote_types"}


class Launches(TorchDispatchMode):
    """Every launch in order: Triton's, the extension's, and PyTorch's own ops."""

    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def ignore_compile_internals(cls):
        """Or Dynamo would run none of its graphs."""
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.namespace == "aten" and not func.is_view and name not in FREE_OPS:
            self.names.append(f"aten.{name}")
        return func(*args, **(kwargs or {}))

    def of(self, work):
        self.names.clear()
        with self:
            work()
        return list(self.names)


@contextmanager
def counting():
    """`Launches` on the "native" back end, with no kernel compiled."""
    from dudley_fast.backends.gpu.kernels.launch import diverted

    launches = Launches()
    token = diverted.set(lambda kernel, *_: launches.names.append(kernel.fn.__name__))
    try:
        with (
            extension.serving_as_native(extension.Recorder(extension.Idle(), launches.names)),
            mock.patch("dudley_fast.capture.running.cannot_capture", return_value=False),
            mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        ):
            yield launches
    finally:
        diverted.reset(token)

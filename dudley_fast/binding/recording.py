"""Notes what a pass allocates, which of PyTorch's ops it calls, and what it launches."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .forms import Form, form_of, leaves, mapped

ALLOCATIONS = {"empty", "empty_like", "new_empty", "new_empty_strided"}
# These change nothing where their result shares its memory with their first argument.
VIEWS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "as_strided", "narrow"),
    *("permute", "movedim", "transpose", "T", "__getitem__", "detach", "contiguous", "to", "float"),
    "expand",
}
# Their answers follow from the forms. Any other number that Python reads would be frozen.
QUERIES = {
    *("shape", "size", "stride", "ndim", "dim", "numel", "__len__", "is_contiguous", "nbytes"),
    *("dtype", "itemsize", "is_floating_point", "device", "get_device", "is_cpu", "is_cuda"),
}


@dataclass(eq=False)
class Buffer:
    """Memory that a pass is given, allocates, or gets from one of PyTorch's ops."""

    origin: Literal["input", "blank", "op"]
    form: Form


@dataclass(eq=False)
class View:
    """One tensor object."""

    buffer: Buffer
    form: Form
    offset: int = 0  # in bytes
    is_buffer: bool = False


@dataclass(frozen=True)
class Computed:
    """An argument that each replay must ask for anew, such as the current stream."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Any  # with views for tensors
    kwargs: dict[str, Any]
    result: Any
    kind: Literal["op", "launch by address", "launch on tensors"]


class Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.views: dict[int, tuple[weakref.ref[Tensor], View]] = {}
        self.calls: list[Call] = []
        self.context: Callable[[], AbstractContextManager[Any]] | None = None  # around a replay
        self.is_faithful, self.is_paused = True, False
        self.device_kind = inputs[0].untyped_storage().device.type
        self.inputs = [self.new(tensor, "input").buffer for tensor in inputs]

    def remember(self, tensor: Tensor, view: View) -> View:
        self.views[id(tensor)] = weakref.ref(tensor), view
        return view

    def new(self, tensor: Tensor, origin: Literal["input", "blank", "op"]) -> View:
        form = form_of(tensor)
        return self.remember(tensor, View(Buffer(origin, form), form, is_buffer=True))

    def known(self, tensor: Tensor) -> View | None:
        reference, view = self.views.get(id(tensor), (None, None))
        return view if reference and reference() is tensor else None

    def view_of(self, tensor: Tensor) -> View:
        if (view := self.known(tensor)) is None:
            self.is_faithful = False  # a replay would not be given it
        return view or self.new(tensor, "op")

    def with_views(self, tree: Any) -> Any:
        return mapped(Tensor, self.view_of, tree)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.is_faithful and not self.is_paused:
            name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
            if name not in QUERIES:
                self.note(func, name, args, kwargs or {}, result)
        return result

    def note(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if name in ALLOCATIONS:
            self.new(result, "blank")
        elif name in VIEWS and result.untyped_storage() is args[0].untyped_storage():
            base = self.view_of(args[0])
            if result is not args[0]:
                offset = base.offset + start_of(result) - start_of(args[0])
                self.remember(result, View(base.buffer, form_of(result), offset))
        elif result is not None and not leaves(Tensor, result):
            self.is_faithful = not leaves(Tensor, (args, list(kwargs.values())))
        else:
            args, values = self.with_views((args, list(kwargs.values())))
            made = mapped(Tensor, lambda t: None if self.known(t) else self.new(t, "op"), result)
            self.calls.append(Call(func, args, dict(zip(kwargs, values, strict=True)), made, "op"))

    def note_launch(self, function: Callable[..., Any], args: Any, by_address: bool = True) -> None:
        kind: Any = "launch by address" if by_address else "launch on tensors"
        self.calls.append(Call(function, self.with_views(args), {}, None, kind))


def start_of(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


recorder: ContextVar[Recorder | None] = ContextVar("dudley_fast_recorder", default=None)


@contextmanager
def launching(active: Recorder) -> Iterator[None]:
    """Around a launcher, which reads addresses that a replay will hand it afresh."""
    active.is_paused = True
    try:
        yield
    finally:
        active.is_paused = False


def launch(kernel: Callable[..., Any], *args: Any) -> None:
    """Calls an extension's `kernel`, which takes tensors and their addresses alike."""
    values = [arg.function(*arg.args) if type(arg) is Computed else arg for arg in args]
    if (active := recorder.get()) is None:
        kernel(*values)
        return
    with launching(active):
        kernel(*values)
        active.note_launch(kernel, args)


def do_not_replay() -> None:
    """For a pass that may take another course next time."""
    if active := recorder.get():
        active.is_faithful = False

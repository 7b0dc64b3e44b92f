"""Writes a recorded pass out as a Python function with no decision left in it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from .. import _torch
from .arenas import Lifetime, Place, packed
from .forms import Form, leaves, mapped
from .recording import Buffer, Call, Computed, Recorder, View
from .saving import Layout, Saved, Slot

# It empties the list, and lets go of each tensor after its last use.
Replay = Callable[[list[Tensor]], tuple[Any, Saved]]


def views_in(call: Call) -> list[View]:
    return leaves(View, (call.args, list(call.kwargs.values())))


def buffers_in(tree: Any) -> dict[Buffer, None]:
    return dict.fromkeys(view.buffer for view in leaves(View, tree))


def lifetimes(uses: Iterable[Iterable[Buffer]]) -> dict[Buffer, Lifetime]:
    found: dict[Buffer, Lifetime] = {}
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            found[buffer] = found.get(buffer, (index,))[0], index
    return found


def places_of(
    calls: Sequence[Call], results: Any, trees: Sequence[Any], packs_saved: bool
) -> dict[Buffer, Place]:
    """An arena for each saved tree and one for scratch, for what only the kernels touch."""
    alive = lifetimes(buffers_in(views_in(call)) for call in calls)
    holders = Counter(buffer for tree in trees for buffer in buffers_in(tree))
    as_tensors = buffers_in([results, [views_in(call) for call in calls if call.kind == "op"]])
    free = {b: span for b, span in alive.items() if b.origin == "blank" and b not in as_tensors}
    places = packed({buffer: span for buffer, span in free.items() if not holders[buffer]})
    for tree in trees if packs_saved else ():
        places |= packed({b: (0, 0) for b in buffers_in(tree) if b in free and holders[b] == 1})
    return places


class Writer:
    def __init__(
        self, inputs: Sequence[Buffer], places: dict[Buffer, Place], allocator: Any
    ) -> None:
        self.places, self.allocator = places, allocator
        self.names = {buffer: f"t{index}" for index, buffer in enumerate(inputs)}
        self.blanks: dict[Buffer, View] = {}  # the view as which a buffer is allocated
        self.variables: dict[Any, str] = {}
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        self.constants[name := f"c{id(value)}"] = value
        return name

    def once(self, key: Any, expression: Callable[[], str]) -> str:
        if key not in self.variables:
            value = expression()
            self.variables[key] = f"v{len(self.variables)}"
            self.lines.append(f"{self.variables[key]} = {value}")
        return self.variables[key]

    def blank(self, form: Form) -> str:
        sides, dtype = f"{tuple(form.shape)}, {form.strides}", self.constant(form.dtype)
        if self.allocator is None:
            return f"t0.new_empty_strided({sides}, dtype={dtype})"
        return f"{self.constant(self.allocator)}({sides}, {dtype})"

    def name(self, buffer: Buffer) -> str:
        """Allocates it at its first mention."""
        if buffer not in self.names:
            self.names[buffer] = f"t{len(self.names)}"
            if buffer.origin == "blank":
                form = self.blanks.get(buffer, buffer).form
                self.lines.append(f"{self.names[buffer]} = {self.blank(form)}")
        return self.names[buffer]

    def home(self, view: View) -> Place:
        buffer, offset = self.places.get(view.buffer, (view.buffer, 0))
        return buffer, offset + view.offset

    def address(self, view: View) -> str:
        buffer, offset = self.home(view)
        start = self.once(buffer, lambda: f"{self.name(buffer)}.data_ptr()")
        return f"{start} + {offset}" if offset else start

    def tensor(self, view: View) -> str:
        (buffer, offset), (shape, strides, dtype, _) = self.home(view), view.form
        name, form = self.name(buffer), self.blanks.get(buffer, buffer).form
        if (view.form, offset) == (form, 0):
            return name
        base = name if dtype == form.dtype else f"{name}.view({self.constant(dtype)})"
        start = f"({name}.storage_offset() * {form.dtype.itemsize} + {offset}) // {dtype.itemsize}"
        return f"{base}.as_strided({tuple(shape)}, {strides}, {start if offset else None})"

    def returned(self, view: View) -> str:
        """An object of its own, and never a view, to which autograd would let nobody write."""
        chosen = self.blanks.get(view.buffer)
        if view is chosen or (chosen is None and view.is_buffer):
            return self.name(view.buffer)
        return self.once(view, lambda: f"{self.tensor(view)}.detach()")

    def tree(self, tree: Any, leaf: Callable[[View], str], keeps_types: bool = True) -> str:
        if isinstance(tree, View):
            return leaf(tree)
        if isinstance(tree, Computed):
            return self.once(tree, lambda: f"{self.constant(tree.function)}(*{tree.args})")
        if not leaves(View, tree):
            return self.constant(tree)
        members = "".join(f"{self.tree(member, leaf, keeps_types)}, " for member in tree)
        if keeps_types and hasattr(tree, "_make"):
            return f"{self.constant(type(tree))}({members})"
        return f"[{members}]" if isinstance(tree, list) else f"({members})"

    def write(self, call: Call) -> None:
        by_address = call.kind == "launch by address"
        leaf = self.address if by_address else self.tensor
        args = [self.tree(arg, leaf, not by_address) for arg in call.args]
        args += [f"{name}={self.tree(arg, leaf)}" for name, arg in call.kwargs.items()]
        line, made = f"{self.constant(call.function)}({', '.join(args)})", call.result
        if not leaves(View, made):
            self.lines.append(line)
            return
        views = [made] if isinstance(made, View) else made
        targets = ", ".join("_" if view is None else self.name(view.buffer) for view in views)
        self.lines.append(f"{targets if isinstance(made, View) else f'[{targets}]'} = {line}")
        for view in leaves(View, made):
            # An op chooses its result's format, by settings that no binding watches.
            name = self.name(view.buffer)
            copy = f"{self.blank(view.form)}.copy_({name})"
            self.lines.append(f"if {name}.stride() != {view.form.strides}: {name} = {copy}")

    def saved(self, tree: Any) -> tuple[Layout, list[str]]:
        names, forms = list[str](), list[Form]()

        def slot(view: View) -> Slot:
            buffer, offset = self.home(view)
            if buffer is view.buffer:
                names.append(self.returned(view))
                forms.append(view.form)
                return Slot(len(names) - 1)
            if (name := self.name(buffer)) not in names:
                names.append(name)
                forms.append(buffer.form)
            return Slot(names.index(name), view.form, offset)

        return Layout(mapped(View, slot, tree), forms, is_replayed=True), names


def replay_of(record: Recorder, results: Any, trees: Sequence[Any], packs_saved: bool) -> Replay:
    """`results` and `trees` hold the record's views."""
    # Only a record with a context makes its GPU the current one.
    is_current = record.device_kind == "cpu" or record.context is not None
    allocator = _torch.allocators.get(record.device_kind) if is_current else None
    writer = Writer(record.inputs, places_of(record.calls, results, trees, packs_saved), allocator)
    lasting = leaves(View, (results, trees))
    for view in lasting:
        buffer = view.buffer
        fills = (view.form.dtype, view.form.nbytes) == (buffer.form.dtype, buffer.form.nbytes)
        if buffer.origin == "blank" and fills:
            writer.blanks.setdefault(buffer, view)
    uses = [views_in(call) + leaves(View, call.result) for call in record.calls]
    alive = lifetimes([writer.home(view)[0] for view in views] for views in [*uses, lasting])
    kept = record.inputs[0] if allocator is None else None  # it makes the blank tensors
    for index, call in enumerate(record.calls):
        writer.write(call)
        dead = (b for b, (_, last) in alive.items() if last == index and b is not kept)
        writer.lines += [f"del {writer.name(buffer)}" for buffer in dead]

    returned, saved = writer.tree(results, writer.returned), list(map(writer.saved, trees))
    layouts = writer.constant(tuple(layout for layout, _ in saved))
    tensors = "".join(f"{name}, " for _, names in saved for name in names)
    body = [*writer.lines, f"return {returned}, {writer.constant(Saved)}({layouts}, ({tensors}))"]
    if record.context:
        body = [f"with {writer.constant(record.context)}():", *(f" {line}" for line in body)]
    header = "def replay(given):", f"[{', '.join(map(writer.name, record.inputs))}] = given"
    lines = *header, "given.clear()", *body
    exec(compile("\n ".join(lines), "<dudley_fast replay>", "exec"), writer.constants)
    replay: Replay = writer.constants.pop("replay")
    return replay

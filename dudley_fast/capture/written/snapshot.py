"""All that the recognition of some modules rests on, to be compared on each call.

The comparison is made of `map`s over C functions, so that it runs no Python for each module.
"""

import weakref
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from operator import attrgetter, call, getitem, is_, itemgetter, methodcaller
from typing import Any

from torch import Tensor, nn

from ... import _torch
from ..recognise import FUNCTIONS, METHODS, is_accelerated

TABLES = itemgetter(_torch.CHILDREN, _torch.PRE_HOOKS, *_torch.LATER_HOOKS)
HOMES, NAMES = zip(*FUNCTIONS.values(), strict=True)
VALUES = methodcaller("values")
FORM = attrgetter("__class__", "shape", "dtype")
joined = chain.from_iterable


class Snapshot:
    """It holds no tensor, and no module but weakly. Add to it, then `take` it."""

    def __init__(self) -> None:
        self.modules: list[weakref.ref[nn.Module]] = []
        self.methods: list[Callable[[type], tuple[Any, ...]]] = []
        self.with_settings: list[int] = []
        self.settings: list[Callable[[dict[str, Any]], Any]] = []
        self.hooks: list[object] = []  # torch's own, which hold only settings
        self.present, self.absent = Slots(), Slots()
        self.seen: Any = None

    def add_module(self, module: nn.Module, settings: Iterable[str] = ()) -> None:
        if names := [name for name in settings if name in vars(module)]:
            self.with_settings.append(len(self.modules))
            self.settings.append(itemgetter(*names))
        self.modules.append(weakref.ref(module))
        methods = [name for name in (*METHODS, "__iter__") if hasattr(type(module), name)]
        self.methods.append(attrgetter(*methods, *["accelerates.forward"] * is_accelerated(module)))

    def add_hook(self, hook: object) -> None:
        self.hooks.append(hook)

    def add_tensor(self, module: nn.Module, name: str) -> Any:
        """`module`'s attribute. Unless it is None, it is the next of what `compared` returns."""
        tensor = getattr(module, name)
        slots = self.present if isinstance(tensor, Tensor) else self.absent
        slots.add([each() for each in self.modules].index(module), module, name)
        return tensor

    def take(self) -> tuple[list[Any], list[Tensor]]:
        """Returns what `compared` would."""
        (*structure, settings), modules, tensors = self.view()
        # A copy, since a setting may be a list. One that is a tensor never counts as unchanged.
        self.seen = *structure, _torch.tree_map_only(Tensor, lambda _: object(), settings)
        return modules, tensors

    def compared(self) -> tuple[list[Any], list[Tensor]] | None:
        """The modules and their tensors as they are now, or None if anything else has changed."""
        try:
            now, modules, tensors = self.view()
            return (modules, tensors) if now == self.seen else None
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
            return None  # something has gone, or is now of another kind

    def view(self) -> tuple[tuple[Any, ...], list[Any], list[Tensor]]:
        modules: list[Any] = [*map(call, self.modules)]
        states: list[Any] = [*map(vars, modules)]
        kinds = [*map(type, modules)]
        tables = [*joined(map(TABLES, states))]
        members = joined(map(VALUES, filter(None, tables)))
        code = chain(joined(map(call, self.methods, kinds)), map(getattr, HOMES, NAMES))
        tensors = self.present.read(states)
        settings = map(call, self.settings, map(getitem, repeat(states), self.with_settings))
        now = (
            [*map(id, chain(kinds, code, members))],
            [*map(len, tables), *map(len, states)],
            [*joined(states)],  # a patched method is a new key
            [*map(FORM, tensors), all(map(is_, self.absent.read(states), repeat(None)))],
            [*settings, *map(vars, self.hooks)],
        )
        return now, modules, tensors


class Slots:
    """Attributes of modules, read without `Module.__getattr__`."""

    def __init__(self) -> None:
        self.modules: list[int] = []
        self.tables: list[Callable[[Any], Any]] = []
        self.names: list[str] = []

    def add(self, index: int, module: nn.Module, name: str) -> None:
        state = vars(module)
        table = _torch.PARAMETERS if name in state[_torch.PARAMETERS] else _torch.BUFFERS
        self.modules.append(index)
        self.tables.append(dict if name in state else itemgetter(table))
        self.names.append(name)

    def read(self, states: list[dict[str, Any]]) -> list[Any]:
        tables = map(call, self.tables, map(getitem, repeat(states), self.modules))
        return [*map(getitem, tables, self.names)]

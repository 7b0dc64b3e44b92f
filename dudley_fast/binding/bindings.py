"""Finds the binding that fits a call. Nothing here holds a tensor."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import repeat
from operator import and_, ge, mul, sub
from typing import Any, ClassVar

from torch import Tensor, UntypedStorage, get_num_threads

from .. import _torch
from .forms import form_of, mapped
from .recording import Recorder, recorder
from .replaying import Replay, replay_of
from .saving import Saved, flattened

MOST_WITH_ONE_KEY = 16


class Binding:
    """A pass, for tensors of one form. `run(*tensors)` gives its results and what it saves."""

    def __init__(self, work: Any) -> None:
        self.work = work  # None where the back end declines
        self.replay: Replay | None = None
        self.has_run = False

    def run(self, *tensors: Tensor) -> tuple[Any, Saved]:
        if self.replay is not None:
            return self.replay(list(tensors))
        # Forms that never come again are not worth a record.
        results, trees = self.recorded(tensors) if self.has_run else self.work(*tensors)
        self.has_run = True
        return results, flattened(trees)

    def recorded(self, tensors: Sequence[Tensor]) -> Any:
        # Objects of their own, because a tensor that is given twice now may be two next time.
        aliases = [tensor.detach() for tensor in tensors]
        token = recorder.set(record := Recorder(aliases))
        try:
            with record:
                outcome = self.work(*aliases)
        finally:
            recorder.reset(token)
        results, trees = record.with_views(outcome)
        if record.is_faithful:
            # A checkpoint counts on the same saved tensors, whether or not it meets a replay.
            self.replay = replay_of(record, results, trees, _torch.saving_hooks() is None)
        originals = dict(zip(map(id, aliases), tensors, strict=True))
        return mapped(Tensor, lambda tensor: originals.get(id(tensor), tensor), outcome)


class Guard:
    """Whether tensors have the forms, the alignment and the memory that others had."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.same_forms = _torch.form_guard(tensors)
        self.alignment = [tensor.data_ptr() & 15 for tensor in tensors]
        self.itemsizes = [tensor.itemsize for tensor in tensors]
        self.spans = [form_of(tensor).nbytes for tensor in tensors]

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        if not self.same_forms(*tensors):
            return False
        stored = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        skipped = map(mul, map(Tensor.storage_offset, tensors), self.itemsizes)
        return all(map(ge, map(sub, stored, skipped), self.spans)) and self.alignment == list(
            map(and_, map(Tensor.data_ptr, tensors), repeat(15))
        )


def settings() -> Hashable:
    """All else that a pass may depend on."""
    return (
        _torch.float32_precision("cuda", "conv"),
        _torch.float32_precision("cuda", "matmul"),
        _torch.is_deterministic(),
        _torch.cudnn_benchmarks(),
        get_num_threads(),
        _torch.saving_hooks() is None,
        _torch.dispatch_mode_count(),
    )


class Bindings:
    """At most `limit` keys. The oldest goes first."""

    every: ClassVar[weakref.WeakSet["Bindings"]] = weakref.WeakSet()

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.by_key: OrderedDict[Hashable, tuple[tuple[Guard, Binding], ...]] = OrderedDict()
        Bindings.every.add(self)

    def find(self, key: Hashable, tensors: Sequence[Tensor]) -> Binding | None:
        """`key` stands for everything but the tensors, and tells how many they are."""
        for guard, binding in self.by_key.get((key, settings()), ()):
            if guard.holds(tensors):
                return binding
        return None

    def add(
        self, key: Hashable, tensors: Sequence[Tensor], work: Any, comes_again: bool = False
    ) -> Binding:
        """`tensors` are in plain memory, and have passed every check that `work` needs."""
        binding = Binding(work)
        if not _torch.dispatch_mode_count():  # a mode sees the pass itself, each time the same
            key, binding.has_run = (key, settings()), comes_again
            others = self.by_key.get(key, ())[: MOST_WITH_ONE_KEY - 1]
            self.by_key[key] = (Guard(tensors), binding), *others
            if len(self.by_key) > self.limit:
                self.by_key.popitem(last=False)
        return binding


def forget_bindings() -> None:
    for bindings in Bindings.every:
        bindings.by_key.clear()

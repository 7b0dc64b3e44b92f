"""When a call that fits no graph is worth a capture, which takes seconds."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._torch import saving_hooks

MAX_GRAPHS = 32
# A graph for the first length, one for any length, and one for the other side of a branch.
LENGTHS_OF_A_COMMITTEE = 3
# After so many changes of length, a branch that has not been taken yet is a rare one.
WARM_UP_CHANGES = 32
STEADY_CALLS = 256
FIRST_PATIENCE = 256

Lengths = tuple[tuple[int, ...], ...]


class Pace:
    """One function's record of calls. No refusal is for good."""

    def __init__(self) -> None:
        self.lengths: Lengths = ()
        self.captured_lengths: set[Lengths] = set()
        self.batch: Any = None
        self.captured_batches: set[Any] = set()
        self.graphs = self.changes = self.steady = self.waited = 0
        self.patience = FIRST_PATIENCE
        self.failed = False
        # Each member's branches multiply the graphs of the whole, but only add to its own.
        self.by_members = False

    def note_call(self, args: Sequence[Any]) -> None:
        shapes = [x.shape for x in args if isinstance(x, Tensor) and not x.is_nested]
        lengths = tuple([shape[1:] for shape in shapes])
        self.batch = shapes[0][:1] if shapes else None
        if lengths != self.lengths:
            self.lengths, self.changes, self.steady = lengths, self.changes + 1, 0
            return
        self.steady += 1
        if self.steady >= STEADY_CALLS and self.changes and may_change_course():
            self.changes, self.by_members = 0, False
            self.captured_lengths.clear()

    def reason_to_wait(self, is_committee: bool) -> str | None:
        """For a call that fits no graph. None means that it is to be captured."""
        # A second batch size needs a graph whatever its lengths are, and later ones do not.
        is_second_batch = (
            len(self.captured_batches) == 1 and self.batch not in self.captured_batches
        )
        is_new = self.lengths not in self.captured_lengths and not is_second_batch
        if is_new and is_committee and len(self.captured_lengths) >= LENGTHS_OF_A_COMMITTEE:
            self.by_members = True
            return "it branches on lengths that vary, so its blocks are captured one by one"
        if self.failed:
            reason = "its last capture failed"
        elif self.graphs >= MAX_GRAPHS:
            reason = f"it has been captured {MAX_GRAPHS} times: something changes between calls"
        elif is_new and self.changes > WARM_UP_CHANGES:
            reason = "this length takes a rare branch"
        else:
            return None
        return None if self.is_due() else reason

    def is_due(self) -> bool:
        """Counts a call that runs without a graph, and tells when another try has been earned."""
        self.waited += 1
        if self.waited < self.patience or not may_change_course():
            return False
        self.waited, self.patience, self.failed = 0, 4 * self.patience, False
        return True

    def note_graph(self) -> None:
        self.graphs += 1
        self.captured_lengths.add(self.lengths)
        self.captured_batches.add(self.batch)


def may_change_course() -> bool:
    """A checkpoint runs earlier calls again, and needs them to take the way that they took."""
    return saving_hooks() is None

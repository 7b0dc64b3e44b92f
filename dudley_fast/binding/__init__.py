"""Binds a pass to the forms of its tensors, so that a warm call only allocates and launches.

A pass is a function of tensors that returns its results, and a list of trees to save for later
passes. It is written once, against the back ends' interface. Its first call with given forms runs
it, its second records what it does, and from the third on that record is replayed.
"""

from .bindings import Binding, Bindings, forget_bindings
from .recording import Computed, Recorder, do_not_replay, launch, launching, recorder
from .saving import NOTHING_SAVED, Saved, flattened, in_plain_copy

__all__ = [
    "NOTHING_SAVED",
    "Binding",
    "Bindings",
    "Computed",
    "Recorder",
    "Saved",
    "do_not_replay",
    "flattened",
    "forget_bindings",
    "in_plain_copy",
    "launch",
    "launching",
    "recorder",
]

"""This process's place among those that `torchrun` started, and stopping them all together."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def from_all_ranks(value: Any) -> list[Any]:
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


class StopSignal:
    def __init__(self) -> None:
        self.number = 0
        # On the CPU, so that asking after every step does not wait for a GPU.
        self.group: Any = dist.new_group(backend="gloo") if world_size() > 1 else None

    def received(self) -> int:
        """The number of a signal that any rank has had, or 0."""
        if self.group is None:
            return self.number
        number = torch.tensor(self.number)
        dist.all_reduce(number, dist.ReduceOp.MAX, self.group)
        return int(number)


def stop_signals() -> list[int]:
    """Ctrl-C, SIGTERM, and those of terminals and schedulers that would kill this process."""
    names = "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"
    others = [number for number in signal.Signals if number.name in names]
    fatal = [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
    return [signal.SIGINT, signal.SIGTERM, *fatal]


def ignore_stop_signals(worker: int) -> None:
    """They often go to all of a job's processes, and a loader's worker that died would end it."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def deferred_signals() -> Iterator[StopSignal]:
    """The signals that stop a run are only noted, so that the step can end and be saved."""
    stop = StopSignal()

    def note(number: int, frame: object) -> None:
        stop.number = number

    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""Time, peak memory and error of one piece of work, for `benchmark` and for `pytest bench/`."""

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
from torch import Tensor

Work = Callable[[], object]
Clock = Callable[[], float]

FEWEST_ROUNDS, MOST_ROUNDS = 5, 21


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def seconds_per_call(
    work: Work, calls: int, device: torch.device, clock: Clock = time.perf_counter
) -> float:
    wait(device)
    start = clock()
    for _ in range(calls):
        work()
    wait(device)
    return (clock() - start) / calls


class Turns:
    """Each round times every work once, so that a noisy machine disturbs them all alike."""

    def __init__(
        self,
        works: Mapping[str, Work],
        device: torch.device,
        turn_seconds: float = 0.02,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.works, self.device, self.clock = works, device, clock
        once = {name: self.rough_seconds(work) for name, work in works.items()}
        self.calls = {name: math.ceil(turn_seconds / each) for name, each in once.items()}
        self.round_seconds = sum(self.calls[name] * each for name, each in once.items())
        self.times: dict[str, list[float]] = {name: [] for name in works}

    def rough_seconds(self, work: Work) -> float:
        """The least of a few calls, because a short work's first ones can take far longer."""
        times: list[float] = []
        while len(times) < 5 and sum(times) < 0.05:
            times.append(seconds_per_call(work, 1, self.device, self.clock))
        return min(times)

    def rounds_in(self, seconds: float) -> int:
        return max(FEWEST_ROUNDS, min(MOST_ROUNDS, round(seconds / self.round_seconds)))

    def take(self, name: str) -> None:
        work, calls = self.works[name], self.calls[name]
        self.times[name].append(seconds_per_call(work, calls, self.device, self.clock))

    def run(self, rounds: int) -> None:
        for _ in range(rounds):
            for name in self.works:
                self.take(name)

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.times.items()}


def profiled_events(work: Work, memory: bool = False) -> list[Any]:
    """The ops of one call on the CPU, and with `memory` its allocations and releases."""
    # At any lower level, the profiler's library prints when it starts and stops.
    with (
        mock.patch.dict(os.environ, {"KINETO_LOG_LEVEL": "6", **os.environ}),
        torch.autograd.profiler.profile(profile_memory=memory) as profile,
    ):
        work()
    return list(profile.kineto_results.events())


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that one call holds at a time, beyond what was there before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    events = (event for event in profiled_events(work, True) if event.name() == "[memory]")
    changes = sorted((event.start_ns(), event.nbytes()) for event in events)
    return max(accumulate((size for _, size in changes), initial=0))


def norm(values: Sequence[Tensor]) -> float:
    wide = (each.detach().to(torch.promote_types(each.dtype, torch.float32)) for each in values)
    return math.hypot(*(float(torch.linalg.vector_norm(each)) for each in wide))


def relative_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Of all the tensors as one vector. Infinite where their sizes differ."""
    if [each.numel() for each in results] != [each.numel() for each in expected]:
        return math.inf
    pairs = zip(results, expected, strict=True)
    distance = norm([ours.flatten() - theirs.flatten() for ours, theirs in pairs])
    scale = norm(expected)
    return distance / scale if scale else math.inf if distance else 0.0

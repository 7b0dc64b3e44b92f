"""Images a second, without the time in which kernels are compiled and a graph is captured."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch


class Pace:
    """The mean over the steps after the first `start_up`. Until there are any, the fastest one."""

    def __init__(self, images_per_step: int, start_up: int, device: torch.device) -> None:
        self.images_per_step, self.start_up, self.device = images_per_step, start_up, device
        self.steps, self.fastest, self.since = 0, 0.0, self.now()

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return perf_counter()

    def count_step(self) -> None:
        if self.start_up:
            began, self.since = self.since, self.now()
            self.fastest = max(self.fastest, self.images_per_step / (self.since - began))
            self.start_up -= 1
        else:
            self.steps += 1

    def images_per_second(self) -> float:
        if not self.steps:
            return self.fastest
        return self.steps * self.images_per_step / (self.now() - self.since)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = self.now()
        yield
        self.since += self.now() - began

"""BatchNorm, InstanceNorm and GroupNorm as one kind of step."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple


class Sets(NamedTuple):
    """Each set of `rows` pixels, with `width` neighbouring channels, has one mean and variance."""

    sets: int
    rows: int
    channels: int
    width: int


class NormStep(NamedTuple):
    """leaky_relu(weight * (x - mean) / sqrt(variance + eps) + bias)."""

    kind: Literal["batch", "instance", "group"]
    eps: float
    momentum: float | None = 0.0  # None: one over the number of batches so far
    slope: float | None = None
    groups: int | None = None  # None: one for each channel
    frozen: bool = False  # the mean and the variance are the running ones

    @property
    def by_sample(self) -> bool:
        return self.kind != "batch" and not self.frozen

    @property
    def tracks_plainly(self) -> bool:
        """Whether running statistics move towards those of one set, by a fixed share."""
        return self.kind == "batch" and self.momentum is not None

    def sets_of(self, shape: Sequence[int]) -> Sets:
        batch, channels, *sides = shape
        sets, width = batch if self.by_sample else 1, channels // (self.groups or channels)
        return Sets(sets, batch // sets * math.prod(sides), channels, width)

"""Blur and resampling as one step. Its adjoint is a step of the same kind."""

from typing import NamedTuple

from .geometry import Size


class Axis(NamedTuple):
    """In order: `up - 1` zeros after each value, padding, a filter, and each `down`th result.

    Negative padding crops.
    """

    taps: int = 1
    up: int = 1
    down: int = 1
    before: int = 0
    after: int = 0

    def output_size(self, size: int) -> int:
        return (size * self.up + self.before + self.after - self.taps) // self.down + 1

    def adjoint(self, size: int) -> "Axis":
        """It leads back to `size`."""
        before = self.taps - 1 - self.before
        length = (size - 1) * self.up + self.taps
        after = length - before - self.output_size(size) * self.down
        return Axis(self.taps, self.down, self.up, before, after)


class Resampling(NamedTuple):
    """Its operand is a filter for each channel, or one for all: (C or 1, 1, height, width)."""

    rows: Axis
    columns: Axis
    flipped: bool = False  # the filter is read backwards
    # The padding repeats the image's edges. That holds for the adjoint only in `BILINEAR`.
    replicates: bool = False

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    def output_size(self, size: Size) -> Size:
        return self.rows.output_size(size[0]), self.columns.output_size(size[1])

    def adjoint(self, size: Size) -> "Resampling":
        rows, columns = self.rows.adjoint(size[0]), self.columns.adjoint(size[1])
        return Resampling(rows, columns, not self.flipped, self.replicates)


class FixedResampling(NamedTuple):
    """One of torch's own, whose filter is the outer product of `taps` with itself."""

    step: Resampling
    taps: tuple[float, ...]


def fixed(axis: Axis, *taps: float, replicates: bool = False) -> FixedResampling:
    return FixedResampling(Resampling(axis, axis, replicates=replicates), taps)


AVERAGE = fixed(Axis(2, down=2), 0.5, 0.5)
NEAREST = fixed(Axis(2, up=2, before=1), 1.0, 1.0)
BILINEAR = fixed(Axis(4, up=2, before=2, after=1), 0.25, 0.75, 0.75, 0.25, replicates=True)

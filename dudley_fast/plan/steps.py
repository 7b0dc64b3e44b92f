"""The steps that a plan is made of."""

from typing import NamedTuple

from .geometry import Geometry, Size
from .resampling import Resampling

SOURCE = -1  # the plan's input, in the place of a step's number


class Gains(NamedTuple):
    """Constant factors, as of an equalised learning rate. A normalised weight's is 1."""

    weight: float = 1.0
    bias: float = 1.0


NO_GAINS = Gains()


class ConvStep(NamedTuple):
    """leaky_relu(conv(x, g * v / |v|) + bias). Its operands: v, then any g and bias."""

    geometry: Geometry
    slope: float | None
    normed: bool
    biased: bool
    output_padding: Size | None = None  # makes it the transposed conv: that one's input gradient
    # Added before the activation: an earlier step's sum, from before its own, or the plan's input.
    residual: int | None = None
    gains: Gains = NO_GAINS
    # It reads the result of this earlier step, and adds that of the step just before it.
    shortcut: int | None = None
    blur: Resampling | None = None  # of what it reads. The taps follow all the steps' operands

    @property
    def transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def computes_its_weight(self) -> bool:
        """Eager then keeps what it computed, whatever becomes of `v`."""
        return self.normed or self.gains.weight != 1

    @property
    def in_channels(self) -> int:
        return self.geometry.out_channels if self.transposed else self.geometry.in_channels

    @property
    def out_channels(self) -> int:
        return self.geometry.in_channels if self.transposed else self.geometry.out_channels

    @property
    def reads_the_last_result(self) -> bool:
        return self.blur is None and self.shortcut is None

    def reaches_back_past(self, k: int) -> bool:
        """Whether its residual or its shortcut comes from before step `k`."""
        return any(j is not None and j < k for j in (self.residual, self.shortcut))

    def output_size(self, size: Size) -> Size:
        if self.output_padding is None:
            return self.geometry.output_size(size)
        return self.geometry.transposed_size(size, self.output_padding)


class UpsamplingStep(NamedTuple):
    """The input gradient of a conv; then, but for a trunk's last step, BatchNorm and `slope`."""

    geometry: Geometry
    output_padding: Size
    slope: float | None = None
    momentum: float = 0.0
    eps: float = 0.0


class Modulation(NamedTuple):
    """gain * leaky_relu(x * scale + noise + bias), with a scale for each sample's channel."""

    slope: float | None = None
    gain: float = 1.0

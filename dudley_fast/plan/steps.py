"""The steps that a plan is made of."""

from typing import NamedTuple

from .geometry import Geometry, Size


class ConvStep(NamedTuple):
    """leaky_relu(conv(x, g * v / |v|) + bias). Its operands: v, then any g and bias."""

    geometry: Geometry
    slope: float | None
    normed: bool
    biased: bool


class UpsamplingStep(NamedTuple):
    """The input gradient of a conv; then, but for a trunk's last step, BatchNorm and `slope`."""

    geometry: Geometry
    output_padding: Size
    slope: float | None = None
    momentum: float = 0.0
    eps: float = 0.0

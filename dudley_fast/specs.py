"""The records that pass between the levels of the library."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from .plan.geometry import Geometry, Size
from .plan.normalisation import NormStep
from .plan.steps import NO_GAINS, Gains

Bound = Literal["linear", "tanh", "softplus"] | None
Norm = Literal["rms", "l2"]


class Layer(NamedTuple):
    """leaky_relu(conv(x, g * v / |v|) + bias). Without `g`, `v` is the weight itself."""

    geometry: Geometry
    slope: float | None
    v: Tensor
    g: Tensor | None = None
    bias: Tensor | None = None
    gains: Gains = NO_GAINS


class LayerGrads(NamedTuple):
    v: Tensor | None = None
    g: Tensor | None = None
    bias: Tensor | None = None


class PartialGrads(NamedTuple):
    """Gradients of a prepared weight and its bias, still to be summed over the first axis."""

    weight: Tensor  # (splits, *the weight's shape), laid out as its back end likes
    bias: Tensor | None = None  # (splits, out)


Pair = tuple[Tensor, Tensor]  # an x and a dy, whose products a weight's gradient sums


class Epilogue(NamedTuple):
    """What happens to a conv's result before it is stored, in this order."""

    bias: Tensor | None = None
    sample_scale: Tensor | None = None  # multiplies the bias, one factor a sample
    addend: Tensor | None = None  # of the result's shape and dtype, in any layout
    keep_sum: bool = False  # store the values so far too, channels-last
    slope: float | None = None  # multiplies the values where the mask is off
    mask: Tensor | None = None  # a mask kept earlier; without one, the values' own signs
    keep_mask: bool = False
    written: bool = False  # the values may be overwritten while that mask is still needed
    late_addend: Tensor | None = None  # like `addend`
    moments: bool = False  # sum the values, and their squares or products with `partner`
    # A norm's input, channels-last. The slope is then the norm's, and applies only in the sums.
    partner: Tensor | None = None
    planar: bool = False
    planar_copy: bool = False  # store the values a second time


class Result(NamedTuple):
    values: Tensor
    mask: Tensor | None = None  # in the back end's own format
    moments: Tensor | None = None  # (2, parts, channels) float64, to be summed over the parts
    planar_copy: Tensor | None = None  # may be left out where `values` are planar
    kept_sum: Tensor | None = None


class Normalisation(NamedTuple):
    step: NormStep
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None  # counts the updates of a BatchNorm's running statistics


class Normalised(NamedTuple):
    """What a normalisation keeps for its derivatives."""

    x: Tensor
    mask: Tensor | None  # None also where the back end finds the mask from the rest
    statistics: Any  # in the back end's own format


class Upsampler(NamedTuple):
    """The input gradient of `layer`'s conv, of `size`, and then `norm`."""

    layer: Layer
    size: Size
    norm: Normalisation | None


class Objective(NamedTuple):
    """The settings of the critic's loss."""

    bound: Bound
    gamma: float
    dv_weight: float
    r1_weight: float
    norm: Norm


class CriticTerms(NamedTuple):
    """loss = -gap + multiplier * bound_penalty + dv_weight * variance + r1_weight * r1."""

    loss: Tensor
    gap: Tensor
    bound_penalty: Tensor
    variance: Tensor
    r1: Tensor

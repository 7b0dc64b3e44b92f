"""What a back end provides. Images are 4-D, none is empty, and no call records autograd.

These methods run inside passes, which are recorded and replayed (see `binding`). So what they do
may depend on their tensors' forms, but on no value or address.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..plan.geometry import Geometry, Size
from ..plan.normalisation import NormStep
from ..plan.plans import Sizes
from ..plan.resampling import Resampling
from ..specs import (
    Epilogue,
    Layer,
    LayerGrads,
    Normalisation,
    Normalised,
    Pair,
    PartialGrads,
    Result,
)

Filters = Any  # a layer's prepared weight: a tensor, or a tuple of them, that only its maker reads


class Backend(Protocol):
    waits_on_launches: bool  # so that one pass over two batches beats two passes
    planar: bool  # the format that a plan's inner values have
    has_image_kernels: bool  # its own `resample`; `modulate` and `demodulate`, both ways
    has_curves: bool  # an `elu` and a `tanh`, for tensors of any shape

    def for_plan(self, sizes: Sizes) -> "Backend":
        """Itself, or the back end to which it leaves a plan on operands of these sizes."""

    def fuses_critic_head(self, real: Tensor, fake: Tensor, r1: Tensor | None) -> bool:
        """Whether it has a `critic_head` and a `critic_head_backward` for these."""

    def fuses_generator_head(self, fake: Tensor) -> bool:
        """Whether it has a `generator_head` and a `generator_head_backward` for these."""

    def joins_pairs(self, geometry: Geometry, shape: Sequence[int]) -> bool:
        """Whether it has a `joint_weight_grad` for this conv, on inputs of `shape`."""

    def prepare(self, layers: Sequence[Layer], dtype: torch.dtype) -> list[Filters]:
        """Normalise or scale, cast and repack the layers' weights."""

    def lasting_filters(self, filters: Filters, layer: Layer) -> Filters:
        """`filters` of a computed weight, in a form that no change to the `layer` reaches."""

    def shared_filters(self, filters: Filters, geometry: Geometry, shape: Sequence[int]) -> Filters:
        """`filters`, with whatever several forward convs on inputs of `shape` can share."""

    def computed_bias(self, filters: Filters, bias: Tensor, gain: float) -> Tensor:
        """A copy of the bias that came with `filters`, times its gain."""

    def weight_of(self, filters: Filters) -> Tensor:
        """The weight's values, for PyTorch's own ops."""

    def project(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads]
    ) -> list[LayerGrads]:
        """Sum what `weight_grad` gave, and take it back through `prepare` to the parameters."""

    def arrange(self, x: Tensor) -> Tensor:
        """`x` in a dense layout that the convs read without converting it again."""

    def conv(self, x: Tensor, filters: Filters, geometry: Geometry, epilogue: Epilogue) -> Result:
        """The forward conv."""

    def input_grad(
        self, dy: Tensor, filters: Filters, geometry: Geometry, size: Size, epilogue: Epilogue
    ) -> Result:
        """The gradient of an input of `size`: the transposed conv."""

    def weight_grad(
        self,
        x: Tensor,
        dy: Tensor,
        geometry: Geometry,
        with_bias: bool,
        sample_scale: Tensor | None = None,
        also: Pair | None = None,
    ) -> PartialGrads:
        """`sample_scale` weighs each sample's share of the bias gradient.

        `also` has the same shapes, and adds to the weight's gradient alone.
        """

    def bias_grad(self, dy: Tensor, sample_scale: Tensor | None) -> Tensor:
        """By itself and summed, for a transposed conv, whose `weight_grad` has `dy` as its x."""

    def activate(self, x: Tensor, slope: float, keep_mask: bool) -> Result:
        """LeakyReLU by itself, where no conv comes before it."""

    def gate(self, dy: Tensor, mask: Tensor, slope: float) -> Tensor:
        """`dy` times `slope` where `mask` is off. A slope of 0 selects."""

    def normalise(
        self, source: Result, norm: Normalisation, epilogue: Epilogue
    ) -> tuple[Tensor, Normalised]:
        """Also updates any running statistics. `epilogue` has the step's slope, and no bias."""

    def normalise_backward(
        self, dy: Result, kept: Normalised, step: NormStep, dtype: torch.dtype | None
    ) -> tuple[Tensor, Any, Any]:
        """The gradient of x, and in `dtype`, if there is one, those of the weight and the bias."""

    def normalise_tangent(
        self, u: Tensor, dy: Tensor, kept: Normalised, step: NormStep, dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensor, Any, Any]:
        """For a gradient `u` of that of x: the gradient of `dy`, and then the same three."""

    def resample(self, x: Tensor, taps: Tensor, step: Resampling, planar: bool) -> Tensor:
        """Blur and resampling, from any layout."""

    def gated_resample(
        self, x: Tensor, taps: Tensor, step: Resampling, mask: Tensor, slope: float
    ) -> Tensor:
        """`resample`, and then `gate`."""

    def squared_norms(self, g: Tensor) -> Tensor:
        """Each sample's squared norm, in at least float32."""

    def tangent_seed(self, x: Tensor, g: Tensor, c: Tensor, e: Tensor) -> Tensor:
        """c x + 2 e g, where `g` and `e` cover only the first samples of `x`."""

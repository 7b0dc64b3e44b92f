"""What a back end provides. Images are 4-D, none is empty, and no call records autograd."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..plan.geometry import Geometry, Size
from ..specs import Epilogue, Filters, Layer, LayerGrads, Normalisation, PartialGrads, Result


class Backend(Protocol):
    # True for the GPU back ends, which also fuse the generator's head.
    runs_kernels: bool

    def fuses_head(self, real: Tensor, fake: Tensor, r1: Tensor | None) -> bool:
        """Whether it has a `critic_head` and a `critic_head_backward` for these."""

    def prepare(self, layers: Sequence[Layer], dtype: torch.dtype) -> list[Filters]:
        """Normalise, cast and repack the layers' weights."""

    def project(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads]
    ) -> list[LayerGrads]:
        """Sum the partials, and take them back through `prepare` to the parameters."""

    def arrange(self, x: Tensor) -> Tensor:
        """`x` in a dense layout that the convs read without converting it again."""

    def shared_filters(self, filters: Filters, geometry: Geometry, x: Tensor) -> Filters:
        """`filters`, with whatever several forward convs on the shape of `x` can share."""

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
    ) -> PartialGrads:
        """`sample_scale` weighs each sample's share of the bias gradient."""

    def gate(self, dy: Tensor, mask: Tensor, slope: float) -> Tensor:
        """`dy` times `slope` where `mask` is off, channels-last. A slope of 0 selects."""

    def batch_norm(
        self, z: Result, norm: Normalisation, epilogue: Epilogue
    ) -> tuple[Result, Tensor]:
        """Also updates the running statistics, and returns the batch's for the backward pass."""

    def batch_norm_backward(
        self, dy: Result, z: Tensor, statistics: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `z`, of the weight and of the bias."""

    def squared_norms(self, g: Tensor) -> Tensor:
        """Each sample's squared norm, in at least float32."""

    def tangent_seed(self, x: Tensor, g: Tensor, c: Tensor, e: Tensor) -> Tensor:
        """c x + 2 e g, where `g` and `e` cover only the first samples of `x`."""

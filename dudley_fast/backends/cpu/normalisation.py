"""The passes of autograd/normalisation.py on csrc/cpu/norms.cpp. They need no masks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_num_threads

from ...binding import launch
from ...layout import blank_images, laid_out
from ...plan.normalisation import NormStep
from ...specs import Epilogue, Normalisation, Normalised, Result
from ..aten.normalisation import is_left_to_track, track

MEAN, UNBIASED_VARIANCE, STATISTICS = 0, 3, 5  # as in csrc/cpu/norms.h


def described(x: Tensor, step: NormStep) -> tuple[Any, ...]:
    return *step.sets_of(x.shape), step.frozen, 1.0 if step.slope is None else step.slope


class CpuNormalisation:
    kernels: Any
    to_fill: Callable[..., Tensor]
    in_layout: Callable[..., Tensor]

    def readable(self, images: Tensor) -> Tensor:
        return self.in_layout(images, planar=False)

    def blank_like(self, x: Tensor) -> Tensor:
        return self.to_fill(blank_images(x, x.shape, planar=False))

    def normalise(
        self, source: Result, norm: Normalisation, epilogue: Epilogue
    ) -> tuple[Tensor, Normalised]:
        x, step, later = self.readable(source.values), norm.step, is_left_to_track(norm)
        vectors = *norm[1:3], *((None,) * 3 if later else norm[3:]), step.momentum or 0.0, step.eps
        sizes, y = described(x, step), self.blank_like(x)
        statistics = x.new_empty((sizes[0], STATISTICS, x.shape[1]))
        launch(self.kernels.normalise, sizes, x, vectors, statistics, y, get_num_threads())
        if later:
            track(norm, statistics[:, MEAN], statistics[:, UNBIASED_VARIANCE])
        y = laid_out(self.in_layout(y, epilogue.planar), epilogue.planar)
        return y, Normalised(source.values, None, statistics)

    def derivative(
        self, kernel: Any, grads: list[Tensor], kept: Normalised, step: NormStep, learns: bool
    ) -> Any:
        """One result for each of `grads`, and then the weight's and the bias's gradients."""
        x, given = self.readable(kept.x), map(self.readable, grads)
        d_affine = [x.new_empty(x.shape[1]) if learns else None for _ in range(2)]
        results = *(self.blank_like(x) for _ in grads), *d_affine
        launch(kernel, described(x, step), x, kept.statistics, *given, *results, get_num_threads())
        return results

    def normalise_backward(
        self, dy: Result, kept: Normalised, step: NormStep, dtype: torch.dtype | None
    ) -> Any:
        return self.derivative(
            self.kernels.normalise_backward, [dy.values], kept, step, bool(dtype)
        )

    def normalise_tangent(
        self, u: Tensor, dy: Tensor, kept: Normalised, step: NormStep, dtype: torch.dtype | None
    ) -> Any:
        return self.derivative(self.kernels.normalise_tangent, [dy, u], kept, step, bool(dtype))

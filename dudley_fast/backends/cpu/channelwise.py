"""The kernels of csrc/cpu/channelwise.h."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_num_threads

from ...binding import launch
from ...layout import blank_images, dense_images, image_size, is_channels_last
from ...plan.resampling import Resampling
from ...plan.steps import Modulation

BAND_PIXELS = 256  # which are summed in a row, by one thread


class CpuChannelwise:
    kernels: Any
    to_fill: Callable[[Tensor], Tensor]
    in_layout: Callable[[Tensor, bool], Tensor]

    has_image_kernels = has_curves = True

    def elu(self, x: Tensor, alpha: float) -> Tensor:
        return self.curved(self.kernels.elu, x, alpha)

    def tanh(self, x: Tensor) -> Tensor:
        return self.curved(self.kernels.tanh, x)

    def curved(self, kernel: Any, x: Tensor, *options: float) -> Tensor:
        y = self.to_fill(torch.empty_like(x))
        source = x if x.stride() == y.stride() else y.copy_(x)
        launch(kernel, source, y.numel(), *options, y, get_num_threads())
        return y

    def resample(self, x: Tensor, taps: Tensor, step: Resampling, planar: bool) -> Tensor:
        x, size = dense_images(x), step.output_size(image_size(x))
        y = self.to_fill(blank_images(x, (*x.shape[:2], *size), planar))
        axes = [
            (inputs, outputs, *axis[:4])
            for inputs, outputs, axis in zip(image_size(x), size, step.axes, strict=True)
        ]
        # One channel counts as planar, which fills the lanes.
        formats = (each.shape[1] == 1 or not is_channels_last(each) for each in (x, y))
        problem = *x.shape[:2], *axes, step.replicates, step.flipped, *formats
        steps = taps.stride(0) * (len(taps) > 1), *taps.stride()[2:]
        launch(self.kernels.resample, problem, x, (taps, *steps), y, get_num_threads())
        return y

    def modulate(
        self,
        x: Tensor,
        scale: Tensor,
        noise: Tensor | None,
        bias: Tensor | None,
        step: Modulation,
        keeps_mask: bool,
    ) -> tuple[Tensor, Tensor | None]:
        y = self.to_fill(blank_images(x, x.shape, planar=False))
        mask = self.to_fill(torch.empty_like(y, dtype=torch.bool)) if keeps_mask else None
        operands = modulation(x, step), self.in_layout(x, False), (scale, noise, bias), y, mask
        launch(self.kernels.modulate, *operands, get_num_threads())
        return y, mask

    def modulate_backward(
        self,
        dy: Tensor,
        mask: Tensor | None,
        x: Tensor | None,
        scale: Tensor | None,
        wants_noise: bool,
        wants_bias: bool,
        step: Modulation,
    ) -> tuple[Tensor | None, ...]:
        batch, pixels, channels, bands, *_ = problem = modulation(dy, step)
        dx = None if scale is None else self.to_fill(blank_images(dy, dy.shape, planar=False))
        grads = (
            None if x is None else dy.new_empty((batch, bands, channels)),
            dy.new_empty((batch, pixels)) if wants_noise else None,
            dy.new_empty((batch, bands, channels)) if wants_bias else None,
        )
        dy, x = self.in_layout(dy, False), None if x is None else self.in_layout(x, False)
        operands = problem, dy, mask, x, scale, dx, grads
        launch(self.kernels.modulate_backward, *operands, get_num_threads())
        return dx, *grads

    def demodulate(self, *operands: Any) -> None:
        launch(self.kernels.demodulate, *operands, get_num_threads())

    def demodulate_backward(self, *operands: Any) -> None:
        *_, d_weight, _ = operands
        if d_weight is not None:
            self.to_fill(d_weight)
        launch(self.kernels.demodulate_backward, *operands, get_num_threads())


def modulation(x: Tensor, step: Modulation) -> tuple[Any, ...]:
    batch, channels, height, width = x.shape
    bands = -(-height * width // BAND_PIXELS)
    return (
        batch,
        height * width,
        channels,
        bands,
        step.slope is not None,
        step.slope or 0,
        step.gain,
    )

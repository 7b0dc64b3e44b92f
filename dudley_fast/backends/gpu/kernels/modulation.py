"""A scale for each sample's channel, noise, a bias and LeakyReLU, in one launch each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....layout import blank_images, channels_last
from ....plan.steps import Modulation
from .epilogue import is_on, sloped
from .launch import blank, launch
from .tiles import ceil_div

TILE_VALUES, MOST_LANES = 4096, 128


@triton.jit
def sample_and_pixels(pixels: tl.tensor, BAND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program takes one band of one sample's pixels."""
    program, bands = tl.program_id(0).to(tl.int64), tl.cdiv(pixels, BAND)
    return program // bands, (program % bands).to(tl.int32) * BAND + tl.arange(0, BAND)


@triton.jit(do_not_specialize=("pixels",))
def modulate_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    noise: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    pixels: tl.tensor,
    SLOPE: tl.constexpr,
    GAIN: tl.constexpr,
    CHANNELS: tl.constexpr,
    BAND: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    sample, pixel = sample_and_pixels(pixels, BAND)
    row = sample * pixels + pixel
    for first in range(0, CHANNELS, LANES):
        channel = first + tl.arange(0, LANES)
        exists = channel < CHANNELS
        offsets = row[:, None] * CHANNELS + channel[None, :]
        live = (pixel < pixels)[:, None] & exists[None, :]
        z = tl.load(x + offsets, mask=live, other=0.0).to(tl.float32)
        z *= tl.load(scale + sample * CHANNELS + channel, mask=exists, other=0.0)[None, :]
        if noise is not None:
            z += tl.load(noise + row, mask=pixel < pixels, other=0.0)[:, None]
        if bias is not None:
            z += tl.load(bias + channel, mask=exists, other=0.0)[None, :]
        if SLOPE is not None:
            on = is_on(z, SLOPE == 0)
            if mask is not None:
                tl.store(mask + offsets, on.to(tl.uint8), mask=live)
            z = sloped(z, on, SLOPE, SLOPE == 0)
        tl.store(y + offsets, (z * GAIN).to(y.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=("pixels",))
def modulate_backward_kernel(
    dy: tl.tensor,
    mask: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    dx: tl.tensor,
    d_scale: tl.tensor,
    d_noise: tl.tensor,
    d_bias: tl.tensor,
    pixels: tl.tensor,
    SLOPE: tl.constexpr,
    GAIN: tl.constexpr,
    CHANNELS: tl.constexpr,
    BAND: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    sample, pixel = sample_and_pixels(pixels, BAND)
    row, own_sums = sample * pixels + pixel, tl.program_id(0).to(tl.int64) * CHANNELS
    by_pixel = tl.zeros((BAND,), tl.float32)
    for first in range(0, CHANNELS, LANES):
        channel = first + tl.arange(0, LANES)
        exists = channel < CHANNELS
        offsets = row[:, None] * CHANNELS + channel[None, :]
        live = (pixel < pixels)[:, None] & exists[None, :]
        dz = tl.load(dy + offsets, mask=live, other=0.0).to(tl.float32) * GAIN
        if SLOPE is not None:
            on = tl.load(mask + offsets, mask=live, other=0) != 0
            dz = sloped(dz, on, SLOPE, SLOPE == 0)
        if dx is not None:
            factors = tl.load(scale + sample * CHANNELS + channel, mask=exists, other=0.0)
            tl.store(dx + offsets, (dz * factors[None, :]).to(dx.dtype.element_ty), mask=live)
        if d_scale is not None:
            products = dz * tl.load(x + offsets, mask=live, other=0.0)
            tl.store(d_scale + own_sums + channel, tl.sum(products, 0), mask=exists)
        if d_bias is not None:
            tl.store(d_bias + own_sums + channel, tl.sum(dz, 0), mask=exists)
        if d_noise is not None:
            by_pixel += tl.sum(dz, 1)
    if d_noise is not None:
        tl.store(d_noise + row, by_pixel, mask=pixel < pixels)


def tiling(x: Tensor, step: Modulation) -> tuple[int, tuple[float | None, ...]]:
    """A sample's bands, and the kernels' last arguments."""
    _, channels, height, width = x.shape
    lanes = min(triton.next_power_of_2(channels), MOST_LANES)
    band = TILE_VALUES // lanes
    return ceil_div(height * width, band), (height * width, *step, channels, band, lanes)


def modulate(
    x: Tensor,
    scale: Tensor,
    noise: Tensor | None,
    bias: Tensor | None,
    step: Modulation,
    keeps_mask: bool,
) -> tuple[Tensor, Tensor | None]:
    (bands, sizes), y = tiling(x, step), blank_images(x, x.shape, planar=False)
    mask = torch.empty_like(y, dtype=torch.uint8) if keeps_mask else None
    operands = channels_last(x), scale, noise, bias, y, mask
    launch(modulate_kernel, len(x) * bands, *operands, *sizes, warps=8, registers=255)
    return y, mask


def modulate_backward(
    dy: Tensor,
    mask: Tensor | None,
    x: Tensor | None,
    scale: Tensor | None,
    wants_noise: bool,
    wants_bias: bool,
    step: Modulation,
) -> tuple[Tensor | None, ...]:
    (bands, sizes), (batch, channels, height, width) = tiling(dy, step), dy.shape
    grads = (
        None if scale is None else blank_images(dy, dy.shape, planar=False),
        None if x is None else blank(dy, (batch, bands, channels), torch.float32),
        blank(dy, (batch, height * width), torch.float32) if wants_noise else None,
        blank(dy, (batch, bands, channels), torch.float32) if wants_bias else None,
    )
    operands = channels_last(dy), mask, None if x is None else channels_last(x), scale, *grads
    launch(modulate_backward_kernel, batch * bands, *operands, *sizes, warps=8, registers=255)
    return grads

"""Training-mode BatchNorm with its activation, one launch each way:

    forward     y  = leaky_relu(gamma n + beta),  n = (z - mean) / sqrt(variance + eps)
    backward    dz = gamma / sqrt(variance + eps) (dy - mean(dy) - n mean(dy n))

The sums over the batch come in parts from the epilogue of the conv before, and each program adds
up those of its own channels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....specs import Epilogue, Normalisation, Result
from .epilogue import allocate, finish_tile, locate_tile, result_of, style_of
from .launch import blank, launch, needs_wide_offsets
from .tiles import FULL_GRID, ceil_div

ROWS, COLUMNS = tl.constexpr(128), tl.constexpr(16)
COUNTS = ("rows", "parts", "sweeps")

# Every program reads all the parts, so past this many one more launch adds them up first.
MAX_PARTS = 1024


@triton.jit
def sum_parts(
    moments: tl.tensor, parts: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((ROWS, COLUMNS), tl.float64)
    for first in range(0, parts, ROWS):
        part = first + tl.arange(0, ROWS)[:, None]
        inside = (part < parts) & (channel < CHANNELS)[None, :]
        sums += tl.load(moments + part * CHANNELS + channel[None, :], mask=inside, other=0.0)
    return tl.sum(sums, axis=0)


@triton.jit
def load_channels(values: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(values + channel, mask=channel < CHANNELS, other=0.0).to(tl.float32)


@triton.jit
def store_channels(
    out: tl.tensor, values: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    values = values.to(tl.float32).to(out.dtype.element_ty)
    tl.store(out + channel, values, mask=channel < CHANNELS)


@triton.jit(do_not_specialize=COUNTS)
def batch_norm_kernel(
    z: tl.tensor,
    moments: tl.tensor,
    N: tl.tensor,
    statistics: tl.tensor,
    E: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    sweeps: tl.tensor,
    CHANNELS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    strip, group, first = locate_tile(CHANNELS, 1, COLUMNS, S.wide)
    channel = first + tl.arange(0, COLUMNS)
    mean = sum_parts(moments, parts, channel, CHANNELS) / rows
    variance = sum_parts(moments + parts * CHANNELS, parts, channel, CHANNELS) / rows - mean * mean
    variance = tl.where(variance < 0, 0.0, variance)
    scale = (1.0 / tl.sqrt(variance + N.eps)).to(tl.float32)
    centre = mean.to(tl.float32)

    if strip == 0:
        store_channels(statistics, centre, channel, CHANNELS)
        store_channels(statistics + CHANNELS, scale, channel, CHANNELS)
        old = load_channels(N.running_mean, channel, CHANNELS)
        old_variance = load_channels(N.running_var, channel, CHANNELS)
        count = tl.load(N.batches)
        # Several threads hold each channel, and all must read it before one writes it.
        tl.debug_barrier()
        unbiased = variance * rows / (rows - 1)
        store_channels(N.running_mean, old + (mean - old) * N.momentum, channel, CHANNELS)
        unbiased = old_variance + (unbiased - old_variance) * N.momentum
        store_channels(N.running_var, unbiased, channel, CHANNELS)
        tl.store(N.batches, count + 1, mask=first == 0)

    scale *= load_channels(N.weight, channel, CHANNELS)
    shift = load_channels(N.bias, channel, CHANNELS)
    for sweep in range(sweeps):
        row = (strip * sweeps + sweep) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (channel < CHANNELS)[None, :]
        values = tl.load(z + row * CHANNELS + channel[None, :], mask=inside, other=0.0)
        y = (values.to(tl.float32) - centre[None, :]) * scale[None, :] + shift[None, :]
        finish_tile(y, E, row, 0, row < rows, 1, group, first, CHANNELS, 1, S)


@triton.jit(do_not_specialize=COUNTS)
def batch_norm_backward_kernel(
    dy: tl.tensor,
    z: tl.tensor,
    moments: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    dz: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    sweeps: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    strip, _, first = locate_tile(CHANNELS, 1, COLUMNS, WIDE)
    channel = first + tl.arange(0, COLUMNS)
    centre = load_channels(statistics, channel, CHANNELS)
    scale = load_channels(statistics + CHANNELS, channel, CHANNELS)
    total = sum_parts(moments, parts, channel, CHANNELS)
    along = sum_parts(moments + parts * CHANNELS, parts, channel, CHANNELS)
    along = (along - total * centre) * scale
    if strip == 0:
        store_channels(d_weight, along, channel, CHANNELS)
        store_channels(d_bias, total, channel, CHANNELS)

    mean = (total / rows).to(tl.float32)[None, :]
    tilt = (along * scale / rows).to(tl.float32)[None, :]
    gain = (scale * load_channels(weight, channel, CHANNELS))[None, :]
    for sweep in range(sweeps):
        row = (strip * sweeps + sweep) * ROWS + tl.arange(0, ROWS)[:, None]
        offsets = row * CHANNELS + channel[None, :]
        inside = (row < rows) & (channel < CHANNELS)[None, :]
        grads = tl.load(dy + offsets, mask=inside, other=0.0).to(tl.float32)
        values = tl.load(z + offsets, mask=inside, other=0.0).to(tl.float32)
        grads = gain * (grads - mean - (values - centre[None, :]) * tilt)
        tl.store(dz + offsets, grads.to(dz.dtype.element_ty), mask=inside)


def plan_launch(summed: Result) -> tuple[int, Tensor, tuple[int, int, int]]:
    """The number of programs, the moments, and the kernels' `COUNTS`."""
    values, moments = summed.values, summed.moments
    assert moments is not None
    if moments.shape[1] > MAX_PARTS:
        moments = moments.sum(1, keepdim=True)
    channels = values.shape[1]
    rows, across = values.numel() // channels, ceil_div(channels, COLUMNS.value)
    row_tiles = ceil_div(rows, ROWS.value)
    programs = FULL_GRID * (1 if moments.shape[1] > ROWS.value else 8)
    sweeps = ceil_div(row_tiles * across, programs)
    return ceil_div(row_tiles, sweeps) * across, moments, (rows, moments.shape[1], sweeps)


def batch_norm(z: Result, norm: Normalisation, epilogue: Epilogue) -> tuple[Result, Tensor]:
    """The channels-last result, and each channel's mean and reciprocal deviation."""
    programs, moments, counts = plan_launch(z)
    batch, channels, height, width = z.values.shape
    operands = allocate(z.values, (batch, channels, height, width), 1, 0, epilogue)
    statistics = blank(z.values, (2, channels), torch.float32)
    launch(
        batch_norm_kernel,
        programs,
        *(z.values, moments, norm, statistics, operands, *counts),
        *(channels, style_of(operands, z.values)),
        warps=8,
    )
    return result_of(operands), statistics


def batch_norm_backward(
    dy: Result, z: Tensor, statistics: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`dy` is gated already, and carries its moments with `z` as the partner."""
    programs, moments, counts = plan_launch(dy)
    grads = torch.empty_like(z), torch.empty_like(weight), torch.empty_like(weight)
    launch(
        batch_norm_backward_kernel,
        programs,
        *(dy.values, z, moments, statistics, weight, *grads, *counts),
        *(len(weight), needs_wide_offsets(z)),
        warps=8,
    )
    return grads

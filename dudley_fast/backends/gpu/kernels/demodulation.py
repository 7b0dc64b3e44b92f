"""A modulated conv's factors for its output, in one launch each way.

energy[o, c] = sum over k of weight[o, c, k]^2
factors[n, o] = (sum over c of scale[n, c]^2 energy[o, c] + eps)^(-1/2)
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .tiles import ceil_div

LANES, ROWS = tl.constexpr(64), tl.constexpr(32)  # channels; samples or filters
TAP_LANES = tl.constexpr(16)


@triton.jit
def taps_of(
    row: tl.tensor, channel: tl.tensor, first: tl.tensor, CHANNELS: tl.constexpr, TAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Their offsets in the weight, and which exist."""
    tap = first + tl.arange(0, TAP_LANES)
    offsets = (row * CHANNELS + channel)[:, None] * TAPS + tap[None, :]
    return offsets, (channel < CHANNELS)[:, None] & (tap < TAPS)[None, :]


@triton.jit
def tile_of(
    matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    live = (row < rows)[:, None] & (channel < CHANNELS)[None, :]
    offsets = row.to(tl.int64)[:, None] * CHANNELS + channel[None, :]
    return tl.load(matrix + offsets, mask=live, other=0.0)


@triton.jit(do_not_specialize=("samples",))
def demodulate_kernel(
    weight: tl.tensor,
    scale: tl.tensor,
    energy: tl.tensor,
    factors: tl.tensor,
    samples: tl.tensor,
    EPS: tl.constexpr,
    FILTERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """A program takes one filter for a block of samples."""
    program = tl.program_id(0).to(tl.int64)
    row, sample = program % FILTERS, program // FILTERS * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS,), tl.float32)
    for start in range(0, CHANNELS, LANES):
        channel, own = start + tl.arange(0, LANES), tl.zeros((LANES,), tl.float32)
        for first in range(0, TAPS, TAP_LANES):
            offsets, live = taps_of(row, channel, first, CHANNELS, TAPS)
            taps = tl.load(weight + offsets, mask=live, other=0.0)
            own += tl.sum(taps * taps, 1)
        is_first = (channel < CHANNELS) & (program < FILTERS)
        tl.store(energy + row * CHANNELS + channel, own, mask=is_first)
        scales = tile_of(scale, sample, samples, channel, CHANNELS)
        total += tl.sum(scales * scales * own[None, :], 1)
    roots = tl.sqrt_rn(tl.where(sample < samples, total + EPS, 1.0))
    tl.store(factors + sample * FILTERS + row, 1.0 / roots, mask=sample < samples)


@triton.jit
def pulls(dy: tl.tensor, factors: tl.tensor, offsets: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Twice the gradients of the sums under the roots."""
    own = tl.load(factors + offsets, mask=live, other=0.0)
    return -tl.load(dy + offsets, mask=live, other=0.0) * (own * own * own)


@triton.jit(do_not_specialize=("samples",))
def demodulate_backward_kernel(
    dy: tl.tensor,
    factors: tl.tensor,
    energy: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    d_weight: tl.tensor,
    d_scale: tl.tensor,
    samples: tl.tensor,
    FILTERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """A program takes a block of one row's channels. The filters' rows come before the samples'."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(CHANNELS, LANES)
    row, channel = program // blocks, program % blocks * LANES + tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    if d_weight is not None:
        if row < FILTERS:
            for start in range(0, samples, ROWS):
                sample = (start + tl.arange(0, ROWS)).to(tl.int64)
                scales = tile_of(scale, sample, samples, channel, CHANNELS)
                pull = pulls(dy, factors, sample * FILTERS + row, sample < samples)
                total += tl.sum(pull[:, None] * scales * scales, 0)
            for first in range(0, TAPS, TAP_LANES):
                offsets, live = taps_of(row, channel, first, CHANNELS, TAPS)
                taps = tl.load(weight + offsets, mask=live, other=0.0)
                tl.store(d_weight + offsets, taps * total[:, None], mask=live)
        row -= FILTERS
    if d_scale is not None:  # noqa: SIM102  one condition is settled as it compiles
        if row >= 0:
            for start in range(0, FILTERS, ROWS):
                some = start + tl.arange(0, ROWS)
                pull = pulls(dy, factors, row * FILTERS + some, some < FILTERS)
                energies = tile_of(energy, some, FILTERS, channel, CHANNELS)
                total += tl.sum(pull[:, None] * energies, 0)
            places, exists = row * CHANNELS + channel, channel < CHANNELS
            own = tl.load(scale + places, mask=exists, other=0.0)
            tl.store(d_scale + places, own * total, mask=exists)


def demodulate(
    sizes: tuple[int, ...],
    weight: Tensor,
    scale: Tensor,
    eps: float,
    energy: Tensor,
    factors: Tensor,
) -> None:
    samples, filters, *_ = sizes
    programs = filters * ceil_div(samples, ROWS.value)
    launch(demodulate_kernel, programs, weight, scale, energy, factors, samples, eps, *sizes[1:])


def demodulate_backward(sizes: tuple[int, ...], *tensors: Tensor | None) -> None:
    """`tensors` are the kernel's."""
    (samples, filters, channels, _), (*_, d_weight, d_scale) = sizes, tensors
    rows = filters * (d_weight is not None) + samples * (d_scale is not None)
    launch(demodulate_backward_kernel, rows * ceil_div(channels, LANES.value), *tensors, *sizes)

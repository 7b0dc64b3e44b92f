"""Blur and resampling. A program takes outputs of one phase, so it multiplies no inserted zeros."""

import triton
import triton.language as tl
from torch import Tensor

from ....layout import blank_images, dense_images, image_size, is_channels_last
from ....plan.resampling import Resampling
from .epilogue import load_mask, sloped
from .indexing import SIZES, element_offsets, widen, within
from .launch import launch, needs_wide_offsets
from .tiles import ceil_div

TILE_VALUES, MOST_LANES = 2048, 64


@triton.jit
def first_tap_and_input(
    phase: tl.tensor, cell: tl.tensor, UP: tl.constexpr, DOWN: tl.constexpr, PAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Those that meet in output `cell * UP + phase`."""
    # Shifted to where no division sees a negative number.
    SHIFT: tl.constexpr = PAD if PAD > 0 else 0
    start = phase * DOWN + (SHIFT * UP - PAD)
    skipped = tl.cdiv(start, UP)
    return skipped * UP - start, cell * DOWN + skipped - SHIFT


@triton.jit
def source(
    index: tl.tensor, size: tl.tensor, REPLICATES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if REPLICATES:
        index = tl.minimum(tl.maximum(index, 0), size - 1)
    return index, within(index, size)


@triton.jit(do_not_specialize=SIZES)
def resample_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    slope: tl.tensor,
    batch: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    TAPS_H: tl.constexpr,
    UP_H: tl.constexpr,
    DOWN_H: tl.constexpr,
    PAD_H: tl.constexpr,
    TAPS_W: tl.constexpr,
    UP_W: tl.constexpr,
    DOWN_W: tl.constexpr,
    PAD_W: tl.constexpr,
    FLIPPED: tl.constexpr,
    REPLICATES: tl.constexpr,
    CHANNEL_STEP: tl.constexpr,
    ROW_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR_X: tl.constexpr,
    PLANAR_Y: tl.constexpr,
    CELLS: tl.constexpr,
    LANES: tl.constexpr,
    WIDE: tl.constexpr,
    MASK_PER_BYTE: tl.constexpr,
    SELECTS: tl.constexpr,
) -> None:
    # Neighbouring programs read the same pixels.
    PARTS: tl.constexpr = (CHANNELS + LANES - 1) // LANES
    program = tl.program_id(0)
    first = program % PARTS * LANES
    channel = first + tl.arange(0, LANES)[None, :]
    phase_w, phase_h = program // PARTS % UP_W, program // (PARTS * UP_W) % UP_H
    cell = widen(program // (PARTS * UP_W * UP_H), WIDE) * CELLS + tl.arange(0, CELLS)[:, None]
    cells_h, cells_w = tl.cdiv(out_h, UP_H), tl.cdiv(out_w, UP_W)
    sample, cell_h, cell_w = cell // cells_w // cells_h, cell // cells_w % cells_h, cell % cells_w
    out_y, out_z = cell_h * UP_H + phase_h, cell_w * UP_W + phase_w
    exists = (sample < batch) & (out_y < out_h) & (out_z < out_w)
    live = exists & (channel < CHANNELS)
    first_h, top = first_tap_and_input(phase_h, cell_h, UP_H, DOWN_H, PAD_H)
    first_w, left = first_tap_and_input(phase_w, cell_w, UP_W, DOWN_W, PAD_W)
    channel, in_pixels = widen(channel, WIDE), widen(in_h, WIDE) * in_w

    total = tl.zeros((CELLS, LANES), tl.float32)
    for a in range((TAPS_H + UP_H - 1) // UP_H):
        row, has_row = source(top + a, in_h, REPLICATES)
        for b in tl.static_range((TAPS_W + UP_W - 1) // UP_W):
            column, has_column = source(left + b, in_w, REPLICATES)
            tap_h, tap_w = first_h + a * UP_H, first_w + b * UP_W
            has_tap = (tap_h < TAPS_H) & (tap_w < TAPS_W)
            if FLIPPED:
                tap_h, tap_w = TAPS_H - 1 - tap_h, TAPS_W - 1 - tap_w
            tap = taps + tap_h * ROW_STEP + tap_w * COLUMN_STEP
            if CHANNEL_STEP == 0:
                weight = tl.load(tap, mask=has_tap, other=0.0)
            else:
                has_filter = has_tap & (channel < CHANNELS)
                weight = tl.load(tap + channel * CHANNEL_STEP, mask=has_filter, other=0.0)
            pixel = row * in_w + column
            offsets = element_offsets(sample, pixel, channel, in_pixels, CHANNELS, PLANAR_X)
            values = tl.load(x + offsets, mask=live & has_row & has_column & has_tap, other=0.0)
            total += weight.to(tl.float32) * values.to(tl.float32)
    pixel, pixels = out_y * out_w + out_z, widen(out_h, WIDE) * out_w
    if mask is not None:
        start = (sample * pixels + pixel) * CHANNELS
        on = load_mask(mask, start, exists, first, CHANNELS, LANES, MASK_PER_BYTE)
        total = sloped(total, on, slope, SELECTS)
    offsets = element_offsets(sample, pixel, channel, pixels, CHANNELS, PLANAR_Y)
    tl.store(y + offsets, total.to(y.dtype.element_ty), mask=live)


def resample(
    x: Tensor,
    taps: Tensor,
    step: Resampling,
    planar: bool,
    mask: Tensor | None = None,
    slope: float | None = None,
) -> Tensor:
    x, (batch, channels, *size) = dense_images(x), x.shape
    (rows, columns), (height, width) = step.axes, step.output_size(image_size(x))
    y = blank_images(x, (batch, channels, height, width), planar)
    planar_x = not is_channels_last(x)
    # A thread of a planar tile works out the address of each value, and has registers for fewer.
    lanes = min(triton.next_power_of_2(channels), 8 if planar_x else MOST_LANES)
    cells = min(256, TILE_VALUES // lanes // (2 if planar_x else 1))
    blocks = ceil_div(batch * ceil_div(height, rows.up) * ceil_div(width, columns.up), cells)
    launch(
        resample_kernel,
        blocks * rows.up * columns.up * ceil_div(channels, lanes),
        *(x, taps, y, mask, slope, batch, *size, height, width),
        *(*rows[:4], *columns[:4], step.flipped, step.replicates),
        *(taps.stride(0) * (len(taps) > 1), *taps.stride()[2:]),
        *(channels, planar_x, planar, cells, lanes, needs_wide_offsets(x, y)),
        *(0 if mask is None else y.numel() // mask.numel(), slope == 0),
        warps=8,
        registers=255,
    )
    return y

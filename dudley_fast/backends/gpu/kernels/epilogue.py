"""What follows a conv, applied to a tile while it is in registers:

    y = where(mask, 1, slope) * (conv + sample_scale * bias + addend) + late_addend

The mask is one kept earlier, or the sign of the sum. A slope of 0 selects as torch's ReLU does,
where a product could give NaN. Masks are uint8 and channels-last, with eight channels to a byte
where a group's channels allow. The same code also runs as a kernel of its own: after cuDNN's convs,
and for a gradient that enters a stack.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....layout import blank_images, channels_last, is_channels_last
from ....specs import Epilogue, Result
from .indexing import element_offsets, widen
from .launch import blank, launch, needs_wide_offsets
from .tiles import ceil_div

# Columns finished at a time. More would not fit beside the rest of a tile in 128 registers.
STRIP = tl.constexpr(32)


class Operands(NamedTuple):
    """The epilogue's run-time arguments. Each None removes its step from the compiled kernel."""

    out: Tensor
    bias: Tensor | None
    sample_scale: Tensor | None
    addend: Tensor | None
    slope: float | None
    mask: Tensor | None
    new_mask: Tensor | None
    moments: Tensor | None
    partner: Tensor | None
    planar_copy: Tensor | None
    kept_sum: Tensor | None
    late_addend: Tensor | None


class Style(NamedTuple):
    """A kernel's compile-time options."""

    planar_in: bool
    planar_out: bool
    planar_addend: bool
    tf32: bool
    wide: bool
    mask_per_byte: int
    selects: bool


@triton.jit
def is_on(z: tl.tensor, SELECTS: tl.constexpr) -> tl.tensor:
    """ReLU, which selects, counts NaN in."""
    return ~(z <= 0) if SELECTS else z > 0


@triton.jit
def sloped(values: tl.tensor, on: tl.tensor, slope: tl.tensor, SELECTS: tl.constexpr) -> tl.tensor:
    return tl.where(on, values, 0.0 if SELECTS else values * slope)


@triton.jit
def load_mask(
    mask: tl.tensor,
    row_start: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PER_BYTE: tl.constexpr,
) -> tl.tensor:
    if PER_BYTE == 8 and WIDTH % 8 == 0:
        byte = first // 8 + tl.arange(0, COLUMNS // 8)[None, :]
        packed = tl.load(mask + row_start // 8 + byte, mask=live & (byte < WIDTH // 8), other=0)
        bits = packed.to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :]
        bits = tl.reshape(bits, (row_start.shape[0], COLUMNS))
    else:
        column = first + tl.arange(0, COLUMNS)[None, :]
        index = row_start + column
        packed = tl.load(mask + index // PER_BYTE, mask=live & (column < WIDTH), other=0)
        bits = packed.to(tl.int32) >> (index % PER_BYTE).to(tl.int32)
    return (bits & 1) != 0


@triton.jit
def store_mask(
    mask: tl.tensor,
    on: tl.tensor,
    row_start: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = on.shape[1]
    if WIDTH % 8 == 0:
        bits = on.to(tl.int32) << (tl.arange(0, COLUMNS) % 8)[None, :]
        packed = tl.sum(tl.reshape(bits, (on.shape[0], COLUMNS // 8, 8)), axis=2)
        byte = first // 8 + tl.arange(0, COLUMNS // 8)[None, :]
        tl.store(mask + row_start // 8 + byte, packed.to(tl.uint8), mask=live & (byte < WIDTH // 8))
    else:
        column = first + tl.arange(0, COLUMNS)[None, :]
        tl.store(mask + row_start + column, on.to(tl.uint8), mask=live & (column < WIDTH))


@triton.jit
def finish_tile(
    acc: tl.tensor,
    E: tl.tensor,
    sample: tl.tensor,
    pixel: tl.tensor,
    live: tl.tensor,
    pixels: tl.tensor,
    group: tl.tensor,
    first: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Finish and store `acc`: the group's channels from `first`, at a column of pixels."""
    WIDTH: tl.constexpr = CHANNELS // GROUPS
    ACROSS: tl.constexpr = GROUPS * ((WIDTH + acc.shape[1] - 1) // acc.shape[1])
    LOADS: tl.constexpr = E.partner is not None or E.addend is not None or E.late_addend is not None
    strips = in_strips(acc, STRIP // 2 if LOADS else STRIP)
    for k in tl.static_range(len(strips)):
        start = first + k * strips[0].shape[1]
        finish_strip(
            strips[k], E, sample, pixel, live, pixels, group, start, CHANNELS, WIDTH, ACROSS, S
        )


@triton.jit
def in_strips(tile: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """Its columns, a few at a time. The tensor cores' layout splits so without moving a value."""
    if tile.shape[1] > COLUMNS:
        halves = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        strips = in_strips(left, COLUMNS) + in_strips(right, COLUMNS)
    else:
        strips = (tile,)
    return strips


@triton.jit
def pointers(
    images: tl.tensor,
    sample: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
) -> tl.tensor:
    start = element_offsets(sample, pixel, 0, pixels, CHANNELS, PLANAR)
    return images + start + channel[None, :] * (pixels if PLANAR else 1)


@triton.jit
def finish_strip(
    acc: tl.tensor,
    E: tl.tensor,
    sample: tl.tensor,
    pixel: tl.tensor,
    live: tl.tensor,
    pixels: tl.tensor,
    group: tl.tensor,
    first: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACROSS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = acc.shape[1]
    column = first + tl.arange(0, COLUMNS)
    channel = group * WIDTH + column
    inside = live & (column < WIDTH)[None, :]
    row_start = (sample * pixels + pixel) * CHANNELS + group * WIDTH

    if E.bias is not None:
        bias = tl.load(E.bias + channel, mask=column < WIDTH, other=0.0).to(tl.float32)[None, :]
        if E.sample_scale is not None:
            bias *= tl.load(E.sample_scale + sample, mask=live, other=0.0).to(tl.float32)
        acc += bias
    if E.addend is not None:
        addend = pointers(E.addend, sample, pixel, channel, pixels, CHANNELS, S.planar_addend)
        acc += tl.load(addend, mask=inside, other=0.0).to(tl.float32)
    if E.kept_sum is not None:
        kept = E.kept_sum + row_start + column[None, :]
        tl.store(kept, acc.to(E.kept_sum.dtype.element_ty), mask=inside)
    if E.slope is not None:
        if E.mask is not None:
            on = load_mask(E.mask, row_start, live, first, WIDTH, COLUMNS, S.mask_per_byte)
        else:
            on = is_on(acc, S.selects)
        if E.new_mask is not None:
            store_mask(E.new_mask, on, row_start, live, first, WIDTH)
        if E.partner is None:
            acc = sloped(acc, on, E.slope, S.selects)
    if E.late_addend is not None:
        late = tl.load(E.late_addend + row_start + column[None, :], mask=inside, other=0.0)
        acc += late.to(tl.float32)

    if E.moments is not None:
        acc = tl.where(live, acc, 0.0)
    values = acc.to(E.out.dtype.element_ty)
    out = pointers(E.out, sample, pixel, channel, pixels, CHANNELS, S.planar_out)
    tl.store(out, values, mask=inside)
    if E.planar_copy is not None:
        copy = pointers(E.planar_copy, sample, pixel, channel, pixels, CHANNELS, True)
        tl.store(copy, values, mask=inside)

    if E.moments is not None:
        stored = values.to(tl.float32)
        if E.partner is not None and E.slope is not None:
            stored = sloped(stored, on, E.slope, S.selects)
        total = tl.sum(stored, axis=0)
        if E.partner is not None:
            partner = tl.load(E.partner + row_start + column[None, :], mask=inside, other=0.0)
            products = tl.sum(stored * partner.to(tl.float32), axis=0).to(tl.float64)
        else:
            # Squares about the tile's mean, so that a large mean does not drown the variance.
            counted = live.to(tl.float32)
            share = 1.0 / tl.maximum(tl.sum(counted), 1.0).to(tl.float64)
            spread = stored - counted * (total * share.to(tl.float32))[None, :]
            products = total.to(tl.float64) * total.to(tl.float64) * share
            products += tl.sum(spread * spread, axis=0).to(tl.float64)
        part = widen(tl.program_id(0), S.wide) // ACROSS
        sums = E.moments + part * CHANNELS + channel
        tl.store(sums, total.to(tl.float64), mask=column < WIDTH)
        sums += widen(tl.num_programs(0), S.wide) // ACROSS * CHANNELS
        tl.store(sums, products, mask=column < WIDTH)


@triton.jit
def locate_tile(
    CHANNELS: tl.constexpr, GROUPS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row tile, group and first column. Neighbours share rows, and so the L2."""
    PER_GROUP: tl.constexpr = (CHANNELS // GROUPS + COLUMNS - 1) // COLUMNS
    program = widen(tl.program_id(0), WIDE)
    strip = program // PER_GROUP
    return strip // GROUPS, strip % GROUPS, program % PER_GROUP * COLUMNS


@triton.jit(do_not_specialize=("batch", "pixels"))
def epilogue_kernel(
    source: tl.tensor,
    E: tl.tensor,
    batch: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = CHANNELS // GROUPS
    row_tile, group, first = locate_tile(CHANNELS, GROUPS, COLUMNS, S.wide)
    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    sample, pixel = row // pixels, row % pixels
    live = sample < batch
    column = first + tl.arange(0, COLUMNS)[None, :]
    offsets = element_offsets(sample, pixel, group * WIDTH + column, pixels, CHANNELS, S.planar_in)
    acc = tl.load(source + offsets, mask=live & (column < WIDTH), other=0.0).to(tl.float32)
    finish_tile(acc, E, sample, pixel, live, pixels, group, first, CHANNELS, GROUPS, S)


def in_either_format(images: Tensor) -> Tensor:
    return images if images.is_contiguous() else channels_last(images)


def allocate(
    source: Tensor,
    shape: tuple[int, int, int, int],
    groups: int,
    row_tiles: int,
    epilogue: Epilogue,
) -> Operands:
    """The outputs of a kernel whose result has `shape`, with the epilogue's inputs."""
    batch, channels, height, width = shape
    new_mask = moments = None
    if epilogue.keep_mask and epilogue.slope is not None:
        mask_bytes = channels // 8 if channels // groups % 8 == 0 else channels
        new_mask = blank(source, (batch, height, width, mask_bytes), torch.uint8)
    if epilogue.moments:
        moments = blank(source, (2, row_tiles, channels), torch.float64)
    return Operands(
        blank_images(source, shape, epilogue.planar),
        None if epilogue.bias is None else epilogue.bias.contiguous(),
        epilogue.sample_scale,
        None if epilogue.addend is None else in_either_format(epilogue.addend),
        epilogue.slope,
        epilogue.mask,
        new_mask,
        moments,
        epilogue.partner,
        blank_images(source, shape, planar=True) if epilogue.planar_copy else None,
        blank_images(source, shape, planar=False) if epilogue.keep_sum else None,
        None if epilogue.late_addend is None else channels_last(epilogue.late_addend),
    )


def style_of(operands: Operands, source: Tensor, *others: Tensor, tf32: bool = False) -> Style:
    out, mask = operands.out, operands.mask
    return Style(
        planar_in=not is_channels_last(source),
        planar_out=not is_channels_last(out),
        planar_addend=not (operands.addend is None or is_channels_last(operands.addend)),
        tf32=tf32,
        wide=needs_wide_offsets(out, source, *others),
        mask_per_byte=0 if mask is None else out.numel() // mask.numel(),
        selects=operands.slope == 0,
    )


def result_of(operands: Operands) -> Result:
    return Result(
        operands.out, operands.new_mask, operands.moments, operands.planar_copy, operands.kept_sum
    )


def apply_epilogue(source: Tensor, epilogue: Epilogue, groups: int = 1) -> Result:
    source = in_either_format(source)
    batch, channels, height, width = source.shape
    columns = min(64, max(8, triton.next_power_of_2(channels // groups)))
    rows = 2048 // columns
    row_tiles = ceil_div(batch * height * width, rows)
    operands = allocate(source, (batch, channels, height, width), groups, row_tiles, epilogue)
    launch(
        epilogue_kernel,
        row_tiles * groups * ceil_div(channels // groups, columns),
        *(source, operands, batch, height * width),
        *(channels, groups, rows, columns, style_of(operands, source)),
        registers=255,  # or ptxas spills to stay at 64
    )
    return result_of(operands)

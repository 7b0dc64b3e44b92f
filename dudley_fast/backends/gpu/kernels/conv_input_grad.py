"""The conv's input gradient, which is also the transposed conv:

    dx[pixel, c] = epilogue(sum over (tap, o) of dy[(pixel + pad - tap * dilation) / stride, o]
                                                 w[o, tap, c])

Only taps for which the division is exact count. Pixels with the same remainder modulo the stride
(a phase) share those taps, so each phase is a dense implicit GEMM and no zeros are multiplied.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ....layout import channels_last, image_size
from ....plan.geometry import Geometry, Size
from ....specs import Epilogue, Result
from .epilogue import allocate, finish_tile, locate_tile, result_of, style_of
from .filters import Filters
from .indexing import SIZES, split_index, taps_and_channels, widen, within
from .launch import arithmetic, launch, tile_options
from .products import accumulate, end_product, start_product
from .tiles import Product, Tile, ceil_div, tile_count


@triton.jit
def phase_taps(
    phase: tl.tensor,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PAD: tl.constexpr,
    DILATION: tl.constexpr,
    GAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """On one axis, a phase's first tap, its number of taps, and the first tap's shift in dy."""
    first = tl.full((), KERNEL, tl.int32)
    for tap in tl.static_range(GAP if GAP < KERNEL else KERNEL):
        first = tl.where((phase + PAD - tap * DILATION) % STRIDE == 0, tap, first)
    return first, (KERNEL - first + GAP - 1) // GAP, (phase + PAD - first * DILATION) // STRIDE


@triton.jit
def split_taps(
    tap: tl.tensor, taps_w: tl.tensor, KERNEL: tl.constexpr, GAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """divmod(tap, taps_w) by constants: a phase's rows have one of two lengths."""
    MOST: tl.constexpr = (KERNEL + GAP - 1) // GAP
    row, column = split_index(tap, MOST)
    if KERNEL % GAP != 0 and MOST > 1:
        short_row, short_column = split_index(tap, MOST - 1)
        row = tl.where(taps_w == MOST, row, short_row)
        column = tl.where(taps_w == MOST, column, short_column)
    return row, column


@triton.jit(do_not_specialize=SIZES)
def conv_input_grad_kernel(
    dy: tl.tensor,
    weight: tl.tensor,
    E: tl.tensor,
    batch: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    GAP_H: tl.constexpr,
    GAP_W: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    G: tl.constexpr,
    T: tl.constexpr,
    S: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = G.in_channels // G.groups
    OUTPUTS: tl.constexpr = G.out_channels // G.groups
    LENGTH: tl.constexpr = G.kernel_h * G.kernel_w * INPUTS
    PHASES: tl.constexpr = G.stride_h * G.stride_w
    in_h, in_w = widen(in_h, S.wide), widen(in_w, S.wide)
    out_h, out_w = widen(out_h, S.wide), widen(out_w, S.wide)
    strip, group, first = locate_tile(G.in_channels, G.groups, T.columns, S.wide)
    phase = (strip % PHASES).to(tl.int32)
    phase_h, phase_w = phase // G.stride_w, phase % G.stride_w
    tap_h, taps_h, shift_h = phase_taps(
        phase_h, G.kernel_h, G.stride_h, G.pad_h, G.dilation_h, GAP_H
    )
    tap_w, taps_w, shift_w = phase_taps(
        phase_w, G.kernel_w, G.stride_w, G.pad_w, G.dilation_w, GAP_W
    )
    taps = taps_h * taps_w

    grid_h, grid_w = tl.cdiv(in_h, G.stride_h), tl.cdiv(in_w, G.stride_w)
    row = strip // PHASES * T.rows + tl.arange(0, T.rows)[:, None]
    line = row // grid_w
    sample, cell_h, cell_w = line // grid_h, line % grid_h, row % grid_w
    # Rows past the batch's end start above the image, which masks them with no further test.
    top, left = tl.where(sample < batch, cell_h + shift_h, -1), cell_w + shift_w
    corner = ((sample * out_h + top) * out_w + left) * G.out_channels + group * OUTPUTS
    column = first + tl.arange(0, T.columns)[None, :]
    first_position = (tap_h * G.kernel_w + tap_w) * INPUTS + column
    filters = weight + group * OUTPUTS * LENGTH + first_position * (OUTPUTS if TRANSPOSED else 1)

    acc, across, down = start_product(T.rows, T.columns, T.depth, T.slices)
    for step in range(tl.cdiv(taps * OUTPUTS, T.depth)):
        tap, o = taps_and_channels(step, across, OUTPUTS, T.depth)
        i, j = split_taps(tap, taps_w, G.kernel_w, GAP_W)
        up, back = (
            i * (GAP_H * G.dilation_h // G.stride_h),
            j * (GAP_W * G.dilation_w // G.stride_w),
        )
        inside = within(top - up, out_h) & within(left - back, out_w)
        if OUTPUTS % T.depth != 0:
            inside &= tap < taps
        onward = o - (up * out_w + back) * G.out_channels
        grads = tl.load(dy + (corner + onward), mask=inside, other=0.0)

        tap, o = taps_and_channels(step, down, OUTPUTS, T.depth)
        i, j = split_taps(tap, taps_w, G.kernel_w, GAP_W)
        position = widen((i * (GAP_H * G.kernel_w) + j * GAP_W) * INPUTS, S.wide)
        offsets = position * OUTPUTS + o if TRANSPOSED else widen(o, S.wide) * LENGTH + position
        inside = (column < INPUTS) | (INPUTS % T.columns == 0)
        if OUTPUTS % T.depth != 0:
            inside &= tap < taps
        acc = accumulate(grads, tl.load(filters + offsets, mask=inside, other=0.0), acc, S.tf32)

    acc = end_product(acc, 1 if S.tf32 else 0)
    y, z = cell_h * G.stride_h + phase_h, cell_w * G.stride_w + phase_w
    live = (sample < batch) & (y < in_h) & (z < in_w)
    finish_tile(
        acc, E, sample, y * in_w + z, live, in_h * in_w, group, first, G.in_channels, G.groups, S
    )


def tap_gaps(geometry: Geometry) -> Size:
    """The distance between the taps of one phase."""
    return (
        geometry.stride_h // math.gcd(geometry.stride_h, geometry.dilation_h),
        geometry.stride_w // math.gcd(geometry.stride_w, geometry.dilation_w),
    )


def input_grad_product(dy: Tensor, geometry: Geometry, size: Size) -> Product:
    gap_h, gap_w = tap_gaps(geometry)
    taps = ceil_div(geometry.kernel_h, gap_h) * ceil_div(geometry.kernel_w, gap_w)
    return Product(
        dy.shape[0] * ceil_div(size[0], geometry.stride_h) * ceil_div(size[1], geometry.stride_w),
        geometry.group_inputs,
        taps * geometry.group_outputs,
        geometry.groups * geometry.stride_h * geometry.stride_w,
        arithmetic(dy.dtype, geometry),
    )


def conv_input_grad(
    dy: Tensor, filters: Filters, geometry: Geometry, size: Size, epilogue: Epilogue, tile: Tile
) -> Result:
    dy = channels_last(dy)
    product = input_grad_product(dy, geometry, size)
    batch = dy.shape[0]
    row_tiles = ceil_div(product.rows, tile.rows) * geometry.stride_h * geometry.stride_w
    shape = (batch, geometry.in_channels, *size)
    operands = allocate(dy, shape, geometry.groups, row_tiles, epilogue)
    weight = filters.weight if filters.transposed is None else filters.transposed
    style = style_of(operands, dy, weight, tf32=product.arithmetic == "tf32")
    launch(
        conv_input_grad_kernel,
        tile_count(product, tile),
        *(dy, weight, operands, batch, *size, *image_size(dy)),
        *(*tap_gaps(geometry), filters.transposed is not None, geometry, tile, style),
        **tile_options(tile, geometry, style.wide, dy.device),
    )
    return result_of(operands)

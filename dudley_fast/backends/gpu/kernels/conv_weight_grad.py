"""The conv's weight and bias gradients:

    dw[o, tap, c] = sum over pixels of dy[pixel, o] x[pixel * stride + tap * dilation - pad, c]
    db[o]         = sum over pixels of dy[pixel, o] sample_scale[sample of pixel]

The pixels are split between programs, and each writes float32 partial sums of its own. They are
added later in a fixed order: with no atomics, results repeat bit for bit. A second x and dy
have the later splits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....layout import channels_last, image_size, is_channels_last, laid_out
from ....plan.geometry import Geometry
from ....specs import Pair, PartialGrads
from .epilogue import locate_tile
from .indexing import SIZES, divided, divisor, load_patches, widen
from .launch import arithmetic, blank, launch, needs_wide_offsets, readable, tile_options
from .products import accumulate, end_product, start_product
from .tiles import FULL_GRID, Product, Tile, ceil_div, programs_per_split, split_length

DIVISORS = ("negated_h", "factor_h", "shift_h", "negated_w", "factor_w", "shift_w")


@triton.jit
def sum_bias_split(
    dy: tl.tensor,
    sample_scale: tl.tensor,
    partials: tl.tensor,
    split: tl.tensor,
    length: tl.tensor,
    rows: tl.tensor,
    pixels: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sums = tl.zeros((ROWS, channel.shape[0]), tl.float32)
    for step in range(tl.cdiv(tl.minimum(length, rows - split * length), ROWS)):
        row = split * length + step * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & wanted[None, :]
        grads = tl.load(dy + row * CHANNELS + channel[None, :], mask=inside, other=0.0)
        grads = grads.to(tl.float32)
        if sample_scale is not None:
            grads *= tl.load(sample_scale + row // pixels, mask=row < rows, other=0.0).to(
                tl.float32
            )
        sums += grads
    tl.store(partials + split * CHANNELS + channel, tl.sum(sums, axis=0), mask=wanted)


@triton.jit(do_not_specialize=(*SIZES, "length", "splits", *DIVISORS))
def conv_weight_grad_kernel(
    x: tl.tensor,
    dy: tl.tensor,
    second_x: tl.tensor,
    second_dy: tl.tensor,
    sample_scale: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    batch: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    length: tl.tensor,
    splits: tl.tensor,
    negated_h: tl.tensor,
    factor_h: tl.tensor,
    shift_h: tl.tensor,
    negated_w: tl.tensor,
    factor_w: tl.tensor,
    shift_w: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
    PLANAR: tl.constexpr,
    TF32: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = G.out_channels // G.groups
    LENGTH: tl.constexpr = G.kernel_h * G.kernel_w * (G.in_channels // G.groups)
    FILTER_TILES: tl.constexpr = (LENGTH + T.rows - 1) // T.rows
    # The bias has programs of its own, which keeps its sums out of the tensor cores' loop.
    JOBS: tl.constexpr = FILTER_TILES + (0 if bias_partials is None else 1)
    in_h, in_w, out_h = widen(in_h, WIDE), widen(in_w, WIDE), widen(out_h, WIDE)
    strip, group, first = locate_tile(G.out_channels, G.groups, T.columns, WIDE)
    part, job = strip // JOBS, strip % JOBS
    split, is_first = part, part < splits
    if second_x is not None:
        split = tl.where(is_first, part, part - splits)
        x, dy = tl.where(is_first, x, second_x), tl.where(is_first, dy, second_dy)
    column = first + tl.arange(0, T.columns)
    channel = group * WIDTH + column
    pixels = out_h * out_w
    rows = batch * pixels

    if job < FILTER_TILES:
        acc, _, down = start_product(T.rows, T.columns, T.depth, 1)
        lanes = tl.arange(0, T.rows)[None, :]
        wanted = (column < WIDTH)[None, :] | (WIDTH % T.columns == 0)
        grads = dy + (split * length + down) * G.out_channels + channel[None, :]
        begin = split * length
        end = tl.minimum(begin + length, rows)
        for step in range(tl.cdiv(end - begin, T.depth)):  # from 0, which spares uniform registers
            start = begin + step * T.depth
            live = start + down < end
            line, z = divided(start + down, negated_w, factor_w, shift_w)
            sample, y = divided(line, negated_h, factor_h, shift_h)
            patches = load_patches(
                x, sample, y, z, live, job, lanes, group, in_h, in_w, G, T.rows, PLANAR
            )
            deltas = tl.load(grads, mask=live & wanted, other=0.0)
            acc = accumulate(tl.trans(patches), deltas, acc, TF32)
            grads += T.depth * G.out_channels
        acc = end_product(acc, 2 if TF32 else 0)
        position = job * T.rows + tl.arange(0, T.rows)[:, None]
        filters = weight_partials + (part * G.out_channels + channel[None, :]) * LENGTH
        tl.store(filters + position, acc, mask=(position < LENGTH) & (column < WIDTH)[None, :])
    elif bias_partials is not None:
        sum_bias_split(
            dy,
            sample_scale,
            bias_partials,
            split,
            length,
            tl.where(is_first, rows, 0),
            pixels,
            channel,
            (column < WIDTH) & is_first,
            G.out_channels,
            T.depth,
        )


@triton.jit(do_not_specialize=("rows", "pixels", "length"))
def bias_grad_kernel(
    dy: tl.tensor,
    sample_scale: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    pixels: tl.tensor,
    length: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    split, _, first = locate_tile(CHANNELS, 1, BLOCK, WIDE)
    channel = first + tl.arange(0, BLOCK)
    wanted = channel < CHANNELS
    sum_bias_split(
        dy, sample_scale, partials, split, length, rows, pixels, channel, wanted, CHANNELS, BLOCK
    )


def weight_grad_product(dy: Tensor, geometry: Geometry) -> Product:
    return Product(
        geometry.filter_length,
        geometry.group_outputs,
        dy.numel() // geometry.out_channels,
        geometry.groups,
        arithmetic(dy.dtype, geometry),
    )


def conv_weight_grad(
    x: Tensor,
    dy: Tensor,
    geometry: Geometry,
    with_bias: bool,
    sample_scale: Tensor | None,
    also: Pair | None,
    tile: Tile,
) -> PartialGrads:
    x, dy, pairs = readable(x), channels_last(dy), 1 if also is None else 2
    planar, product = not is_channels_last(x), weight_grad_product(dy, geometry)
    second = (None, None) if also is None else (laid_out(also[0], planar), channels_last(also[1]))
    length = split_length(product, tile, with_bias, pairs)
    splits = ceil_div(product.depth, length)
    shape = (pairs * splits, geometry.out_channels, *geometry.kernel, geometry.group_inputs)
    weight = blank(x, shape, torch.float32).movedim(4, 2)
    bias = blank(x, (splits, geometry.out_channels), torch.float32) if with_bias else None
    wide = needs_wide_offsets(x, dy, weight)
    launch(
        conv_weight_grad_kernel,
        pairs * splits * programs_per_split(product, tile, with_bias),
        *(x, dy, *second, sample_scale if with_bias else None, weight, bias),
        *(x.shape[0], *image_size(x), *image_size(dy), length, splits),
        *(*divisor(dy.shape[2]), *divisor(dy.shape[3]), geometry, tile),
        *(planar, product.arithmetic == "tf32", wide),
        **tile_options(tile, geometry, wide, x.device),
    )
    return PartialGrads(weight, bias)


def bias_grad(dy: Tensor, sample_scale: Tensor | None) -> Tensor:
    """The bias gradient's partial sums alone, to go beside cuDNN's weight gradient."""
    block = 32
    dy = channels_last(dy)
    batch, channels, height, width = dy.shape
    rows, column_tiles = batch * height * width, ceil_div(channels, block)
    length = block * max(8, ceil_div(rows * column_tiles, block * 8 * FULL_GRID))
    partials = blank(dy, (ceil_div(rows, length), channels), torch.float32)
    launch(
        bias_grad_kernel,
        len(partials) * column_tiles,
        *(dy, sample_scale, partials, rows, height * width, length),
        *(channels, block, needs_wide_offsets(dy)),
    )
    return partials

"""The forward conv, as an implicit GEMM:

    y[pixel, o] = epilogue(sum over (tap, c) of x[pixel * stride + tap * dilation - pad, c]
                                                w[o, tap, c])

The im2col matrix is never stored: each tile of it is gathered as the reduction goes.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..geometry import Geometry
from ..layout import image_size
from ..specs import Epilogue, Filters, Result
from .epilogue import allocate, finish_tile, locate_tile, result_of, style_of
from .indexing import SIZES, accumulate, load_patches, widen, zero_tile
from .launch import arithmetic, launch, readable
from .tiles import Product, Tile, ceil_div, tile_count


@triton.jit(do_not_specialize=SIZES)
def conv_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    E: tl.tensor,
    batch: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
    S: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = G.out_channels // G.groups
    LENGTH: tl.constexpr = G.kernel_h * G.kernel_w * (G.in_channels // G.groups)
    in_h, out_h = widen(in_h, S.wide), widen(out_h, S.wide)
    row_tile, group, first = locate_tile(G.out_channels, G.groups, T.columns, S.wide)
    row = row_tile * T.rows + tl.arange(0, T.rows)
    column = first + tl.arange(0, T.columns)[None, :]
    filters = weight + (group * WIDTH + column) * LENGTH

    acc = zero_tile(T.rows, T.columns)
    for step in range((LENGTH + T.depth - 1) // T.depth):
        patches = load_patches(
            x, row, step, group, batch, in_h, in_w, out_h, out_w, G, T.depth, S.planar_in
        )
        position = step * T.depth + tl.arange(0, T.depth)[:, None]
        w = tl.load(filters + position, mask=(position < LENGTH) & (column < WIDTH), other=0.0)
        acc = accumulate(patches, w, acc, S.tf32)

    pixels = out_h * out_w
    sample, pixel = (row // pixels)[:, None], (row % pixels)[:, None]
    finish_tile(
        acc, E, sample, pixel, sample < batch, pixels, group, first, G.out_channels, G.groups, S
    )


def forward_product(x: Tensor, geometry: Geometry) -> Product:
    out_h, out_w = geometry.output_size(image_size(x))
    return Product(
        x.shape[0] * out_h * out_w,
        geometry.group_outputs,
        geometry.filter_length,
        geometry.groups,
        arithmetic(x.dtype, geometry),
    )


def conv_forward(
    x: Tensor, filters: Filters, geometry: Geometry, epilogue: Epilogue, tile: Tile
) -> Result:
    x = readable(x)
    product = forward_product(x, geometry)
    batch, size = x.shape[0], image_size(x)
    out_size = geometry.output_size(size)
    shape = (batch, geometry.out_channels, *out_size)
    operands = allocate(x, shape, geometry.groups, ceil_div(product.rows, tile.rows), epilogue)
    style = style_of(operands, x, filters.weight, tf32=product.arithmetic == "tf32")
    launch(
        conv_forward_kernel,
        tile_count(product, tile),
        *(x, filters.weight, operands, batch, *size, *out_size, geometry, tile, style),
        warps=tile.warps,
        stages=tile.stages,
    )
    return result_of(operands)

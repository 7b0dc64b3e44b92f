"""The forward conv, as an implicit GEMM:

    y[pixel, o] = epilogue(sum over (tap, c) of x[pixel * stride + tap * dilation - pad, c]
                                                w[o, tap, c])

The im2col matrix is never stored: each tile of it is gathered as the reduction goes.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....layout import image_size
from ....plan.geometry import Geometry
from ....specs import Epilogue, Result
from .epilogue import allocate, finish_tile, locate_tile, result_of, style_of
from .filters import Filters
from .indexing import SIZES, load_patches, widen
from .launch import arithmetic, launch, readable, tile_options
from .products import accumulate, end_product, start_product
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
    in_h, in_w = widen(in_h, S.wide), widen(in_w, S.wide)
    out_h, out_w = widen(out_h, S.wide), widen(out_w, S.wide)
    row_tile, group, first = locate_tile(G.out_channels, G.groups, T.columns, S.wide)
    pixels = out_h * out_w
    row = row_tile * T.rows + tl.arange(0, T.rows)[:, None]
    # Rows and columns past the end repeat the last, so that the loop need not mask them.
    read = tl.minimum(row, batch * pixels - 1)
    line = read // out_w
    sample, y, z = line // out_h, line % out_h, read % out_w
    column = tl.minimum(first + tl.arange(0, T.columns)[None, :], WIDTH - 1)
    filters = weight + (group * WIDTH + column) * LENGTH

    acc, across, down = start_product(T.rows, T.columns, T.depth, T.slices)
    for step in range((LENGTH + T.depth - 1) // T.depth):
        patches = load_patches(
            x, sample, y, z, True, step, across, group, in_h, in_w, G, T.depth, S.planar_in
        )
        position = step * T.depth + down
        w = tl.load(
            filters + position, mask=(position < LENGTH) | (LENGTH % T.depth == 0), other=0.0
        )
        acc = accumulate(patches, w, acc, S.tf32)

    acc = end_product(acc, 1 if S.tf32 else 0)
    live = row < batch * pixels
    finish_tile(
        acc, E, row // pixels, row % pixels, live, pixels, group, first, G.out_channels, G.groups, S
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
        **tile_options(tile, geometry, style.wide, x.device),
    )
    return result_of(operands)

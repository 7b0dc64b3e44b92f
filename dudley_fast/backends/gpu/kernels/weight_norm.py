"""Weight norm, one program a filter:

    forward     w  = g v / |v|                       cast, and repacked for the convs
    backward    dg = dw . v / |v|
                dv = g / |v| (dw - dg v / |v|)       where dw is the sum of its partials

Without `g`, w = gain v and dv = gain dw.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from ....specs import Layer, LayerGrads, PartialGrads
from .filters import Filters
from .launch import launch
from .products import round_to_tf32

# The smallest normal float32. A filter whose squares sum to less is a zero filter.
TINY = tl.constexpr(1.1754943508222875e-38)


@triton.jit
def stored_position(
    position: tl.tensor, WIDTH: tl.constexpr, LENGTH: tl.constexpr, PLANAR: tl.constexpr
) -> tl.tensor:
    """Where `v` keeps the value at a channels-last position of a filter."""
    if PLANAR:
        position = position % WIDTH * (LENGTH // WIDTH) + position // WIDTH
    return position


@triton.jit
def filter_norm(v: tl.tensor, LENGTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, LENGTH, BLOCK):
        position = start + tl.arange(0, BLOCK)
        values = tl.load(v + position, mask=position < LENGTH, other=0.0).to(tl.float32)
        squares += values * values
    total = tl.sum(squares)
    return tl.sqrt_rn(tl.where(total < TINY, 1.0, total))


@triton.jit
def weight_norm_kernel(
    v: tl.tensor,
    g: tl.tensor,
    weight: tl.tensor,
    transposed: tl.tensor,
    bias: tl.tensor,
    bias_copy: tl.tensor,
    scale: tl.tensor,
    bias_gain: tl.tensor,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    GROUP_FILTERS: tl.constexpr,
    PLANAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    o = tl.program_id(0).to(tl.int64)
    v += o * LENGTH
    if bias is not None:
        tl.store(
            bias_copy + o, (tl.load(bias + o).to(tl.float32) * bias_gain).to(bias.dtype.element_ty)
        )
    if g is not None:
        scale = tl.div_rn(tl.load(g + o).to(tl.float32), filter_norm(v, LENGTH, BLOCK))
    for start in range(0, LENGTH, BLOCK):
        position = start + tl.arange(0, BLOCK)
        inside = position < LENGTH
        source = v + stored_position(position, WIDTH, LENGTH, PLANAR)
        values = tl.load(source, mask=inside, other=0.0).to(tl.float32) * scale
        if transposed is not None:
            values = round_to_tf32(values)
            column = (o // GROUP_FILTERS * LENGTH + position) * GROUP_FILTERS + o % GROUP_FILTERS
            tl.store(transposed + column, values, mask=inside)
        tl.store(weight + o * LENGTH + position, values.to(weight.dtype.element_ty), mask=inside)


@triton.jit
def sum_splits(
    partials: tl.tensor,
    position: tl.tensor,
    splits: tl.tensor,
    LENGTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """One filter's gradient at `position`. `partials` points at the filter in the first split."""
    step = tl.num_programs(0).to(tl.int64) * LENGTH
    sums = tl.zeros((AT_ONCE, position.shape[0]), tl.float32)
    for first in range(0, splits, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)[:, None]
        inside = (split < splits) & (position < LENGTH)[None, :]
        values = tl.load(partials + split * step + position[None, :], mask=inside, other=0.0)
        sums += values.to(tl.float32)
    return tl.sum(sums, axis=0)


@triton.jit(do_not_specialize=("splits", "bias_splits"))
def weight_norm_backward_kernel(
    v: tl.tensor,
    g: tl.tensor,
    partials: tl.tensor,
    bias_partials: tl.tensor,
    d_v: tl.tensor,
    d_g: tl.tensor,
    d_bias: tl.tensor,
    splits: tl.tensor,
    bias_splits: tl.tensor,
    scale: tl.tensor,
    bias_gain: tl.tensor,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    PLANAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    AT_ONCE: tl.constexpr = 2048 // BLOCK
    o = tl.program_id(0).to(tl.int64)
    v += o * LENGTH
    partials += o * LENGTH
    if d_bias is not None:
        total = tl.sum(sum_splits(bias_partials + o, tl.arange(0, 1), bias_splits, 1, 128))
        tl.store(d_bias + o, (total * bias_gain).to(d_bias.dtype.element_ty))
    if g is not None:
        norm = filter_norm(v, LENGTH, BLOCK)
        products = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, LENGTH, BLOCK):
            position = start + tl.arange(0, BLOCK)
            source = v + stored_position(position, WIDTH, LENGTH, PLANAR)
            values = tl.load(source, mask=position < LENGTH, other=0.0).to(tl.float32)
            products += values * sum_splits(partials, position, splits, LENGTH, AT_ONCE)
        along = tl.div_rn(tl.sum(products), norm)
        tl.store(d_g + o, along.to(d_g.dtype.element_ty))
        scale = tl.div_rn(tl.load(g + o).to(tl.float32), norm)
        along = tl.div_rn(along, norm)
    for start in range(0, LENGTH, BLOCK):
        position = start + tl.arange(0, BLOCK)
        stored = stored_position(position, WIDTH, LENGTH, PLANAR)
        grads = sum_splits(partials, position, splits, LENGTH, AT_ONCE)
        if g is not None:
            values = tl.load(v + stored, mask=position < LENGTH, other=0.0).to(tl.float32)
            grads -= along * values
        grads *= scale
        tl.store(d_v + o * LENGTH + stored, grads.to(d_v.dtype.element_ty), mask=position < LENGTH)


def block_for(length: int) -> int:
    return int(min(512, max(32, triton.next_power_of_2(length))))


def fill_filters(layers: Sequence[Layer], filters: Sequence[Filters]) -> None:
    for (shape, _, v, g, bias, gains), blanks in zip(layers, filters, strict=True):
        launch(
            weight_norm_kernel,
            shape.out_channels,
            *(v, g, blanks.weight, blanks.transposed, bias, blanks.bias, *map(float, gains)),
            *(shape.group_inputs, shape.filter_length, shape.group_outputs),
            *(v.is_contiguous(), block_for(shape.filter_length)),
        )


def fill_grads(
    layers: Sequence[Layer], partials: Sequence[PartialGrads], grads: Sequence[LayerGrads]
) -> None:
    for layer, (weight, bias), blanks in zip(layers, partials, grads, strict=True):
        shape, _, v, g, _, gains = layer
        launch(
            weight_norm_backward_kernel,
            shape.out_channels,
            *(v, g, weight, bias, *blanks, len(weight), 0 if bias is None else len(bias)),
            *(*map(float, gains), shape.group_inputs, shape.filter_length),
            *(v.is_contiguous(), block_for(shape.filter_length)),
        )

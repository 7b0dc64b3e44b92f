"""The sums that a normalisation's passes need, by set and channel, in float64:

    forward     x, x x
    backward    d, d x                      as a conv's epilogue gives them, with x as the partner
    tangent     d, d x, u, u (x - mean), d u

They come in parts, from a conv or from `norm_sums_kernel`, and each program adds up those of its
own channels. Where a set is small there are no parts, and the program sums the set itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .epilogue import load_mask, locate_tile, sloped

ROWS, COLUMNS = tl.constexpr(128), tl.constexpr(16)
COUNTS = ("rows", "parts", "sweeps")
MEAN, SCALE, WEIGHT, UNBIASED_VARIANCE, STATISTICS = map(tl.constexpr, range(5))


class Data(NamedTuple):
    """What a pass reads. Images are channels-last."""

    x: Tensor
    statistics: Tensor  # (sets, STATISTICS, channels)
    moments: Tensor | None  # (sets, sums, parts, channels)
    dy: Tensor | None = None
    u: Tensor | None = None
    mask: Tensor | None = None
    slope: float | None = None


class Scheme(NamedTuple):
    """A pass's compile-time options."""

    channels: int
    width: int
    sums: int
    frozen: bool
    wide: bool
    mask_per_byte: int
    selects: bool


@triton.jit
def locate(rows: tl.tensor, sweeps: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """This program's set, its block of `sweeps` tiles there, and its first channel."""
    strip, _, first = locate_tile(S.channels, 1, COLUMNS, S.wide)
    blocks = tl.cdiv(rows, sweeps * ROWS)
    return strip // blocks, strip % blocks, first


@triton.jit
def rows_of(which: tl.tensor, tile: tl.tensor, rows: tl.tensor) -> tl.tuple:
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    return which * rows + row, row < rows


@triton.jit
def load_tile(
    images: tl.tensor, row: tl.tensor, live: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    channel = first + tl.arange(0, COLUMNS)[None, :]
    inside = live & (channel < S.channels)
    return tl.load(images + row * S.channels + channel, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def load_channels(values: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tl.tensor:
    channel = first + tl.arange(0, COLUMNS)
    return tl.load(values + channel, mask=channel < S.channels, other=0.0).to(tl.float32)


@triton.jit
def statistic(D: tl.tensor, which: tl.tensor, KIND: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return D.statistics + (which * STATISTICS + KIND) * S.channels


@triton.jit
def gated(
    values: tl.tensor,
    D: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    if D.mask is not None:
        on = load_mask(D.mask, row * S.channels, live, first, S.channels, COLUMNS, S.mask_per_byte)
        values = sloped(values, on, D.slope, S.selects)
    return values


@triton.jit
def repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = (value,)
    for _ in tl.static_range(COUNT - 1):
        values += (value,)
    return values


@triton.jit
def added(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    sums: tl.tuple = (left[0] + right[0],)
    for k in tl.static_range(1, len(left)):
        sums += (left[k] + right[k],)
    return sums


@triton.jit
def sum_tiles(
    D: tl.tensor,
    which: tl.tensor,
    start: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """In float32 they run about a centre, so that a large mean does not drown the rest."""
    count = tl.minimum(rows - start * ROWS, tiles * ROWS)
    if D.dy is None:
        leading, present = rows_of(which, start, rows)
        centre = tl.sum(load_tile(D.x, leading, present, first, S), 0) / tl.minimum(count, ROWS)
    else:
        centre = load_channels(statistic(D, which, MEAN, S), first, S)
    sums = repeated(tl.zeros((ROWS, COLUMNS), tl.float32), S.sums)
    for tile in range(tiles):
        row, live = rows_of(which, start + tile, rows)
        centred = tl.where(live, load_tile(D.x, row, live, first, S) - centre[None, :], 0.0)
        if D.dy is None:
            d = centred
        else:
            d = gated(load_tile(D.dy, row, live, first, S), D, row, live, first, S)
        if D.u is None:
            sums = added(sums, (d, d * centred))
        else:
            u = load_tile(D.u, row, live, first, S)
            sums = added(sums, (d, d * centred, u, u * centred, d * u))

    origin, total = centre.to(tl.float64), tl.sum(sums[0], 0).to(tl.float64)
    products = tl.sum(sums[1], 0).to(tl.float64) + origin * total
    if D.dy is None:
        total += origin * count
        products += origin * total
    totals: tl.tuple = (total, products)
    for k in tl.static_range(2, tl.constexpr(S.sums)):
        totals += (tl.sum(sums[k], 0).to(tl.float64),)
    return totals


@triton.jit(do_not_specialize=COUNTS)
def norm_sums_kernel(
    moments: tl.tensor,
    D: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    sweeps: tl.tensor,
    S: tl.constexpr,
) -> None:
    which, part, first = locate(rows, sweeps, S)
    totals = sum_tiles(D, which, part * sweeps, sweeps, first, rows, S)
    channel = first + tl.arange(0, COLUMNS)
    for k in tl.static_range(tl.constexpr(S.sums)):
        out = moments + ((which * S.sums + k) * parts + part) * S.channels
        tl.store(out + channel, totals[k], mask=channel < S.channels)


@triton.jit
def sum_parts(moments: tl.tensor, parts: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tl.tensor:
    sums, channel = tl.zeros((ROWS, COLUMNS), tl.float64), first + tl.arange(0, COLUMNS)[None, :]
    for start in range(0, parts, ROWS):
        part = start + tl.arange(0, ROWS)[:, None]
        inside = (part < parts) & (channel < S.channels)
        sums += tl.load(moments + part * S.channels + channel, mask=inside, other=0.0)
    return tl.sum(sums, axis=0)


@triton.jit
def channel_sums(
    D: tl.tensor,
    which: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """Those of x and x x; or of d and d n, and then of any u, u n and d u."""
    if D.moments is None:
        sums = sum_tiles(D, which, 0, tl.cdiv(rows, ROWS), first, rows, S)
    else:
        moments = D.moments + which * S.sums * parts * S.channels
        sums = (sum_parts(moments, parts, first, S),)
        for k in tl.static_range(1, tl.constexpr(S.sums)):
            sums += (sum_parts(moments + k * parts * S.channels, parts, first, S),)
    if D.dy is not None:
        centre = load_channels(statistic(D, which, MEAN, S), first, S)
        scale = load_channels(statistic(D, which, SCALE, S), first, S)
        along = (sums[1] - sums[0] * centre) * scale
        if D.u is None:
            sums = (sums[0], along)
        else:
            sums = (sums[0], along, sums[2], sums[3] * scale, sums[4])
    return sums


@triton.jit
def pooled(sums: tl.tensor, other: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """For each channel from `first`, its group's share of the sums of the channels from `other`."""
    if S.width > 1:
        lanes = tl.arange(0, COLUMNS)
        together = ((first + lanes) // S.width)[:, None] == ((other + lanes) // S.width)[None, :]
        sums = tl.sum(tl.where(together, sums[None, :], 0.0), axis=1)
    return sums


@triton.jit
def shares_of_means(
    sums: tl.tuple,
    D: tl.tensor,
    which: tl.tensor,
    other: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    plain = 1.0 / (rows.to(tl.float64) * S.width)
    if D.dy is None:
        weighted = plain
    else:
        weighted = plain * load_channels(statistic(D, which, WEIGHT, S), other, S)
    shares: tl.tuple = (pooled(sums[0] * weighted, other, first, S),)
    for k in tl.static_range(1, tl.constexpr(S.sums)):
        factor = plain if k == 2 or k == 3 else weighted
        shares += (pooled(sums[k] * factor, other, first, S),)
    return shares


@triton.jit
def set_means(
    own: tl.tuple,
    D: tl.tensor,
    which: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The means of what `channel_sums` sums, with p in place of d. `own` are this strip's sums."""
    if COLUMNS % S.width == 0:
        means = shares_of_means(own, D, which, first, first, rows, S)
    else:
        means = repeated(tl.zeros((COLUMNS,), tl.float64), S.sums)
        end = tl.minimum(tl.cdiv(first + COLUMNS, S.width) * S.width, S.channels)
        for strip in range(first // S.width * S.width // COLUMNS, tl.cdiv(end, COLUMNS)):
            other = strip * COLUMNS
            sums = channel_sums(D, which, other, rows, parts, S)
            means = added(means, shares_of_means(sums, D, which, other, first, rows, S))
    return means

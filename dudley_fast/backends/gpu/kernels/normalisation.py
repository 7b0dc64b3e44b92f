"""The passes of autograd/normalisation.py: one launch each, after any for `norm_sums`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....layout import channels_last
from ....plan.normalisation import NormStep
from ....specs import Epilogue, Normalisation, Normalised, Result
from ...aten.normalisation import is_left_to_track, track
from .epilogue import allocate, finish_tile, style_of
from .launch import blank, is_hopper, launch, needs_wide_offsets
from .norm_sums import (
    COLUMNS,
    COUNTS,
    MEAN,
    ROWS,
    SCALE,
    STATISTICS,
    UNBIASED_VARIANCE,
    WEIGHT,
    Data,
    Scheme,
    channel_sums,
    gated,
    load_channels,
    load_tile,
    locate,
    norm_sums_kernel,
    rows_of,
    set_means,
    statistic,
)
from .tiles import FULL_GRID, ceil_div

# Every program reads all the parts, so past this many one more launch adds them up first.
MAX_PARTS = 1024
# A program sums up to so many tiles by itself, which spares a launch.
MAX_TILES_ALONE = 8


class Vectors(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    batches: Tensor | None
    momentum: float
    eps: float


@triton.jit
def store_channels(out: tl.tensor, values: tl.tensor, first: tl.tensor, S: tl.constexpr) -> None:
    channel = first + tl.arange(0, COLUMNS)
    values = values.to(tl.float32).to(out.dtype.element_ty)
    tl.store(out + channel, values, mask=channel < S.channels)


@triton.jit
def store_tile(
    out: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    S: tl.constexpr,
) -> None:
    channel = first + tl.arange(0, COLUMNS)[None, :]
    inside = live & (channel < S.channels)
    tl.store(out + row * S.channels + channel, values.to(out.dtype.element_ty), mask=inside)


@triton.jit
def across(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32)[None, :]


@triton.jit
def follow(
    V: tl.tensor, mean: tl.tensor, variance: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> None:
    old_mean = load_channels(V.running_mean, first, S)
    old_variance = load_channels(V.running_var, first, S)
    if V.batches is not None:
        count = tl.load(V.batches)
    # Several threads hold each channel, and all must read it before one writes it.
    tl.debug_barrier()
    rest = 1.0 - V.momentum
    store_channels(V.running_mean, old_mean * rest + mean * V.momentum, first, S)
    store_channels(V.running_var, old_variance * rest + variance * V.momentum, first, S)
    if V.batches is not None:
        tl.store(V.batches, count + 1, mask=first == 0)


@triton.jit(do_not_specialize=(*COUNTS, "pixels"))
def normalise_kernel(
    x: tl.tensor,
    V: tl.tensor,
    E: tl.tensor,
    pixels: tl.tensor,
    ENDING: tl.constexpr,
    D: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    sweeps: tl.tensor,
    S: tl.constexpr,
) -> None:
    which, block, first = locate(rows, sweeps, S)
    if S.frozen:
        mean = load_channels(V.running_mean, first, S)
        variance = load_channels(V.running_var, first, S).to(tl.float64)
    else:
        own = channel_sums(D, which, first, rows, parts, S)
        mean, squares = set_means(own, D, which, first, rows, parts, S)
        variance = squares - mean * mean
        variance = tl.where(variance < 0, 0.0, variance)
    scale = (1.0 / tl.sqrt(variance + V.eps)).to(tl.float32)
    weight, bias = tl.full((COLUMNS,), 1.0, tl.float32), tl.zeros((COLUMNS,), tl.float32)
    if V.weight is not None:
        weight = load_channels(V.weight, first, S)
    if V.bias is not None:
        bias = load_channels(V.bias, first, S)

    if block == 0:
        unbiased = variance * rows / tl.maximum(rows - 1, 1)  # read only for groups of one channel
        store_channels(statistic(D, which, MEAN, S), mean, first, S)
        store_channels(statistic(D, which, SCALE, S), scale, first, S)
        store_channels(statistic(D, which, WEIGHT, S), weight, first, S)
        store_channels(statistic(D, which, UNBIASED_VARIANCE, S), unbiased, first, S)
        if V.running_mean is not None and not S.frozen:
            follow(V, mean, unbiased, first, S)

    centre, gain, shift = across(mean), across(scale * weight), across(bias)
    for sweep in range(sweeps):
        row, live = rows_of(which, block * sweeps + sweep, rows)
        y = (load_tile(x, row, live, first, S) - centre) * gain + shift
        if ENDING.planar_out:
            sample, pixel = row // pixels, row % pixels
            finish_tile(y, E, sample, pixel, live, pixels, 0, first, S.channels, 1, ENDING)
        else:
            finish_tile(y, E, row, 0, live, 1, 0, first, S.channels, 1, ENDING)


@triton.jit
def kept_statistics(D: tl.tensor, which: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tl.tuple:
    return (
        load_channels(statistic(D, which, MEAN, S), first, S),
        load_channels(statistic(D, which, SCALE, S), first, S),
        load_channels(statistic(D, which, WEIGHT, S), first, S),
    )


@triton.jit(do_not_specialize=COUNTS)
def normalise_backward_kernel(
    dx: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    D: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    sweeps: tl.tensor,
    S: tl.constexpr,
) -> None:
    which, block, first = locate(rows, sweeps, S)
    centre, r, weight = kept_statistics(D, which, first, S)
    if S.sums > 0:
        own = channel_sums(D, which, first, rows, parts, S)
    if not S.frozen:
        mean_p, a = set_means(own, D, which, first, rows, parts, S)
        of_one, of_n = across(mean_p), across(a)
    if d_weight is not None:  # noqa: SIM102
        if block == 0:
            store_channels(d_weight + which * S.channels, own[1], first, S)
            store_channels(d_bias + which * S.channels, own[0], first, S)

    for sweep in range(sweeps):
        row, live = rows_of(which, block * sweeps + sweep, rows)
        p = across(weight) * gated(load_tile(D.dy, row, live, first, S), D, row, live, first, S)
        if not S.frozen:
            n = (load_tile(D.x, row, live, first, S) - across(centre)) * across(r)
            p -= of_one + n * of_n
        store_tile(dx, across(r) * p, row, live, first, S)


@triton.jit(do_not_specialize=COUNTS)
def normalise_tangent_kernel(
    d_dy: tl.tensor,
    d_x: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    D: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    sweeps: tl.tensor,
    S: tl.constexpr,
) -> None:
    which, block, first = locate(rows, sweeps, S)
    centre, r, weight = kept_statistics(D, which, first, S)
    if S.sums > 0:
        own = channel_sums(D, which, first, rows, parts, S)
        sum_dt = own[4]
    if not S.frozen:
        mean_p, a, mean_u, b, mean_pu = set_means(own, D, which, first, rows, parts, S)
        sum_dt -= mean_u * own[0] + b * own[1]
        of_one, of_d, of_t = across(b * mean_p), across(-b * weight), across(-a)
        of_n, u_of_one, u_of_n = (
            across(2 * a * b + mean_p * mean_u - mean_pu),
            across(mean_u),
            across(b),
        )
    if d_weight is not None:  # noqa: SIM102
        if block == 0:
            store_channels(d_weight + which * S.channels, r * sum_dt, first, S)
            store_channels(d_bias + which * S.channels, tl.zeros_like(r), first, S)

    for sweep in range(sweeps):
        row, live = rows_of(which, block * sweeps + sweep, rows)
        t, bend = load_tile(D.u, row, live, first, S), tl.zeros((ROWS, COLUMNS), tl.float32)
        if not S.frozen:
            n = (load_tile(D.x, row, live, first, S) - across(centre)) * across(r)
            d = gated(load_tile(D.dy, row, live, first, S), D, row, live, first, S)
            t -= u_of_one + n * u_of_n
            bend = across(r * r) * (of_one + of_n * n + of_d * d + of_t * t)
        store_tile(d_x, bend, row, live, first, S)
        store_tile(d_dy, gated(across(r * weight) * t, D, row, live, first, S), row, live, first, S)


def launch_with_sums(kernel: Any, leading: Any, data: Data, step: NormStep, sums: int) -> None:
    """Launches `kernel` on its `leading` arguments, and those that all three kernels end with."""
    x, mask, moments = data.x, data.mask, data.moments
    sets, rows, channels, width = step.sets_of(x.shape)
    per_byte = 0 if mask is None else x.numel() // mask.numel()
    wide = needs_wide_offsets(x, data.statistics)
    scheme = Scheme(channels, width, sums, step.frozen, wide, per_byte, data.slope == 0)
    tiles, strips = ceil_div(rows, ROWS.value), sets * ceil_div(channels, COLUMNS.value)
    strips_of_group = ceil_div(width, COLUMNS.value)
    # 128 registers put two blocks on a multiprocessor. The tangent's five sums would spill.
    paired = data.u is None and not wide and is_hopper(x.device)
    options = {"warps": 8, "registers": 128 if paired else 255}

    if sums and moments is None and tiles > 1 and tiles * strips_of_group > MAX_TILES_ALONE:
        sweeps = max(ceil_div(tiles * strips, 8 * FULL_GRID), ceil_div(tiles, ROWS.value))
        parts = ceil_div(tiles, sweeps)
        moments = blank(x, (sets, sums, parts, channels), torch.float64)
        launch(
            norm_sums_kernel, parts * strips, moments, data, rows, parts, sweeps, scheme, **options
        )
    elif moments is not None and moments.shape[1] > MAX_PARTS:
        moments = moments.sum(1, keepdim=True)
    parts = 0 if moments is None else moments.shape[-2]
    programs = FULL_GRID * (1 if parts * strips_of_group > ROWS.value else 8)
    sweeps = tiles if sums and not parts else min(tiles, ceil_div(tiles * strips, programs))
    ending = data._replace(moments=moments), rows, parts, sweeps, scheme
    launch(kernel, ceil_div(tiles, sweeps) * strips, *leading, *ending, **options)


def normalise(source: Result, norm: Normalisation, epilogue: Epilogue) -> tuple[Tensor, Normalised]:
    x, step, later = channels_last(source.values), norm.step, is_left_to_track(norm)
    batch, channels, height, width = x.shape
    running = (None,) * 3 if later else norm[3:]
    vectors = Vectors._make((*norm[1:3], *running, step.momentum or 0.0, step.eps))
    operands = allocate(x, (batch, channels, height, width), 1, 0, epilogue)
    statistics = blank(x, (step.sets_of(x.shape).sets, STATISTICS.value, channels), torch.float32)
    leading = x, vectors, operands, height * width, style_of(operands, x)
    data = Data(x, statistics, source.moments)
    launch_with_sums(normalise_kernel, leading, data, step, 0 if step.frozen else 2)
    if later:
        track(norm, statistics[:, MEAN.value], statistics[:, UNBIASED_VARIANCE.value])
    return operands.out, Normalised(source.values, operands.new_mask, statistics)


def derivative(
    dy: Result, u: Tensor | None, kept: Normalised, step: NormStep, dtype: torch.dtype | None
) -> Any:
    x, slope = channels_last(kept.x), None if kept.mask is None else step.slope
    data = Data(x, kept.statistics, dy.moments, channels_last(dy.values), u, kept.mask, slope)
    sets, _, channels, _ = step.sets_of(x.shape)
    kernel, sums = (normalise_backward_kernel, 2) if u is None else (normalise_tangent_kernel, 5)
    images = [torch.empty_like(x) for _ in range(1 if u is None else 2)]
    shares = blank(x, (2, sets, channels), torch.float32) if dtype and sets > 1 else None
    if shares is None:
        d_affine = [dtype and blank(x, (channels,), dtype) for _ in range(2)]
    else:
        d_affine = [shares[0], shares[1]]
    needs_sums = dtype is not None or not step.frozen
    launch_with_sums(kernel, (*images, *d_affine), data, step, sums * needs_sums)
    if shares is not None:
        totals = shares.sum(1).to(dtype)
        d_affine = [totals[0].detach(), totals[1].detach()]
    return *images, *d_affine


def normalise_backward(
    dy: Result, kept: Normalised, step: NormStep, dtype: torch.dtype | None
) -> Any:
    return derivative(dy, None, kept, step, dtype)


def normalise_tangent(
    u: Tensor, dy: Tensor, kept: Normalised, step: NormStep, dtype: torch.dtype | None
) -> Any:
    return derivative(Result(dy), channels_last(u), kept, step, dtype)

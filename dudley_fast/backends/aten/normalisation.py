"""The passes of autograd/normalisation.py: torch's own kernels, and a tangent of a few sums."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...layout import laid_out
from ...plan.normalisation import NormStep
from ...reference import gated, widened
from ...specs import Normalisation, Normalised


class Statistics(NamedTuple):
    """As torch's kernels give and take them."""

    weight: Tensor
    mean: Tensor
    scale: Tensor
    frozen: tuple[Tensor | None, ...] = None, None  # the running mean and variance


def track(norm: Normalisation, means: Tensor, variances: Tensor) -> None:
    """Moves the running statistics towards the sets', for a step that does not track plainly."""
    step, _, _, running_mean, running_var, batches = norm
    share = step.momentum if batches is None else batches.add_(1).to(means.dtype).reciprocal()
    assert share is not None
    for running, values in ((running_mean, means), (running_var, variances)):
        assert running is not None
        running.copy_(widened(running) * (1 - share) + values.mean(0) * share)


def is_left_to_track(norm: Normalisation) -> bool:
    return norm.running_mean is not None and not (norm.step.frozen or norm.step.tracks_plainly)


def summed_axes(step: NormStep) -> tuple[int, ...]:
    return (2, 3) if step.by_sample else (0, 2, 3)


def for_group_norm(images: Tensor) -> Tensor:
    """torch's channels-last kernel lets a large mean drown the variance, and GPUs have none."""
    return laid_out(widened(images), planar=True)


def group_sizes(x: Tensor, step: NormStep) -> tuple[int, int, int, int]:
    sets, rows, channels, width = step.sets_of(x.shape)
    return sets, channels, rows, channels // width


def normalise(x: Tensor, norm: Normalisation, keeps: bool) -> tuple[Tensor, Statistics]:
    step, weight, bias, *running, batches = norm
    if weight is None:
        dtypes = (each.dtype for each in (bias, *running) if each is not None)
        dtype = next(dtypes, torch.promote_types(x.dtype, torch.float32))
        weight = x.new_ones(x.shape[1], dtype=dtype)
    if is_left_to_track(norm):
        variances, means = torch.var_mean(widened(x), summed_axes(step), keepdim=True)
        track(norm, means.flatten(1), variances.flatten(1))
        running = [None, None]
    elif batches is not None:
        batches.add_(1)
    if step.by_sample:
        weight, bias = widened(weight), None if bias is None else widened(bias)
        y, mean, scale = torch.native_group_norm(
            for_group_norm(x), weight, bias, *group_sizes(x, step), step.eps
        )
        return y.to(x.dtype), Statistics(weight, mean, scale)
    options = not step.frozen, step.momentum or 0.0, step.eps
    y, mean, scale = torch.native_batch_norm(
        laid_out(x, planar=False), weight, bias, running[0], running[1], *options
    )
    frozen = [
        each.clone() if each is not None and step.frozen and keeps else None for each in running
    ]
    return y, Statistics(weight, mean, scale, tuple(frozen))


def passed(values: Tensor, kept: Normalised, step: NormStep) -> Tensor:
    return values if kept.mask is None else gated(values, kept.mask, step.slope or 0)


def backward(
    dy: Tensor, kept: Normalised, step: NormStep, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    d, (x, _, (weight, mean, scale, frozen)) = passed(dy, kept, step), kept
    wanted = True, dtype is not None, dtype is not None
    if step.by_sample:
        dx, d_weight, d_bias = torch.ops.aten.native_group_norm_backward(
            *map(for_group_norm, (d, x)), mean, scale, weight, *group_sizes(x, step), wanted
        )
    else:
        images = laid_out(d, planar=False), laid_out(x, planar=False)
        dx, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward(
            *images, weight, *frozen, mean, scale, not step.frozen, step.eps, wanted
        )
    if dtype is None:
        return dx.to(x.dtype), None, None
    return dx.to(x.dtype), d_weight.to(dtype), d_bias.to(dtype)


def tangent(
    u: Tensor, dy: Tensor, kept: Normalised, step: NormStep
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `dy`, of x and of the weight, in at least float32."""
    u, d, (x, _, statistics) = widened(u), widened(passed(dy, kept, step)), kept
    sets, rows, channels, width = step.sets_of(x.shape)

    def by_channel(by_group: Tensor) -> Tensor:
        values = widened(by_group).reshape(sets, -1, 1, 1)
        return values if width == 1 else values.repeat_interleave(width, 1)

    def total(values: Tensor) -> Tensor:
        return values.sum(summed_axes(step), keepdim=True)

    def mean(totals: Tensor) -> Tensor:
        pooled = totals if width == 1 else totals.reshape(sets, -1, width).sum(2)
        return by_channel(pooled / (rows * width))

    weight, sum_du = widened(statistics.weight).view(1, channels, 1, 1), total(d * u)
    if (variance := statistics.frozen[1]) is not None:
        r = (by_channel(variance) + step.eps).rsqrt()
        return passed(u * (weight * r), kept, step), torch.zeros_like(x), (r * sum_du).flatten()
    r = by_channel(statistics.scale)
    n = (x - by_channel(statistics.mean)).mul_(r)
    sum_d, sum_dn = total(d), total(d * n)
    mean_p, a, mean_pu = (mean(weight * each) for each in (sum_d, sum_dn, sum_du))
    mean_u, b, bend = mean(total(u)), mean(total(u * n)), -r * r
    t = (u - mean_u).addcmul_(n, b, value=-1)
    d_x = n.mul_(bend * (mean_pu - mean_p * mean_u - 2 * a * b)).sub_(bend * b * mean_p)
    d_x.addcmul_(d, bend * b * weight).addcmul_(t, bend * a)
    d_weight = (r * (sum_du - mean_u * sum_d - b * sum_dn)).sum((0, 2, 3))
    return passed(t.mul_(weight * r), kept, step), d_x, d_weight

"""The loss head, one launch forward and one backward. With f = bound(h):

    gap       = mean f(real) - mean f(fake)
    penalty   = (rms f - gamma)^2,  or mean (f - log 1/2)^2 for softplus,  over both sets
    variance  = var f(real) + var f(fake)
    loss      = -gap + multiplier penalty + dv_weight variance + r1_weight mean r1

Scores are few, so one program does the sums, in float64: tanh and the variances then lose nothing.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....specs import Bound, CriticTerms, Objective
from .launch import blank, launch
from .tiles import ceil_div

BLOCK = tl.constexpr(128)
COUNTS = ("real_count", "fake_count", "r1_count")

# What the forward pass leaves for the backward pass.
REAL_MEAN, FAKE_MEAN, PENALTY_SLOPE, MULTIPLIER = (tl.constexpr(index) for index in range(4))


@triton.jit
def load_wide(pointer: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(pointer + index, mask=index < count, other=0.0).to(tl.float32).to(tl.float64)


@triton.jit
def apply_bound(h: tl.tensor, BOUND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """f and df/dh. The softplus is shifted by log 2, so that its penalty is the mean of f^2."""
    if BOUND == "tanh":
        decay = tl.exp(-2.0 * tl.abs(h))
        f = tl.where(h < 0, decay - 1.0, 1.0 - decay) / (1.0 + decay)
        slope = 4.0 * decay / ((1.0 + decay) * (1.0 + decay))
    elif BOUND == "softplus":
        decay = tl.exp(-tl.abs(h))
        f = tl.where(h < 0, h, 0.0) - tl.log(0.5 + 0.5 * decay)
        slope = tl.where(h < 0, 1.0, decay) / (1.0 + decay)
    else:
        f = h
        slope = tl.full(h.shape, 1.0, tl.float64)
    return f, slope


@triton.jit
def mean_and_square(
    scores: tl.tensor, count: tl.tensor, centre: tl.tensor, BOUND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The means of f - centre and of its square."""
    sums, squares = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        f, _ = apply_bound(load_wide(scores, index, count), BOUND)
        f = tl.where(index < count, f - centre, 0.0)
        sums += f
        squares += f * f
    return tl.sum(sums) / count, tl.sum(squares) / count


@triton.jit(do_not_specialize=COUNTS)
def critic_head_kernel(
    real: tl.tensor,
    fake: tl.tensor,
    r1: tl.tensor,
    multiplier: tl.tensor,
    terms: tl.tensor,
    kept: tl.tensor,
    real_count: tl.tensor,
    fake_count: tl.tensor,
    r1_count: tl.tensor,
    multiplier_value: tl.tensor,
    gamma: tl.tensor,
    dv_weight: tl.tensor,
    r1_weight: tl.tensor,
    BOUND: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    zero = tl.zeros((), tl.float64)
    real_mean, real_square = mean_and_square(real, real_count, zero, BOUND)
    fake_mean, fake_square = mean_and_square(fake, fake_count, zero, BOUND)
    _, real_variance = mean_and_square(real, real_count, real_mean, BOUND)
    _, fake_variance = mean_and_square(fake, fake_count, fake_mean, BOUND)

    # d penalty / d f = penalty_slope * f
    squares = real_square * real_count + fake_square * fake_count
    divisor = zero + (1 if NORM == "l2" and BOUND != "softplus" else real_count + fake_count)
    if BOUND is None:
        penalty, penalty_slope = zero, zero
    elif BOUND == "softplus":
        penalty, penalty_slope = squares / divisor, 2.0 / divisor
    else:
        size = tl.sqrt(squares / divisor)
        penalty = (size - gamma) * (size - gamma)
        penalty_slope = 2.0 * (size - gamma) / (tl.where(size == 0, 1.0, size) * divisor)

    r1_mean = zero
    if r1 is not None:
        r1_mean, _ = mean_and_square(r1, r1_count, zero, None)
    weight = zero + multiplier_value
    if multiplier is not None:
        weight = tl.load(multiplier).to(tl.float32).to(tl.float64)
    gap, variance = real_mean - fake_mean, real_variance + fake_variance
    loss = weight * penalty + variance * dv_weight + r1_mean * r1_weight - gap

    tl.store(terms.loss, loss.to(tl.float32))
    tl.store(terms.gap, gap.to(tl.float32))
    tl.store(terms.bound_penalty, penalty.to(tl.float32))
    tl.store(terms.variance, variance.to(tl.float32))
    tl.store(terms.r1, r1_mean.to(tl.float32))
    tl.store(kept + REAL_MEAN, real_mean)
    tl.store(kept + FAKE_MEAN, fake_mean)
    tl.store(kept + PENALTY_SLOPE, penalty_slope)
    tl.store(kept + MULTIPLIER, weight)


@triton.jit
def incoming(grad: tl.tensor) -> tl.tensor:
    value = tl.zeros((), tl.float64)
    if grad is not None:
        value = tl.load(grad).to(tl.float64)
    return value


@triton.jit
def store_score_grads(
    scores: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    d_mean: tl.tensor,
    d_variance: tl.tensor,
    d_f_per_f: tl.tensor,
    BOUND: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    f, slope = apply_bound(load_wide(scores, index, count), BOUND)
    d_f = (d_mean + 2.0 * d_variance * (f - mean)) / count + d_f_per_f * f
    grads = (d_f * slope).to(tl.float32)
    tl.store(out + index, grads.to(out.dtype.element_ty), mask=index < count)


@triton.jit(do_not_specialize=COUNTS)
def critic_head_backward_kernel(
    real: tl.tensor,
    fake: tl.tensor,
    kept: tl.tensor,
    grads: tl.tensor,
    d_real: tl.tensor,
    d_fake: tl.tensor,
    d_r1: tl.tensor,
    real_count: tl.tensor,
    fake_count: tl.tensor,
    r1_count: tl.tensor,
    dv_weight: tl.tensor,
    r1_weight: tl.tensor,
    BOUND: tl.constexpr,
) -> None:
    d_loss = incoming(grads.loss)
    d_gap = incoming(grads.gap) - d_loss
    d_variance = incoming(grads.variance) + d_loss * dv_weight
    d_penalty = incoming(grads.bound_penalty) + d_loss * tl.load(kept + MULTIPLIER)
    d_f_per_f = d_penalty * tl.load(kept + PENALTY_SLOPE)
    real_mean, fake_mean = tl.load(kept + REAL_MEAN), tl.load(kept + FAKE_MEAN)
    store_score_grads(real, d_real, real_count, real_mean, d_gap, d_variance, d_f_per_f, BOUND)
    store_score_grads(fake, d_fake, fake_count, fake_mean, -d_gap, d_variance, d_f_per_f, BOUND)
    if d_r1 is not None:
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        each = ((incoming(grads.r1) + d_loss * r1_weight) / r1_count).to(tl.float32)
        tl.store(d_r1 + index, each.to(d_r1.dtype.element_ty), mask=index < r1_count)


@triton.jit(do_not_specialize=("count",))
def generator_head_kernel(
    fake: tl.tensor, loss: tl.tensor, count: tl.tensor, BOUND: tl.constexpr
) -> None:
    shift = tl.zeros((), tl.float64)
    if BOUND == "softplus":
        shift = tl.log(shift + 2.0)
    mean, _ = mean_and_square(fake, count, shift, BOUND)
    tl.store(loss, -mean.to(tl.float32))


@triton.jit(do_not_specialize=("count",))
def generator_head_backward_kernel(
    fake: tl.tensor, d_loss: tl.tensor, d_fake: tl.tensor, count: tl.tensor, BOUND: tl.constexpr
) -> None:
    zero = tl.zeros((), tl.float64)
    store_score_grads(fake, d_fake, count, zero, -incoming(d_loss), zero, zero, BOUND)


def critic_head(
    real: Tensor, fake: Tensor, r1: Tensor | None, multiplier: Tensor | float, objective: Objective
) -> tuple[CriticTerms, Tensor]:
    """The terms, and what `critic_head_backward` needs of this pass."""
    terms = CriticTerms(*(blank(real, (), torch.float32) for _ in CriticTerms._fields))
    kept = blank(real, (4,), torch.float64)
    pointer, value = (multiplier, 0.0) if isinstance(multiplier, Tensor) else (None, multiplier)
    launch(
        critic_head_kernel,
        1,
        *(real.contiguous(), fake.contiguous(), None if r1 is None else r1.contiguous()),
        *(pointer, terms, kept, real.numel(), fake.numel(), 0 if r1 is None else r1.numel()),
        *(value, objective.gamma, objective.dv_weight, objective.r1_weight),
        *(objective.bound, objective.norm),
    )
    return terms, kept


def critic_head_backward(
    real: Tensor,
    fake: Tensor,
    r1: Tensor | None,
    kept: Tensor,
    grads: Sequence[Tensor | None],
    objective: Objective,
) -> tuple[Tensor, Tensor, Tensor | None]:
    d_real, d_fake = blank(real, real.shape), blank(fake, fake.shape)
    d_r1 = None if r1 is None else blank(r1, r1.shape)
    counts = real.numel(), fake.numel(), 0 if r1 is None else r1.numel()
    launch(
        critic_head_backward_kernel,
        ceil_div(max(counts), BLOCK.value),
        *(real.contiguous(), fake.contiguous(), kept, CriticTerms._make(grads)),
        *(d_real, d_fake, d_r1, *counts, objective.dv_weight, objective.r1_weight, objective.bound),
    )
    return d_real, d_fake, d_r1


def generator_head(fake: Tensor, bound: Bound) -> Tensor:
    loss = blank(fake, (), torch.float32)
    launch(generator_head_kernel, 1, fake.contiguous(), loss, fake.numel(), bound)
    return loss


def generator_head_backward(fake: Tensor, d_loss: Tensor, bound: Bound) -> Tensor:
    d_fake, count = blank(fake, fake.shape), fake.numel()
    programs = ceil_div(count, BLOCK.value)
    launch(
        generator_head_backward_kernel, programs, fake.contiguous(), d_loss, d_fake, count, bound
    )
    return d_fake

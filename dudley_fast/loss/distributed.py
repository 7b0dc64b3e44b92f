"""What training on several processes needs: the loss on the global batch, and R1-only steps."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.nn.parallel import DistributedDataParallel

from .. import _torch, reference
from ..specs import CriticTerms, Objective


def group_of(critic: object) -> Any:
    """The group of the DistributedDataParallel that `critic` is, or that this call is inside."""
    wrapper = getattr(critic, _torch.COMPILED_MODULE, critic)
    if not isinstance(wrapper, DistributedDataParallel):
        wrapper = _torch.active_ddp_module()
    return None if wrapper is None else wrapper.process_group


class SumOverRanks(Function):
    """Its backward pass sums too, which DDP's averaging of the gradients then undoes."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return SumOverRanks.apply(grad, ctx.group), None


def global_critic_loss(
    real_scores: Tensor,
    fake_scores: Tensor,
    r1: Tensor | None,
    multiplier: Tensor,
    objective: Objective,
    group: Any,
) -> CriticTerms:
    """`reference.critic_loss` from sums, so that batch sizes may differ with no host sync."""
    real, fake = (reference.bounded(h, objective.bound) for h in (real_scores, fake_scores))
    dtype = real.dtype
    # In float64, because a variance from sums cancels digits.
    sets = [
        each.flatten().double() for each in (real, fake, real.new_zeros(1) if r1 is None else r1)
    ]
    local = torch.stack([torch.stack([torch.ones_like(f), f, f.square()]).sum(1) for f in sets])
    totals = SumOverRanks.apply(local, group)
    _, means, squares = (totals[:2] / totals[:2, :1]).T
    gap, variance = means[0] - means[1], (squares - means.square()).sum()
    r1_mean = totals[2, 1] / totals[2, 0]

    count, total, total_square = totals[:2].sum(0)
    if objective.bound is None:
        penalty = torch.zeros_like(gap)
    elif objective.bound == "softplus":
        centre = math.log(0.5)
        penalty = (total_square - 2 * centre * total) / count + centre**2
    else:
        size = total_square / count if objective.norm == "rms" else total_square
        penalty = reference.size_penalty(size, objective.gamma)
    # A copy, because the multiplier may be updated in place before the backward pass.
    loss = multiplier.clone() * penalty + objective.dv_weight * variance - gap
    terms = loss + objective.r1_weight * r1_mean, gap, penalty, variance, r1_mean
    return CriticTerms(*(term.to(dtype) for term in terms))


class Tie(Function):
    """`r1`, with an edge to `scores` that carries nothing.

    DDP waits to hear from every parameter, and R1 alone does not reach the last layers' biases.
    """

    @staticmethod
    def forward(ctx: Any, r1: Tensor, scores: Tensor) -> Tensor:
        return r1.clone()

    @staticmethod
    def backward(ctx: Any, d_r1: Tensor) -> tuple[Tensor, None]:
        return d_r1, None


def tied(r1: Tensor, scores: Tensor) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return r1
    result: Tensor = Tie.apply(r1, scores)
    return result

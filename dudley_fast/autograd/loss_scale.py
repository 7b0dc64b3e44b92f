"""Keeps the closed form's float16 gradients in range, whatever the loss is scaled by.

A backward pass is linear in its gradients. So their size is taken out where they enter a stretch
of the graph, and put back where they leave it. Nothing may enter or leave by another way.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, checks
from ..reference import widened
from .engine import Grads


class LossScale:
    """What the two ends of one stretch share."""

    def __init__(self) -> None:
        self.size: Tensor | None = None
        self.is_sealed = True

    def around_inputs(self, values: Sequence[Any]) -> list[Any]:
        return self.passed_through(PutBack, values)

    def around_outputs(self, g: Tensor, s: Tensor | None, others: Sequence[Any]) -> list[Any]:
        """`g` and `s` as in `linearised.py`, or a whole chain's scores and R1."""
        return self.passed_through(TakeOut, [g, s, *others])

    def passed_through(self, function: Any, values: Sequence[Any]) -> list[Any]:
        live = [
            value if isinstance(value, Tensor) and value.requires_grad else None for value in values
        ]
        passed = function.apply(self, *live)
        return [old if new is None else new for old, new in zip(values, passed, strict=True)]


class Boundary(Function):
    @staticmethod
    def forward(ctx: Any, scale: LossScale, *tensors: Tensor | None) -> Grads:
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        return tuple(None if tensor is None else tensor.detach() for tensor in tensors)


class TakeOut(Boundary):
    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        scale: LossScale = ctx.scale
        scale.size = None
        # A pass that records a graph opens new ways in.
        scale.is_sealed &= not torch.is_grad_enabled()
        u, c, *others = grads
        if (
            (u is None and c is None)
            or not scale.is_sealed
            or any(grad is not None for grad in others)
        ):
            return None, *grads
        if not checks.in_plain_memory(grads):
            return None, *grads
        # A sample's gradients count as one number each, whatever their size.
        ends = [None if grad is None else widened(grad) for grad in (u, c)]
        sizes = [
            torch.linalg.vector_norm(grad) * (len(grad) / max(1, grad.numel())) ** 0.5
            for grad in ends
            if grad is not None
        ]
        scale.size = size = functools.reduce(torch.hypot, sizes).clamp_min(1e-30)
        return None, *(None if grad is None else grad / size for grad in ends), *others


class PutBack(Boundary):
    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        given = [widened(grad) for grad in grads if grad is not None]
        if ctx.scale.size is None or not given:
            return None, *grads
        scaled = iter(_torch.multiply_each(given, ctx.scale.size))
        return None, *(None if grad is None else next(scaled) for grad in grads)

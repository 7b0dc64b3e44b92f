"""A plan's flat parameters, as its layers and its blurs' taps."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..plan.plans import Plan
from ..specs import Layer


def layers_of(plan: Plan, parameters: Sequence[Tensor]) -> list[Layer]:
    layers = []
    for step, place in zip(plan.steps, plan.places, strict=True):
        v, *others = parameters[place]
        g, bias = others[0] if step.normed else None, others[-1] if step.biased else None
        layers.append(Layer(step.geometry, step.slope, v, g, bias, step.gains))
    return layers


def check_layers(plan: Plan, x: Tensor, parameters: Sequence[Tensor], casts: bool) -> None:
    for step, layer in zip(plan.steps, layers_of(plan, parameters), strict=True):
        checks.operands(x, layer, casts, step.transposed)


def taps_of(plan: Plan, k: int, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Those of step `k`'s blur, which are among the last of `tensors`."""
    blur: Any = plan.steps[k].blur
    return tensors[plan.taps_places[k]].to(dtype).reshape(-1, 1, blur.rows.taps, blur.columns.taps)


def copied_taps(plan: Plan, parameters: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """In one launch. DDP writes to buffers between a forward pass and its backward pass."""
    if not plan.taps_places:
        return []
    given = [parameters[place].detach().flatten() for place in plan.taps_places.values()]
    joined, ends = torch.cat(given).to(dtype), [0, *accumulate(map(len, given))]
    parts = [joined[start:end] for start, end in pairwise(ends)]
    return [taps_of(plan, k, parts, dtype) for k in plan.taps_places]


def to_prepare(plan: Plan, parameters: Sequence[Tensor]) -> list[Layer]:
    """A back end takes a bias to have one value a filter, which a transposed conv's has not."""
    pairs = zip(plan.steps, layers_of(plan, parameters), strict=True)
    return [layer._replace(bias=None) if step.transposed else layer for step, layer in pairs]

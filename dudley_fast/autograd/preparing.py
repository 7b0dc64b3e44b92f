"""Prepared weights that several runs share, and one launch that prepares a whole graph's."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..backends import Backend
from ..binding import Saved
from ..plan.plans import Plan
from .operands import check_layers, copied_taps, to_prepare


class SharedWeights:
    """For runs of the same steps on the same parameters, which nothing changes in between."""

    def __init__(self, for_any_input: tuple[torch.dtype, Saved] | None = None) -> None:
        self.for_any_input, self.prepared = for_any_input, dict[object, Saved]()

    def find(self, key: object, dtype: torch.dtype) -> Saved | None:
        if self.for_any_input and self.for_any_input[0] == dtype:
            return self.for_any_input[1]
        return self.prepared.get(key)


class AllFilters:
    """The pass on several plans' flat parameters. It saves the first tree of each `Forward`.

    Its back end `waits_on_launches`, so its filters are copies that suit any input.
    """

    def __init__(self, plans: Sequence[Plan], backend: Backend, dtype: torch.dtype) -> None:
        self.plans, self.backend, self.dtype = plans, backend, dtype
        ends = accumulate((plan.operand_count for plan in plans), initial=0)
        self.places = [slice(*pair) for pair in pairwise(ends)]

    def check(self, like: Tensor, parameters: Sequence[Tensor]) -> None:
        for plan, place in zip(self.plans, self.places, strict=True):
            check_layers(plan, like, parameters[place], casts=True)

    def __call__(self, *parameters: Tensor) -> tuple[None, list[Any]]:
        own = [(plan, parameters[at]) for plan, at in zip(self.plans, self.places, strict=True)]
        layers = [layer for each in own for layer in to_prepare(*each)]
        filters = iter(self.backend.prepare(layers, self.dtype))
        return None, [
            ([*(next(filters) for _ in plan.steps), *copied_taps(plan, tensors, self.dtype)], ())
            for plan, tensors in own
        ]

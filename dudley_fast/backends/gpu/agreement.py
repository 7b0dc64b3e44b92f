"""Whether a candidate's result is cuDNN's, up to rounding.

A sum's rounding error follows the size of its terms, and stays when they cancel. So a difference is
held against the result's largest value or, if that is more, what its terms would give with random
signs.
"""

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...specs import Pair, PartialGrads, Result

Outcome = TypeVar("Outcome", Result, PartialGrads)

# A few roundings.
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-8, "tf32": 2**-8, "ieee": 2**-13}


class Terms(NamedTuple):
    """Each value sums `length` products of `left` and `right`."""

    left: Tensor
    right: Tensor
    length: int
    weights: Tensor | None = None  # of the bias gradient's terms, or the moments' partner
    also: Pair | None = None  # a second `left` and `right`


def typical(values: Tensor | None) -> float:
    if values is None:
        return 1.0
    return float(torch.linalg.vector_norm(values, dtype=torch.float32) / values.numel() ** 0.5)


def totals(outcome: Result | PartialGrads) -> list[Tensor]:
    """What all candidates must agree on, however they split their sums."""
    if isinstance(outcome, PartialGrads):
        return [parts.sum(0, dtype=torch.float32) for parts in outcome if parts is not None]
    return [outcome.values] + ([] if outcome.moments is None else [outcome.moments.sum(1)])


def uncancelled(expected: Result | PartialGrads, terms: Terms) -> tuple[float, float]:
    """The sizes that the two `totals` would have with random signs."""
    of_right = typical(terms.right) * terms.length**0.5
    of_values = typical(terms.left) * of_right
    if isinstance(expected, PartialGrads):
        more = math.prod(map(typical, terms.also)) * terms.length**0.5 if terms.also else 0
        return math.hypot(of_values, more), of_right * typical(terms.weights)
    pixels = expected.values[:, :1].numel() if expected.moments is not None else 0
    return of_values, of_values * pixels**0.5 * max(1, typical(terms.weights))


def agrees(outcome: Outcome, expected: Outcome, terms: Terms, tolerance: float) -> bool | None:
    truths = totals(expected)
    peaks: list[float] = [truth.abs().max().item() for truth in truths]
    sizes: list[float] = [
        max(pair) for pair in zip(peaks, uncancelled(expected, terms), strict=False)
    ]
    if not all(size < torch.inf for size in (*peaks, *sizes)) or peaks[0] == 0:
        return None  # an overflowed or all-zero result would let a wrong kernel through
    for value, truth, size in zip(totals(outcome), truths, sizes, strict=True):
        if not (value - truth).abs().max().item() <= tolerance * size:
            return False
    if isinstance(outcome, Result) and outcome.mask is not None and expected.mask is not None:
        # Values within a rounding of zero may fall on either side.
        return (outcome.mask != expected.mask).sum().item() <= 1 + outcome.mask.numel() // 16
    return True

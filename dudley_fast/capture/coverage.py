"""Counts the work of a model's first call, and warns if less than half of it is fused.

The graphs know their own, and layers outside any graph add theirs. A product that is written as a
function on the very line of a graph break goes uncounted.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.layers import WNLayer
from .recognise import original_class
from .request import findings_so_far

CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class Tally:
    def __init__(self) -> None:
        self.fused = self.total = 0.0

    def add(self, fused: float, total: float) -> None:
        self.fused += fused
        self.total += total


current: ContextVar[Tally | None] = ContextVar("dudley_fast_tally", default=None)


def is_of_interest(model: nn.Module) -> bool:
    """`explain` says it already, and a model in pure inference may well be trained otherwise."""
    return findings_so_far() is None and (model.training or torch.is_grad_enabled())


def is_counted_alone(module: nn.Module) -> bool:
    """Whether `note_call` knows its work."""
    return isinstance(module, WNLayer) or original_class(module) in CONVS


def note_call(module: Any, x: Any, y: Any) -> None:
    """Counts a layer that ran outside any graph. Only our own are then fused."""
    if (tally := current.get()) is None or type(y) is not Tensor:
        return
    if isinstance(module, WNLayer):
        images = x if getattr(module, "transposed", False) else y
        work = images.numel() * math.prod(module.weight_v.shape[1:])
        tally.add(work, work)
    else:  # reading `weight` may step a spectral norm
        images, width = (x, module.out_channels) if module.transposed else (y, module.in_channels)
        tally.add(0, images.numel() * math.prod(module.kernel_size) * width / module.groups)


@contextmanager
def warning_if_low(model: nn.Module) -> Iterator[None]:
    if current.get() is not None:  # an outer model speaks for it
        yield
        return
    token = current.set(tally := Tally())
    try:
        yield
    finally:
        current.reset(token)
    if tally.fused < tally.total / 2:
        warnings.warn(
            f"only {int(100 * tally.fused / tally.total)}% of the FLOPs of "
            f"{type(model).__name__}'s convs and matrix products are fused, so `accelerate` may "
            "gain little. `print(df.explain(model, x))` says why",
            stacklevel=4,
        )

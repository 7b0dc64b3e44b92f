"""A BatchNorm's backward sums, from the epilogue of the conv that makes its gradient.

The plan after the norm reads what the norm saved, and leaves the sums with the norm's node. They
count only if that node then gets the very gradient that they came from.
"""

from typing import Any

from torch import Tensor

from .. import _torch
from ..binding import NOTHING_SAVED, Saved
from ..layout import as_images
from ..plan.steps import SOURCE
from ..specs import Epilogue, Normalised
from .saved import recalled


def summing(kept: Normalised, slope: float | None) -> Epilogue:
    return Epilogue(slope=slope, mask=kept.mask, moments=True, partner=as_images(kept.x))


class Offer:
    """On the node of a norm whose result no hook can reach."""

    def __init__(self) -> None:
        self.left: tuple[Tensor, Tensor] | None = None

    def leave(self, gradient: Tensor, sums: Tensor) -> None:
        # While this alias lives, autograd adds any other gradient out of place.
        self.left = gradient.detach(), sums

    def take(self, gradient: Tensor) -> list[Tensor]:
        left, self.left = self.left, None
        if left is None or not _torch.has_storage(gradient):
            return []
        return [left[1]] if _torch.storage_id(gradient) == _torch.storage_id(left[0]) else []


def norm_before(ctx: Any) -> tuple[Offer | None, Saved]:
    """For a plan's node: any such norm that made its input, and what that saved."""
    node, passes = ctx.next_functions[0][0], ctx.passes
    offer = getattr(node, "dudley_fast_offer", None)
    if not (offer and passes.backend.waits_on_launches and passes.plan.slopes[SOURCE] is None):
        return None, NOTHING_SAVED
    return offer, recalled(node).first(1)

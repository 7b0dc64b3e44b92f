"""One gradient for two calls on the same parameters, as a critic's on real and on fake.

The later call's node runs first. If the earlier one's is still to come, that answers for both,
as in `handover.py`. What it is left depends on the back end:

    pairs      of the layers whose weights outweigh them, for one weight gradient and one projection
    gradients  where launches count, for one sum in place of autograd's one a parameter
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from .. import _torch
from ..backends.gpu.devices import current_stream
from ..binding import NOTHING_SAVED, Saved
from .engine import Grads
from .handover import Handover

LATEST: WeakValueDictionary[tuple[object, int, int], Any] = WeakValueDictionary()


def find_earlier_call(ctx: Any, first_parameter: Tensor) -> None:
    ctx.to_earlier = ctx.from_later = None
    if (kin := ctx.passes.kin) is None:
        return
    # Autograd would not know to make one stream wait for the other.
    key = kin, id(first_parameter), current_stream(first_parameter.get_device())
    if (earlier := LATEST.get(key)) is not None:
        ctx.to_earlier = earlier.from_later = Handover(earlier)
    LATEST[key] = ctx


def earlier_call_follows(ctx: Any) -> bool:
    """In this run of the engine, and to the very same parameters."""
    handover = ctx.to_earlier
    if handover is None or not handover.is_open():
        return False
    return bool(handover.node().next_functions[1:] == ctx.next_functions[1:])


def left_by_later_call(ctx: Any) -> tuple[Saved, Grads | None]:
    """Its pairs and its parameters' gradients."""
    left = ctx.from_later and ctx.from_later.take()
    return (left, None) if type(left) is Saved else (NOTHING_SAVED, left)


def summed(own: Sequence[Tensor | None], others: Sequence[Tensor | None] | None) -> Grads:
    """In one launch. `others` may be overwritten."""
    if others is None:
        return tuple(own)
    pairs = list(zip(others, own, strict=True))
    if both := [(a, b) for a, b in pairs if a is not None and b is not None]:
        _torch.add_to_each(*zip(*both, strict=True))
    return tuple([b if a is None else a for a, b in pairs])

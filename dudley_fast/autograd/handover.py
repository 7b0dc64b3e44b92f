"""One weight gradient for the two nodes of a plan that a penalty's backward pass goes through.

    dW_l = wgrad(u_(l-1), delta_l) + wgrad(a_(l-1), b_l)

The tangent pass has the first pair, and the plan's own backward pass the second. Both nodes have
edges to the parameters, so the later one can answer for both. No edge orders the two: if the
plan's node has run already, or is not going to, nothing is handed over.
"""

import weakref
from typing import Any, Generic, TypeVar

from .. import _torch

Left = TypeVar("Left")


class Handover(Generic[Left]):
    def __init__(self, node: Any) -> None:
        self.node = weakref.ref(node)
        self.left: dict[int, Left | None] = {}  # by run of the engine. None: the node has run

    def is_open(self) -> bool:
        run, node = _torch.engine_run(), self.node()
        is_awaited = run >= 0 and run not in self.left
        return is_awaited and node is not None and _torch.engine_will_execute(node)

    def leave(self, left: Left) -> None:
        self.left[_torch.engine_run()] = left

    def take(self) -> Left | None:
        run = _torch.engine_run()
        left, self.left[run] = self.left.get(run), None
        return left

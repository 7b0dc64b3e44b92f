"""Hooks and `retain_grad` on a plan's inner outputs.

To autograd, such a feature and the steps after it are one node, so it would show them only the
gradient that the feature gets from outside. A watched feature's whole gradient is formed here.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import _torch
from ..layout import from_images
from ..plan.plans import Plan


class Features:
    def __init__(self, plan: Plan, outputs: Sequence[Tensor]) -> None:
        self.plan, self.tensors = plan, list(map(weakref.ref, outputs[:-1]))
        self.hooks: dict[int, Mapping[int, Any]] = {}

    def takes_hooks_of(self, output: Tensor) -> bool:
        if output.output_nr < len(self.tensors):
            self.hooks[output.output_nr] = _torch.tensor_hooks(output)
        return output.output_nr in self.hooks

    def watched(self) -> dict[int, int]:
        """Their places among the outputs, by step."""
        return {
            self.plan.outputs[place].step: place
            for place, reference in enumerate(self.tensors)
            if self.hooks.get(place) or ((each := reference()) is not None and each.retains_grad)
        }

    def shown(self, place: int, whole: Tensor, from_outside: Tensor | None) -> Tensor:
        """`whole` after the hooks. Autograd has already retained the part `from_outside`."""
        form = self.plan.output_form(self.plan.outputs[place])
        grad = from_images(whole, *form)
        for hook in list(self.hooks.get(place, {}).values()):
            if (changed := hook(grad)) is not None:
                if (changed.shape, changed.dtype) != (grad.shape, grad.dtype):
                    raise RuntimeError("a hook has changed a feature's gradient's shape or dtype")
                grad = changed
        if (feature := self.tensors[place]()) is not None and feature.retains_grad:
            rest = grad if from_outside is None else grad - from_images(from_outside, *form)
            feature.grad = rest.clone() if feature.grad is None else feature.grad + rest
        return grad.reshape(whole.shape)

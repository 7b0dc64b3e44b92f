"""What the old weight norm's hook leaves as `.weight` on a fused layer, which needs none."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, reference


class LazyWeight(Tensor):
    """Has no memory. Whatever takes it gets the weight, computed there and then."""

    v: Tensor
    g: Tensor
    learning: tuple[bool, bool]  # which of them its history reaches

    def __new__(cls, v: Tensor, g: Tensor) -> "LazyWeight":
        weight: LazyWeight = _torch.tensor_without_memory(cls, v)
        weight.v, weight.g, weight.learning = v, g, (v.requires_grad, g.requires_grad)
        return weight

    def computed(self) -> Tensor:
        return _torch.weight_norm(self.v, self.g, 0)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _torch.tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]  # for C++ code

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.computed().detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().detach().__reduce_ex__(protocol)


class WithHistory(Function):
    """A custom Function takes its operands as they are, so the stand-in needs a history too."""

    @staticmethod
    def forward(ctx: Any, v: Tensor, g: Tensor) -> Tensor:
        ctx.operands = v, g  # not saved, because the stand-in outlasts optimiser steps
        return LazyWeight(v, g)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return reference.weight_norm_backward(grad, *ctx.operands)


# A stand-in keeps its v and g alive, and so their ids its own.
in_use: WeakValueDictionary[tuple[Any, ...], LazyWeight] = WeakValueDictionary()


def lazy_weight(v: Tensor, g: Tensor) -> Tensor:
    """One stand-in serves a layer from call to call, also while the layer is frozen for a step."""
    key = id(v), id(g), v.dtype, v.device
    weight, learning = in_use.get(key), (v.requires_grad, g.requires_grad)
    if weight is None or weight.learning not in (learning, (True, True)):
        with torch.inference_mode(False):  # which also turns autograd on
            weight = in_use[key] = WithHistory.apply(v, g)
    return weight

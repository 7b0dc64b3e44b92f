"""A layer's `.weight`: computed on each access, and loud when it is written to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch

MESSAGE = (
    "`weight` is computed from weight_g and weight_v, so writing to it would change nothing. "
    "Use `layer.set_weight(values)`, as in `layer.set_weight(torch.randn_like(layer.weight) / 50)`"
)


class DerivedWeight(Tensor):
    """Reads as an ordinary tensor. A write raises, also through `.data`, a view or `nn.init`."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        guarded = [value for value in (*args, *kwargs.values()) if isinstance(value, cls)]
        with _torch.subclasses_off():
            before = [(_torch.version_of(weight), weight.data_ptr()) for weight in guarded]
            result = func(*args, **kwargs)
            if before != [(_torch.version_of(weight), weight.data_ptr()) for weight in guarded]:
                raise RuntimeError(MESSAGE)
            if type(result) is Tensor and any(shares_memory(result, each) for each in guarded):
                return result.as_subclass(cls)
        return result


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.layout == torch.strided and a.untyped_storage() is b.untyped_storage()

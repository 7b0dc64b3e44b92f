"""What a tensor is apart from its values, and trees of tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import span_in_bytes


class Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return span_in_bytes(self.shape, self.strides, self.dtype.itemsize)


def form_of(tensor: Tensor) -> Form:
    return Form(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def mapped(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, of tuples and lists, with `function` applied to its leaves of one `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if not isinstance(tree, tuple | list):
        return tree
    members = [mapped(kind, function, member) for member in tree]
    return tree._make(members) if hasattr(tree, "_make") else type(tree)(members)


def leaves(kind: type, tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(kind, found.append, tree)
    return found

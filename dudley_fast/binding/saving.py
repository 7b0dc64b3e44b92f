"""What one pass leaves for later ones: flat tensors for autograd to keep, and their layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import checks
from .forms import Form, form_of, mapped


@dataclass(eq=False, slots=True)
class Slot:
    """A tree's leaf: one of the flat tensors, or a `part` of one that holds several."""

    index: int
    part: Form | None = None
    offset: int = 0


@dataclass(eq=False, slots=True)
class Layout:
    """One saved tree. A replay gives the same object each time, so later passes can be bound."""

    template: Any
    forms: Sequence[Form]
    is_replayed: bool = False

    def opened(self, tensors: Sequence[Tensor]) -> Any:
        def leaf(slot: Slot) -> Tensor:
            if slot.part is None:
                return whole[slot.index]
            start = whole[slot.index][slot.offset :].view(slot.part.dtype)
            return start.as_strided(slot.part.shape, slot.part.strides)

        whole = list(map(in_form, tensors, self.forms))
        return mapped(Slot, leaf, self.template)


class Saved(NamedTuple):
    layouts: tuple[Layout, ...] = ()
    tensors: tuple[Tensor, ...] = ()

    def trees(self) -> list[Any]:
        flat = iter(self.tensors)
        return [layout.opened([next(flat) for _ in layout.forms]) for layout in self.layouts]

    def first(self, count: int) -> "Saved":
        layouts = self.layouts[:count]
        return Saved(layouts, self.tensors[: sum([len(layout.forms) for layout in layouts])])

    def apart(self) -> list["Saved"]:
        """One for each tree."""
        flat = iter(self.tensors)
        return [Saved((each,), tuple(islice(flat, len(each.forms)))) for each in self.layouts]

    def joined(self, other: "Saved") -> "Saved":
        return Saved(self.layouts + other.layouts, self.tensors + other.tensors)


NOTHING_SAVED = Saved((Layout((), (), is_replayed=True),))  # an empty tree


def flattened(trees: Sequence[Any]) -> Saved:
    layouts, tensors = [], list[Tensor]()

    def slot(tensor: Tensor) -> Slot:
        tensors.append(tensor)
        return Slot(len(tensors) - 1 - start)

    for tree in trees:
        start = len(tensors)
        template = mapped(Tensor, slot, tree)
        layouts.append(Layout(template, list(map(form_of, tensors[start:]))))
    return Saved(tuple(layouts), tuple(tensors))


def in_form(tensor: Tensor, form: Form) -> Tensor:
    """A saved-tensor hook may give back another layout, which the kernels would not notice."""
    if form_of(tensor) == form:
        return tensor
    if tensor.shape != form.shape:
        raise RuntimeError(
            f"a tensor that was saved for the backward pass with shape {tuple(form.shape)} "
            f"now has shape {tuple(tensor.shape)}"
        )
    # Only a caller's tensor can be broadcast, and the kernels are never given one as it is.
    blank = torch.empty(form.shape, dtype=form.dtype, device=form.device)
    if 0 not in form.strides:
        blank = blank.new_empty_strided(form.shape, form.strides)
    return blank.copy_(tensor)


def in_plain_copy(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if its values do not lie at its address."""
    if checks.in_plain_memory([tensor]):
        return tensor
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    blank.copy_(tensor.to_dense())
    return blank

"""What a Function keeps for its backward pass, and the checks on it when that pass begins.

In between, a saved-tensor hook may return another layout, an optimiser may step, and sharding may
release a parameter's memory. The kernels would notice none of it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..specs import Filters, Layer
from .schedule import Stage


def forms(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """`save_for_backward`, which frees them in time and lets checkpointing drop them."""
    ctx.forms = forms(tensors)
    ctx.save_for_backward(*tensors)


def restored(ctx: Any) -> Sequence[Any]:
    """The saved tensors, in plain memory and in the form that they had."""
    tensors: Sequence[Any] = ctx.saved_tensors
    if checks.in_plain_memory(tensors) and forms(tensors) == ctx.forms:
        return tensors
    return [form and in_form(t, *form) for t, form in zip(tensors, ctx.forms, strict=True)]


def in_form(
    tensor: Tensor,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    if tensor.shape != shape:
        raise RuntimeError(
            f"a tensor that was saved for the backward pass with shape {tuple(shape)} "
            f"now has shape {tuple(tensor.shape)}"
        )
    if checks.in_plain_memory([tensor]) and forms([tensor]) == [(shape, strides, dtype, device)]:
        return tensor
    # Only a caller's tensor can be broadcast, and the kernels are never given one as it is.
    blank = torch.empty(shape, dtype=dtype, device=device)
    if 0 not in strides:
        blank = blank.new_empty_strided(shape, strides)
    return blank.copy_(tensor.to_dense())


def marks(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [
        None if t is None else (t.shape, t.dtype, t.device, 0 if t.is_inference() else t._version)
        for t in tensors
    ]


class Parameters:
    """Biases and weight norms' v and g. As in eager, they may change unless they are read again."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.tensors = [
            tensor for _, _, v, g, bias in layers for tensor in (None if g is None else v, g, bias)
        ]
        self.marks = marks(self.tensors)

    def of_layer(self, k: int) -> list[Tensor | None]:
        return self.tensors[3 * k : 3 * k + 3]

    def take_copies(self) -> None:
        """With their history, if they are still as the forward pass saw them."""
        if marks(self.tensors) == self.marks and checks.in_plain_memory(self.tensors):
            self.tensors = [None if tensor is None else tensor.clone() for tensor in self.tensors]
            self.marks = marks(self.tensors)

    def require(self, norms: Iterable[int], biases: Iterable[int] = ()) -> None:
        """Raises unless these layers' are as the forward pass saw them."""
        places = [3 * k + j for k in norms for j in (0, 1)] + [3 * k + 2 for k in biases]
        tensors = [self.tensors[place] for place in places]
        as_seen = marks(tensors) == [self.marks[place] for place in places]
        if not (as_seen and checks.in_plain_memory(tensors)):
            raise RuntimeError(
                "a parameter that this gradient needs has been modified by an inplace operation, "
                "or given other data, since the forward pass"
            )


def is_alias(weight: Tensor, v: Tensor) -> bool:
    return weight.data_ptr() == v.data_ptr()


def save_stages(ctx: Any, stages: Sequence[Stage], source: Tensor, *others: Tensor) -> None:
    ctx.parameters = Parameters([stage.layer for stage in stages])
    ctx.sizes = [stage.input_size for stage in stages]
    tensors: list[Tensor | None] = []
    for layer, filters, _, mask, kept in stages:
        # Eager keeps the weight that it computed, whatever becomes of `v`. Only an input's gradient
        # can use that: the parameters' own need `v` as it was.
        outlives_v = (source.requires_grad and ctx.plan.from_outside) or not layer.v.requires_grad
        if outlives_v and filters.scale is not None and is_alias(filters.weight, layer.v):
            filters = filters._replace(weight=filters.weight.clone())
        tensors += layer.v if layer.g is None else None, *filters, mask, kept
    save(ctx, source, *others, *tensors)


def restored_stages(ctx: Any) -> tuple[list[Stage], Sequence[Tensor]]:
    """The stages and the other tensors. Read no parameter before `ctx.parameters.require`."""
    tensors, each = restored(ctx), 3 + len(Filters._fields)
    first = len(tensors) - each * len(ctx.sizes)
    stages = []
    for k, (shape, size) in enumerate(zip(ctx.plan.shapes, ctx.sizes, strict=True)):
        v, g, bias = ctx.parameters.of_layer(k)
        plain, *filters, mask, kept = tensors[first + each * k : first + each * (k + 1)]
        layer = Layer._make((*shape, plain if g is None else v, g, bias))
        stages.append(Stage(layer, Filters(*filters), size, mask, kept))
    return stages, tensors[:first]


def save_for_tangent(ctx: Any, stages: Sequence[Stage], *others: Tensor) -> None:
    """`save_stages`, for a tangent pass. It reads the biases, which eager's backward never does."""
    save_stages(ctx, stages, *others)
    ctx.biases = [
        layer.bias.clone() if filters.bias is None and layer.bias is not None else filters.bias
        for layer, filters, *_ in stages
    ]


def for_tangent(ctx: Any, stages: Sequence[Stage], wanted: Sequence[int]) -> Sequence[Stage]:
    """`stages`, fit for a tangent pass and for the `wanted` gradients."""
    ctx.parameters.require(norms=wanted)
    pairs = zip(stages, ctx.biases, strict=True)
    return [Stage(Layer(*stage.layer[:4], bias), *stage[1:]) for stage, bias in pairs]

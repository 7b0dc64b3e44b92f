"""A training step for a model whose loss is unknown, with inputs and outputs of any structure."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def tensors_in(tree: Any) -> list[Tensor]:
    """In containers, dataclasses and other objects, depth first, and each once."""
    found, seen, waiting = [], set(), [tree]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            found.append(value)
        else:
            waiting += reversed(members(value))
    return found


def members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, type | ModuleType):
        return []
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    return list(getattr(value, "__dict__", {}).values())


def with_tensors(tree: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    return copy.deepcopy(tree, {id(tensor): replace(tensor) for tensor in tensors_in(tree)})


def own_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class Step:
    """One forward and backward pass. Each output's gradient is random, and the same every time."""

    def __init__(
        self,
        model: nn.Module,
        arguments: Any,
        penalty: Callable[..., Any] | None,
        seeds: dict[Any, Tensor],
        device: torch.device,
    ) -> None:
        self.model, self.arguments, self.penalty = model, arguments, penalty
        self.seeds, self.device = seeds, device
        self.leaves = [t for t in (*model.parameters(), *tensors_in(arguments)) if t.requires_grad]
        self.returns_scores = False  # alone, which lets `scores_and_r1` see the model itself

    def outputs(self) -> list[Tensor]:
        args, kwargs = with_tensors(self.arguments, Tensor.clone)  # the model may write to them
        if self.penalty is None:
            return self.returned(args, kwargs)
        if self.returns_scores and len(args) == 1 and not kwargs:
            return list(self.penalty(self.model, args[0]))
        return list(self.penalty(lambda x: self.returned((x, *args[1:]), kwargs)[0], args[0]))

    def returned(self, args: Any, kwargs: Any) -> list[Tensor]:
        returned = self.model(*args, **kwargs)
        self.returns_scores = isinstance(returned, Tensor)
        if outputs := [t for t in tensors_in(returned) if t.is_floating_point() or t.is_complex()]:
            return outputs
        raise TypeError(f"model returned no floating-point tensor in its {type(returned).__name__}")

    def seed(self, index: int, output: Tensor) -> Tensor:
        if (key := (index, output.shape, output.dtype)) not in self.seeds:
            generator = torch.Generator().manual_seed(index)
            values = torch.randn(output.shape, generator=generator, device="cpu")
            self.seeds[key] = torch.empty_like(output).copy_(values)
        return self.seeds[key]

    def __call__(self) -> tuple[list[Tensor], list[Tensor | None]]:
        outputs, kind = self.outputs(), self.device.type
        wanted = {k: output for k, output in enumerate(outputs) if output.requires_grad}
        casts = torch.is_autocast_enabled(kind)
        if casts:
            torch.clear_autocast_cache()  # as the end of a training step's own autocast does
        if not (wanted and self.leaves and torch.is_grad_enabled()):
            return outputs, []
        for leaf in self.leaves:
            leaf.grad = None
        seeds = [self.seed(*each) for each in wanted.items()]
        # R1's own copy of the input needs no gradient. Reentrant checkpoints refuse such a list.
        inputs = self.leaves if self.penalty else None
        with torch.autocast(kind, enabled=False) if casts else nullcontext():
            torch.autograd.backward(list(wanted.values()), seeds, inputs=inputs)
        return outputs, [leaf.grad for leaf in self.leaves]

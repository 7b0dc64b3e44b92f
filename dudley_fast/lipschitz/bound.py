"""`lipschitz_bound`."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch, checks
from ..capture.breaks import CaptureError
from ..capture.capturing import Captured, captured_graph
from ..convert.accelerated import unwrapped
from ..convert.copying import copied
from .propagation import LayerBound, Propagation
from .rules import NoKnownBound
from .search import steepest_slope

# How far float32's rounding may lift a slope that the search finds.
SEARCH_ROUNDING = 1.001


class LipschitzBound(NamedTuple):
    upper: float
    lower: float
    layers: list[LayerBound]

    def __str__(self) -> str:
        rows = [("layer", "op", "constant", "so far")] + [
            (name, op, "" if constant is None else f"{constant:.4g}", f"{so_far:.4g}")
            for name, op, constant, so_far in self.layers
        ]
        names, ops = (max(len(row[k]) for row in rows) for k in (0, 1))
        lines = [f"{a:<{names}}  {b:<{ops}}  {c:>10}  {d:>10}" for a, b, c, d in rows]
        summary = f"Lipschitz constant: at most {self.upper:.4g}, and at least {self.lower:.4g}"
        return "\n".join([*lines, summary])


def lipschitz_bound(
    model: nn.Module, input_shape: Sequence[int], samples: Tensor | None = None
) -> LipschitzBound:
    """Bounds on `model`'s Lipschitz constant in the 2-norm, for one sample of `input_shape`.

    The upper one is certified. The lower one is the steepest slope that a search finds, which
    also starts from any `samples`. An op with no known bound raises `NoKnownBound`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if not isinstance(input_shape, Sequence):
        raise TypeError(f"input_shape must be a tuple of sides, not {input_shape!r}")
    shape = tuple(checks.whole_number("input_shape", side, least=1) for side in input_shape)
    if samples is not None and samples.shape[1:] != shape:
        raise ValueError(f"samples must be a batch of shape {shape}, not {tuple(samples.shape)}")
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
    ):
        return bounds_of(copied(unwrapped(model)).cpu().requires_grad_(False), shape, samples)


def bounds_of(model: nn.Module, shape: tuple[int, ...], samples: Tensor | None) -> LipschitzBound:
    tensors = itertools.chain(model.parameters(), model.buffers())
    dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
    for name, values in model.to(dtype).state_dict().items():
        if isinstance(values, Tensor) and not values.isfinite().all():
            raise NoKnownBound(name, "is not finite")
    x = torch.zeros(1, *shape, dtype=dtype)
    # A call may change the model, as spectral norm's does. Both bounds are those of the next one.
    before = {tensor: tensor.clone() for tensor in held_tensors(model)}
    captured, inputs, places = captured_call(model, x)
    propagation = Propagation(captured, inputs, x)

    def inputs_at(value: Tensor) -> list[Any]:
        return [
            value if each is x else before[each].clone() if each in before else each
            for each in inputs
        ]

    def function(value: Tensor) -> Tensor:
        values = propagation.module(*inputs_at(value))
        return torch.cat([values[k].flatten() for k in places])

    with torch.no_grad():
        propagation.run(*inputs_at(x))
    outputs: Any = propagation.graph.output_node().args[0]
    upper = math.hypot(*(propagation.bounds.get(outputs[k], 0.0) for k in places))
    lower = steepest_slope(function, x, samples) if places else 0.0
    if lower > upper * SEARCH_ROUNDING:
        why = f"has a slope of {lower:.4g}, although its ops should allow only {upper:.4g}"
        raise NoKnownBound(type(model).__name__, why)
    return LipschitzBound(upper, min(lower, upper), propagation.layers[1:])


def held_tensors(model: nn.Module) -> list[Tensor]:
    held = _torch.tree_leaves([vars(module) for module in model.modules()])
    return [value for value in held if isinstance(value, Tensor)]


def captured_call(model: nn.Module, x: Tensor) -> Captured:
    what = f"{type(model).__name__} on one sample of shape {tuple(x.shape[1:])}"
    strangers: list[str] = []
    nn.Module.register_forward_hook(model, lambda _, inputs, output: tensors_in(output, strangers))
    try:
        with torch.enable_grad():
            captured = captured_graph(model, x)
    except CaptureError as error:
        raise NoKnownBound(what, f"could not be captured: {error}") from error
    if strangers:
        why = "return tensors, in tuples, lists, dicts or dataclasses"
        raise NoKnownBound(what, f"returns a {strangers[0]}, which may hide outputs: {why}")
    return captured


def tensors_in(output: Any, strangers: list[str]) -> list[Tensor]:
    """Notes in `strangers` the types that it cannot look into."""
    tensors = []
    for leaf in _torch.tree_leaves(output):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif leaf is None or isinstance(leaf, (int, float, str)):
            continue
        elif dataclasses.is_dataclass(leaf):
            fields = [getattr(leaf, field.name) for field in dataclasses.fields(leaf)]
            tensors += tensors_in(fields, strangers)
        else:
            strangers.append(type(leaf).__name__)
    return tensors

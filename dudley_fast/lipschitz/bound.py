"""`lipschitz_bound`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import checks
from ..convert.accelerated import unwrapped
from ..convert.capture import CaptureError, captured_graph
from ..convert.copying import copied
from .propagation import LayerBound, Propagation
from .rules import NoKnownBound
from .search import steepest_slope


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
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        return bounds_of(copied(unwrapped(model)).cpu().requires_grad_(False), shape, samples)


def bounds_of(model: nn.Module, shape: tuple[int, ...], samples: Tensor | None) -> LipschitzBound:
    tensors = itertools.chain(model.parameters(), model.buffers())
    dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
    for name, values in model.to(dtype).state_dict().items():
        if isinstance(values, Tensor) and not values.isfinite().all():
            raise NoKnownBound(name, "is not finite")
    x = torch.zeros(1, *shape, dtype=dtype)
    try:
        with torch.enable_grad():
            captured, inputs, places = captured_graph(model, x)
    except CaptureError as error:
        raise NoKnownBound(
            f"{type(model).__name__} on one sample of shape {shape}",
            f"could not be captured: {error}",
        ) from error

    propagation = Propagation(captured, inputs, x)
    with torch.no_grad():
        propagation.run(*inputs)
    outputs: Any = propagation.graph.output_node().args[0]
    upper = math.hypot(*(propagation.bounds.get(outputs[k], 0.0) for k in places))

    def function(value: Tensor) -> Tensor:
        values = propagation.module(*(value if each is x else each for each in inputs))
        return torch.cat([values[k].flatten() for k in places])

    return LipschitzBound(upper, steepest_slope(function, x, samples), propagation.layers[1:])

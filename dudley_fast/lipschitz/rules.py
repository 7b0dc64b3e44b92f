"""Each op's Lipschitz constant in the 2-norm, from the values of its arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .. import reference
from ..autograd.library import as_geometry
from ..capture.graph.nodes import Call, description, per_axis
from ..capture.graph.ops import Kind
from ..plan.geometry import Size, conv_geometry
from .conv_norm import ROUNDING_MARGIN, conv_norm, largest_singular_values

IN_TRAINING = "is in training mode; call `model.eval()` first"


class NoKnownBound(ValueError):
    """The model has an op whose Lipschitz constant is unknown, or infinite."""

    def __init__(self, what: Node | str, why: str = "has no known Lipschitz bound") -> None:
        super().__init__(f"{what if isinstance(what, str) else description(what)} {why}")


def largest(values: Tensor | float) -> float:
    return float(torch.as_tensor(values, dtype=torch.float64).abs().max())


def constant_of(
    node: Node, call: Call, y: Any, rerun: Callable[[Tensor], Tensor], floor: float
) -> float:
    """For an op whose `input` alone varies, and is at least `floor`. `call` holds values."""
    (op, given), x = call, call.given["input"]
    match op.kind:
        case Kind.POINTWISE if y.shape == x.shape:  # a clamp's limits may broadcast it
            return op.slope or slope_by_arguments(node, call, floor)
        case Kind.DROPOUT | Kind.OTHER if given.get("training"):
            raise NoKnownBound(node, IN_TRAINING)
        case Kind.COPY | Kind.PICK | Kind.DROPOUT:
            return 1.0
        case Kind.RESHAPE if y.dtype == x.dtype:
            return 1.0
        case Kind.MIX if op.name == "interpolate" and given["mode"] in ("bicubic", "lanczos"):
            raise NoKnownBound(node, f'has no known Lipschitz bound in mode "{given["mode"]}"')
        case Kind.MIX:
            return schur_bound(rerun, x)
        case Kind.MAX_POOL if isinstance(y, Tensor):
            return math.sqrt(windows_over_a_pixel(given, op.last_axes))
        case Kind.MATRIX if (weight := given["weight" if "weight" in given else "other"]).ndim <= 2:
            matrix = torch.atleast_2d(weight).double()
            return float(largest_singular_values(matrix)) * ROUNDING_MARGIN
        case Kind.CONV if op.name == "layer":
            v, g, geometry = given["v"], given["g"], as_geometry(given["geometry"])
            weight = v if g is None else reference.weight_norm(v.double(), g.double())
            norm = conv_norm(weight, geometry, sides(x, 2), sides(y, 2))
            return norm * max(1.0, given["slope"] or 0.0)
        case Kind.CONV if given["weight"].ndim < 5:
            return any_conv_norm(given, x, y)
        case Kind.OTHER if op.name == "batch_norm":
            gain = 1 if given["weight"] is None else given["weight"]
            spread = given["running_var"].double() + given["eps"]
            return largest(gain * spread.rsqrt()) * ROUNDING_MARGIN
    raise NoKnownBound(node)


def slope_by_arguments(node: Node, call: Call, floor: float) -> float:
    op, given = call
    match op.name:
        case "leaky_relu":
            return max(1.0, largest(given["negative_slope"]))
        case "prelu":
            return max(1.0, largest(given["weight"]))
        case "elu" if (inner := given.get("input_scale", 1)) >= 0:
            return largest(given.get("scale", 1)) * max(1.0, largest(given["alpha"] * inner))
        case "softplus" if given["threshold"] >= 20:  # a lower one makes it jump
            return 1.0
        case "log" | "log1p":
            if (least := floor + (op.name == "log1p")) <= 0:
                raise NoKnownBound(node, "needs an argument that is known to stay above 0")
            return 1 / least
    raise NoKnownBound(node)


def smallest(values: Tensor | float) -> float:
    return float(torch.as_tensor(values, dtype=torch.float64).min())


def floor_of(call: Call, floor: float) -> float:
    """The least value of a one-tensor op's result, which is what `log` needs to know."""
    op, given = call
    if op.name == "softplus":
        return 0.0 if given["beta"] > 0 else -math.inf
    if op.name in ("clamp", "clamp_min"):
        low, high = given["min"], given.get("max")
        floor = floor if low is None else max(floor, smallest(low))
        return floor if high is None else min(floor, smallest(high))
    return op.floor


def sides(x: Tensor, axes: int) -> Size:
    return (x.shape[-2] if axes == 2 else 1), x.shape[-1]


def windows_over_a_pixel(given: dict[str, Any], axes: int) -> int:
    kernel = given["kernel_size"]
    options = kernel, given["stride"] or kernel, given["dilation"]
    by_axis = zip(*(per_axis(option, axes) for option in options), strict=True)
    return math.prod(math.ceil(k * math.gcd(s, d) / s) for k, s, d in by_axis)


def schur_bound(op: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """The root of the largest row sum times the largest column sum."""
    with torch.enable_grad():
        ones = torch.ones_like(like, dtype=torch.float64, requires_grad=True)
        y = op(ones)
        (columns,) = torch.autograd.grad(y.sum(), ones)
    return math.sqrt(largest(y.detach() - op(torch.zeros_like(ones))) * largest(columns))


def any_conv_norm(given: dict[str, Any], x: Tensor, y: Tensor) -> float:
    weight, padding = given["weight"], given["padding"]
    axes = weight.ndim - 2
    dilation = per_axis(given["dilation"], axes)
    if isinstance(padding, str):
        reaches = zip(weight.shape[2:], dilation, strict=True)
        padding = [d * (k - 1) // 2 if padding == "same" else 0 for k, d in reaches]
    options = per_axis(given["stride"], axes), per_axis(padding, axes), dilation
    geometry = conv_geometry(weight.shape, *options, given["groups"])
    if "output_padding" in given:  # a transposed conv has its adjoint's norm
        x, y = y, x
    return conv_norm(weight, geometry, sides(x, axes), sides(y, axes))

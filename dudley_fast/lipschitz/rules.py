"""Each op's Lipschitz constant in the 2-norm, from its node and the values of its arguments."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .. import reference
from ..autograd.library import as_geometry
from ..convert.graph.nodes import argument, description, op_name, per_axis
from ..geometry import Size, conv_geometry
from .conv_norm import ROUNDING_MARGIN, conv_norm, largest_singular_values

Argument = Callable[..., Any]  # (position, name, default) to a value

SLOPES = {"sigmoid": 0.25, "selu": 1.7581, "gelu": 1.129, "silu": 1.0999} | dict.fromkeys(
    (
        *("relu", "relu6", "hardtanh", "clamp", "clamp_min", "abs", "neg", "tanh", "sin", "cos"),
        *("log_sigmoid", "contiguous", "clone", "detach", "amax", "chunk", "split"),
    ),
    1.0,
)
CASTS = {"to", "type_as", "float", "double"}
# Linear, with no negative coefficient.
AVERAGES = re.compile(
    "view|view_as|reshape|flatten|unflatten|squeeze|unsqueeze|permute|transpose|flip|getitem|expand"
    "|repeat|pad|sum|mean|interpolate|pixel_(un)?shuffle|(adaptive_)?avg_pool[123]d"
)


class NoKnownBound(ValueError):
    """The model has an op whose Lipschitz constant is unknown, or infinite."""

    def __init__(self, what: Node | str, why: str = "has no known Lipschitz bound") -> None:
        super().__init__(f"{what if isinstance(what, str) else description(what)} {why}")


def largest(values: Tensor | float) -> float:
    return float(torch.as_tensor(values, dtype=torch.float64).abs().max())


def constant_of(
    node: Node,
    value_of: Callable[[Any], Any],
    y: Any,
    rerun: Callable[[Tensor], Tensor],
    floor: float,
) -> float:
    """For an op on one varying tensor, its first argument, whose values are at least `floor`."""

    def given(position: int, name: str, default: Any = None) -> Any:
        return value_of(argument(node, position, name, default))

    name, x = op_name(node) or "", given(0, "input")
    if name in SLOPES or name in CASTS:
        if isinstance(y, Tensor) and (not y.is_floating_point() or y.numel() > x.numel()):
            raise NoKnownBound(node)
        return SLOPES.get(name, 1.0)
    if name in ("leaky_relu", "elu", "prelu"):
        keyword = {"leaky_relu": "negative_slope", "elu": "alpha", "prelu": "weight"}[name]
        return max(1.0, largest(given(1, keyword, 1.0)))
    if name == "softplus" and given(2, "threshold", 20) >= 20:  # a lower one makes it jump
        return 1.0
    if name in ("log", "log1p"):
        if (least := floor + (name == "log1p")) <= 0:
            raise NoKnownBound(node, "needs an argument that is known to stay above 0")
        return 1 / least
    if re.fullmatch("dropout([123]d)?|batch_norm", name):
        if given(5 if name == "batch_norm" else 2, "training", name != "batch_norm"):
            raise NoKnownBound(node, "is in training mode; call `model.eval()` first")
        if name != "batch_norm":
            return 1.0
        gain, spread = (
            given(3, "weight"),
            (given(2, "running_var").double() + given(7, "eps", 1e-5)),
        )
        return largest((1 if gain is None else gain) * spread.rsqrt()) * ROUNDING_MARGIN
    if re.fullmatch("max_pool[123]d", name) and isinstance(y, Tensor):
        return math.sqrt(windows_over_a_pixel(given, int(name[-2])))
    if AVERAGES.fullmatch(name) and y.dtype == x.dtype:
        if name == "interpolate" and given(3, "mode") in ("bicubic", "lanczos"):
            raise NoKnownBound(node, f'has no known Lipschitz bound in mode "{given(3, "mode")}"')
        return schur_bound(rerun, x)
    if name in ("linear", "matmul") and (weight := given(1, "weight")).ndim <= 2:
        return float(largest_singular_values(torch.atleast_2d(weight).double())) * ROUNDING_MARGIN
    if name == "layer":
        v, g, geometry = given(1, "v"), given(2, "g"), as_geometry(given(4, "geometry"))
        weight = v if g is None else reference.weight_norm(v.double(), g.double())
        return conv_norm(weight, geometry, sides(x, 2), sides(y, 2)) * max(
            1, given(5, "slope") or 0
        )
    if re.fullmatch("conv(_transpose)?[12]d", name):
        return any_conv_norm(given, x, y, transposed="transpose" in name)
    raise NoKnownBound(node)


def floor_of(node: Node, value_of: Callable[[Any], Any], floor: float) -> float:
    """The least value of a one-tensor op's result, which is what `log` needs to know."""
    name = op_name(node)
    if name == "softplus":
        return 0.0 if value_of(argument(node, 1, "beta", 1)) > 0 else -math.inf
    if name in ("clamp", "clamp_min"):
        low, high = (value_of(argument(node, *place)) for place in ((1, "min"), (2, "max")))
        floor = floor if low is None else max(floor, float(torch.as_tensor(low).min()))
        return floor if high is None else min(floor, float(torch.as_tensor(high).min()))
    return {"relu": 0.0, "abs": 0.0, "sigmoid": 0.0, "tanh": -1.0}.get(name or "", -math.inf)


def sides(x: Tensor, axes: int) -> Size:
    return (x.shape[-2] if axes == 2 else 1), x.shape[-1]


def windows_over_a_pixel(given: Argument, axes: int) -> int:
    kernel = given(1, "kernel_size")
    options = kernel, given(2, "stride") or kernel, given(4, "dilation", 1)
    by_axis = zip(*(per_axis(option, axes) for option in options), strict=True)
    return math.prod(math.ceil(k * math.gcd(s, d) / s) for k, s, d in by_axis)


def schur_bound(op: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """The root of the largest row sum times the largest column sum."""
    with torch.enable_grad():
        ones = torch.ones_like(like, dtype=torch.float64, requires_grad=True)
        y = op(ones)
        (columns,) = torch.autograd.grad(y.sum(), ones)
    return math.sqrt(largest(y.detach() - op(torch.zeros_like(ones))) * largest(columns))


def any_conv_norm(given: Argument, x: Tensor, y: Tensor, transposed: bool) -> float:
    weight = given(1, "weight")
    axes = weight.ndim - 2
    dilation = per_axis(given(7 if transposed else 5, "dilation", 1), axes)
    padding = given(4, "padding", 0)
    if isinstance(padding, str):
        reaches = zip(weight.shape[2:], dilation, strict=True)
        padding = [d * (k - 1) // 2 if padding == "same" else 0 for k, d in reaches]
    options = per_axis(given(3, "stride", 1), axes), per_axis(padding, axes), dilation
    geometry = conv_geometry(weight.shape, *options, given(6, "groups", 1))
    x, y = (y, x) if transposed else (x, y)  # an operator has its adjoint's norm
    return conv_norm(weight, geometry, sides(x, axes), sides(y, axes))

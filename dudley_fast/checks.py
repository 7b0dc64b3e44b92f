"""Argument checks. Each error names the argument at fault."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import get_args

import torch
from torch import Tensor

from .geometry import Geometry, Size
from .specs import Bound, Layer, Norm, Objective

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
BOUNDS = ("linear", "tanh", "softplus", None)

Ints = int | Sequence[int]


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def per_axis(name: str, value: Ints, axes: int, least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(f"{name} must be one integer or one for each of {axes} axes, not {value}")
    return tuple(whole_number(name, each, least) for each in values) * (axes // len(values))


def non_negative(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)


def slope(negative_slope: float | None) -> float | None:
    """A slope below zero is refused: backward reads the input's sign from the output's."""
    return None if negative_slope is None else non_negative("negative_slope", negative_slope)


def one_of(name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def float_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must have dtype float32, bfloat16, float16 or float64, not {value.dtype}"
        )


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on device {value.device}, but {other_name} is on {other.device}"
        )


def same_dtype(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.dtype != other.dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, but {other_name} has {other.dtype}")


def parameters(v: Tensor, g: Tensor, bias: Tensor | None, dimensions: int) -> None:
    float_tensor("v", v)
    if v.ndim != dimensions or v.numel() == 0:
        raise ValueError(
            f"v must have {dimensions} non-empty dimensions, not shape {tuple(v.shape)}"
        )
    float_tensor("g", g)
    if g.shape[:1] != v.shape[:1] or g.numel() != len(v):
        raise ValueError(f"g must hold one gain for each of {len(v)} filters, not {tuple(g.shape)}")
    if bias is not None:
        float_tensor("bias", bias)
        if bias.shape != (len(v),):
            raise ValueError(f"bias must have shape ({len(v)},), not {tuple(bias.shape)}")


def operands(x: Tensor, layer: Layer, casts: bool) -> None:
    """`casts` is whether autocast will bring `x` and the weights to one dtype."""
    v = layer.v
    same_device("x", x, "the weight v", v)
    if not casts or v.dtype == torch.float64:
        same_dtype("x", x, "the weight v", v)
    for name, value in (("g", layer.g), ("bias", layer.bias)):
        if value is not None:
            same_device(name, value, "v", v)
            same_dtype(name, value, "v", v)


def conv_input(channels: int, size: Size, geometry: Geometry) -> None:
    if channels != geometry.in_channels:
        raise ValueError(f"x has {channels} channels, but the layer takes {geometry.in_channels}")
    if min(*size, *geometry.output_size(size)) < 1:
        raise ValueError(
            f"x is {size[0]} x {size[1]}: too small for kernel {geometry.kernel} "
            f"with dilation {geometry.dilation} and padding {geometry.padding}"
        )


def scores(name: str, value: Tensor) -> None:
    float_tensor(name, value)
    if value.numel() == 0:
        raise ValueError(f"{name} is empty, and an empty batch has no mean")


def objective(
    bound: Bound, gamma: float, dv_weight: float, r1_weight: float, norm: Norm
) -> Objective:
    one_of("bound", bound, BOUNDS)
    one_of("norm", norm, get_args(Norm))
    return Objective(
        bound,
        non_negative("gamma", gamma),
        non_negative("dv_weight", dv_weight),
        non_negative("r1_weight", r1_weight),
        norm,
    )


def multiplier(value: float | None, bound: Bound) -> float:
    """A separating critic settles at rms = gamma + 1 / multiplier, which tanh must keep below 1."""
    if value is None:
        return 10.0 if bound == "tanh" else 1.0
    return non_negative("multiplier", value)


def padding(value: Ints | str, stride: Sequence[int]) -> tuple[int, ...] | str:
    """One number for each axis, or "same"."""
    if not isinstance(value, str):
        return per_axis("padding", value, len(stride), least=0)
    one_of("padding", value, ("same", "valid"))
    if value == "valid":
        return (0,) * len(stride)
    if max(stride) > 1:
        raise ValueError(f'padding="same" needs stride 1, not {tuple(stride)}')
    return value


def groups(value: int, channels: int, channels_name: str) -> int:
    if channels % whole_number("groups", value, least=1):
        raise ValueError(f"groups ({value}) must divide {channels_name} ({channels})")
    return int(value)


def batch(name: str, value: Tensor) -> None:
    float_tensor(name, value)
    if value.ndim == 0:
        raise ValueError(f"{name} must be a batch of samples, but has no dimensions")

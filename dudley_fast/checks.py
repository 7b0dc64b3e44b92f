"""Argument checks. Each error names the argument at fault."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import get_args

import torch
from torch import Tensor, nn

from . import _torch
from .layout import is_channels_last, span_in_bytes
from .plan.geometry import Geometry, Size
from .plan.resampling import Resampling
from .plan.steps import ConvStep
from .specs import Bound, Layer, Norm, Normalisation, Objective, Upsampler

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
BOUNDS = ("linear", "tanh", "softplus", None)
PLAIN_TYPES = (Tensor, nn.Parameter)

Ints = int | Sequence[int]


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def per_axis(name: str, value: Ints, axes: int, least: int) -> tuple[int, ...]:
    given = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(given) not in (1, axes):
        raise ValueError(f"{name} must be one integer or one for each of {axes} axes, not {value}")
    return tuple(whole_number(name, each, least) for each in given) * (axes // len(given))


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


def in_plain_memory(tensors: Iterable[Tensor | None]) -> bool:
    """Whether their values lie at their addresses. Raises for one whose memory has been released.

    A subclass, a sparse or batched tensor or a lazily negated view is for PyTorch's own ops.
    """
    plain = not _torch.in_fake_mode()  # where no result would have memory
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES or tensor.is_nested or not _torch.has_storage(tensor):
            plain = False
            continue
        stored: int | torch.SymInt = tensor.untyped_storage().nbytes()
        if offset := tensor.storage_offset():
            stored -= offset * tensor.itemsize
        if stored < tensor.nbytes or not (tensor.is_contiguous() or is_channels_last(tensor)):
            require_span(tensor, stored)
        if tensor.is_neg() or _torch.is_zero_tensor(tensor):
            plain = False
    return plain


def require_span(tensor: Tensor, stored: int | torch.SymInt) -> None:
    shape = tensor.shape
    if 0 not in shape and stored < span_in_bytes(shape, tensor.stride(), tensor.itemsize):
        raise ValueError(
            f"the memory of a tensor of shape {tuple(shape)} has been released, "
            "as a sharded parameter's is outside its module's call"
        )


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on device {value.device}, but {other_name} is on {other.device}"
        )


def same_dtype(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.dtype != other.dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, but {other_name} has {other.dtype}")


def parameters(v: Tensor, g: Tensor, bias: Tensor | None) -> None:
    float_tensor("v", v)
    float_tensor("g", g)
    if bias is not None:
        float_tensor("bias", bias)


def filter_shapes(v: torch.Size, g: torch.Size, dimensions: int) -> None:
    weight_norm(v, g, dimensions)
    if g[:1] != v[:1]:
        raise ValueError(f"g must begin with an axis of {v[0]} filters, not {tuple(g)}")


def weight_norm(v: torch.Size, g: torch.Size, dimensions: int) -> None:
    if len(v) != dimensions or 0 in v:
        raise ValueError(f"v must have {dimensions} non-empty dimensions, not shape {tuple(v)}")
    gains(g, v[0])


def gains(shape: torch.Size, filters: int) -> None:
    if shape.numel() != filters:
        raise ValueError(f"g must hold one gain for each of {filters} filters, not {tuple(shape)}")


def operands(x: Tensor, layer: Layer, casts: bool, transposed: bool = False) -> None:
    """`casts` is whether autocast will bring `x` and the weights to one dtype."""
    geometry, _, v, g, bias, _ = layer
    filters, dtype, device = geometry.out_channels, v.dtype, v.device
    if (x.dtype, x.device) != (dtype, device):
        same_device("x", x, "the weight v", v)
        float_tensor("the weight v", v)
        if not casts or dtype == torch.float64:
            same_dtype("x", x, "the weight v", v)
    for name, value in (("g", g), ("bias", bias)):
        if value is not None and (value.dtype, value.device) != (dtype, device):
            same_device(name, value, "v", v)
            same_dtype(name, value, "v", v)
    if v.shape[:1] != (filters,) or v.numel() != filters * geometry.filter_length:
        raise ValueError(f"v must hold filters of shape {geometry.weight_shape}, not {v.shape}")
    if g is not None:
        gains(g.shape, filters)
    outputs = geometry.in_channels if transposed else filters
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"bias must have shape ({outputs},), not {tuple(bias.shape)}")


def is_sound(geometry: Geometry) -> bool:
    """Whether it describes a conv at all."""
    return (
        min(*geometry[:6], *geometry[8:11]) >= 1
        and min(geometry.pad_h, geometry.pad_w) >= 0
        and geometry.in_channels % geometry.groups == geometry.out_channels % geometry.groups == 0
    )


def conv_input(channels: int, size: Size, step: ConvStep) -> None:
    geometry = step.geometry
    if not is_sound(geometry):
        raise ValueError(f"{geometry} describes no conv")
    if channels != step.in_channels:
        raise ValueError(f"x has {channels} channels, but the layer takes {step.in_channels}")
    if min(*size, *step.output_size(size)) < 1:
        raise ValueError(
            f"x is {size[0] // geometry.frame_counts[0]} x {size[1]}: too small for kernel "
            f"{geometry.kernel} with dilation {geometry.dilation} and padding {geometry.padding}"
        )
    if geometry.is_linear and not geometry.covers(size):
        raise ValueError(f"a linear layer must cover its input of size {size}")


def taps(value: Tensor, blur: Resampling, channels: int, x: Tensor) -> None:
    same_device("the blur's filter", value, "x", x)
    count = blur.rows.taps * blur.columns.taps
    if value.numel() not in (count, channels * count):
        raise ValueError(f"a blur must have {count} taps, not shape {tuple(value.shape)}")


def is_input_gradient(step: ConvStep) -> bool:
    """Whether a transposed step is its conv's input gradient. A dilated one may pad further."""
    axes = zip(step.output_padding or (0, 0), step.geometry.stride, strict=True)
    return all(0 <= extra < stride for extra, stride in axes)


def suit_trunk(x: Tensor, blocks: Sequence[Upsampler]) -> bool:
    """Whether the kernels take them. Misfits are left to PyTorch's ops and their errors."""
    channels, size = x.shape[1], (x.shape[2], x.shape[3])
    for (geometry, _, weight, *_), after, norm in blocks:
        fits = is_sound(geometry) and geometry.out_channels == channels and min(after) > 0
        if not fits or geometry.output_size(after) != size or weight.ndim != 4:
            return False
        channels, size = geometry.in_channels, after
        if norm is not None and not suits_norm(x, (len(x), channels, *size), norm):
            return False
    return x.numel() > 0


def suits_norm(x: Tensor, shape: Sequence[int], norm: Normalisation) -> bool:
    """The same for values of `shape`, with the dtype and device of `x`."""
    step, vectors = norm.step, [each for each in norm[1:5] if each is not None]
    if x.dtype not in FLOAT_DTYPES or 0 in shape or not step.eps > 0:
        return False
    if step.groups is not None and (step.groups < 1 or shape[1] % step.groups):
        return False
    dtypes = {each.dtype for each in vectors}
    running = [each for each in norm[3:5] if each is not None]
    _, rows, channels, width = step.sets_of(shape)
    counter = norm.batches
    return (
        (dtypes <= {x.dtype} or dtypes == {torch.promote_types(x.dtype, torch.float32)})
        and all(
            (v.shape, v.device) == ((channels,), x.device) and v.is_contiguous() for v in vectors
        )
        and (len(running) == 2 or not (running or step.frozen))
        and not any(each.requires_grad for each in running)
        and (step.frozen or rows * width > 1)
        and (counter is None or (counter.shape, counter.dtype) == ((), torch.int64))
        and (counter is None or counter.device == x.device)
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


def output_padding(
    value: Ints, padding: Ints | str, stride: Sequence[int], dilation: Sequence[int]
) -> Size:
    """For a transposed conv, by the axes of its images."""
    per_axis("padding", padding, len(stride), least=0)  # type: ignore[arg-type]
    extra = per_axis("output_padding", value, len(stride), least=0)
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise ValueError(f"output_padding must be under the stride or the dilation, not {value}")
    return extra[0] if len(extra) == 2 else 0, extra[-1]


def groups(value: int, channels: int, channels_name: str) -> int:
    if channels % whole_number("groups", value, least=1):
        raise ValueError(f"groups ({value}) must divide {channels_name} ({channels})")
    return int(value)


def values(name: str, value: Tensor) -> None:
    """A float tensor that PyTorch's own ops may read, as they do without looking at its storage."""
    float_tensor(name, value)
    if not (torch.compiler.is_compiling() or _torch.jit_tracing_state()):
        in_plain_memory([value])


def batch(name: str, value: Tensor) -> None:
    values(name, value)
    if value.ndim == 0:
        raise ValueError(f"{name} must be a batch of samples, but has no dimensions")

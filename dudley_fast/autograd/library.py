"""The convs as `torch.library` ops, which is how `torch.compile` keeps them and their derivatives.

Dynamo drops the second order of a Function that it traces. As in `primitives.py`, each op's
derivatives are the other two, so every order works. A geometry travels as a list of integers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, checks, reference
from ..backends import backend_for
from ..layout import blank_images, image_size, looks_planar
from ..plan.geometry import Geometry
from ..plan.steps import ConvStep
from ..specs import Epilogue, Layer
from .engine import Grads
from .primitives import Site, summed_weight_grad

NUMBERS = Geometry._fields.index("frames")  # the ops take no clips


def as_geometry(numbers: Sequence[int]) -> Geometry:
    return Geometry._make((*numbers[:-1], bool(numbers[-1]), None))


def checked_site(numbers: Sequence[int], size: Sequence[int], planar: bool, **given: Any) -> Site:
    """Anyone may call an op. `given` are its tensors by name, and begin with images."""
    if len(numbers) != NUMBERS:
        raise ValueError(f"geometry must be {NUMBERS} integers, not {len(numbers)}")
    geometry = as_geometry(numbers)
    (first, images), *_ = given.items()
    if len(size) != 2 or images.ndim != 4 or len(images) == 0:
        raise ValueError(f"{first} must be a batch of 2-D images, not {tuple(images.shape)}")
    sides = size[0], size[1]
    checks.conv_input(geometry.in_channels, sides, ConvStep(geometry, None, False, False))
    shapes = {
        "x": (len(images), geometry.in_channels, *sides),
        "dy": (len(images), geometry.out_channels, *geometry.output_size(sides)),
        "weight": geometry.weight_shape,
        "bias": (geometry.out_channels,),
    }
    for name, tensor in given.items():
        if tensor is None:
            continue
        checks.float_tensor(name, tensor)
        checks.same_device(name, tensor, first, images)
        if name != "bias":
            checks.same_dtype(name, tensor, first, images)
        if tensor.shape != shapes[name]:
            raise ValueError(f"{name} must have shape {shapes[name]}, not {tuple(tensor.shape)}")
        if not checks.in_plain_memory([tensor.data]):
            raise TypeError(f"{name} must be a dense tensor")
    return Site(backend_for(images), geometry, sides, planar)


@torch.library.custom_op("dudley_fast::conv", mutates_args=())
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[int],
    slope: float | None,
    planar: bool,
) -> Tensor:
    site = checked_site(geometry, x.shape[2:], planar, x=x, weight=weight, bias=bias)
    epilogue = Epilogue(bias=bias, slope=checks.slope(slope), planar=planar)
    with _torch.autocast_off():
        return site.backend.conv(x, site.prepared(weight), site.geometry, epilogue).values


@torch.library.custom_op("dudley_fast::input_grad", mutates_args=())
def input_grad(
    dy: Tensor, weight: Tensor, geometry: Sequence[int], size: Sequence[int], planar: bool
) -> Tensor:
    site = checked_site(geometry, size, planar, dy=dy, weight=weight)
    with _torch.autocast_off():
        dx, *_ = site.backend.input_grad(
            dy, site.prepared(weight), site.geometry, site.input_size, Epilogue(planar=planar)
        )
    # A compiler takes an op's result to start its own storage.
    return dx.clone() if dx.storage_offset() else dx


@torch.library.custom_op("dudley_fast::weight_grad", mutates_args=())
def weight_grad(x: Tensor, dy: Tensor, geometry: Sequence[int]) -> Tensor:
    site = checked_site(geometry, x.shape[2:], False, x=x, dy=dy)
    with _torch.autocast_off():
        return summed_weight_grad(x, dy, site.backend, site.geometry).contiguous()


@conv.register_fake
def conv_result(
    x: Tensor, weight: Tensor, bias: Any, geometry: Sequence[int], slope: Any, planar: bool
) -> Tensor:
    shape = as_geometry(geometry)
    sides = shape.output_size(image_size(x))
    return blank_images(x, (x.shape[0], shape.out_channels, *sides), planar)


@input_grad.register_fake
def input_grad_result(
    dy: Tensor, weight: Tensor, geometry: Sequence[int], size: Sequence[int], planar: bool
) -> Tensor:
    return blank_images(dy, (dy.shape[0], as_geometry(geometry).in_channels, *size), planar)


@weight_grad.register_fake
def weight_grad_result(x: Tensor, dy: Tensor, geometry: Sequence[int]) -> Tensor:
    return blank_images(x, as_geometry(geometry).weight_shape, planar=True)


def keep_for_conv(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, weight, bias, ctx.geometry, ctx.slope, _ = inputs
    mask = None if ctx.slope is None else reference.passes(output, ctx.slope)
    ctx.save_for_backward(x, weight, bias, mask)


def conv_backward(ctx: Any, dy: Tensor) -> Grads:
    x, weight, bias, mask = ctx.saved_tensors
    if mask is not None:
        dy = reference.gated(dy, mask, ctx.slope)
    want_x, want_weight = ctx.needs_input_grad[:2]
    dx = input_grad(dy, weight, ctx.geometry, image_size(x), looks_planar(x)) if want_x else None
    d_weight = weight_grad(x, dy, ctx.geometry) if want_weight else None
    d_bias = None if bias is None else dy.sum((0, 2, 3), dtype=bias.dtype)
    return dx, d_weight, d_bias, None, None, None


def keep_operands(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.geometry = inputs[2]
    ctx.save_for_backward(*inputs[:2])


def input_grad_backward(ctx: Any, u: Tensor) -> Grads:
    dy, weight = ctx.saved_tensors
    want_dy, want_weight = ctx.needs_input_grad[:2]
    d_dy = conv(u, weight, None, ctx.geometry, None, False) if want_dy else None
    return d_dy, weight_grad(u, dy, ctx.geometry) if want_weight else None, None, None, None


def weight_grad_backward(ctx: Any, weight: Tensor) -> Grads:
    x, dy = ctx.saved_tensors
    want_x, want_dy = ctx.needs_input_grad[:2]
    dx = input_grad(dy, weight, ctx.geometry, image_size(x), False) if want_x else None
    return dx, conv(x, weight, None, ctx.geometry, None, False) if want_dy else None, None


conv.register_autograd(conv_backward, setup_context=keep_for_conv)
input_grad.register_autograd(input_grad_backward, setup_context=keep_operands)
weight_grad.register_autograd(weight_grad_backward, setup_context=keep_operands)

# A whole layer is one node to Dynamo, so that `accelerate` finds it. A compiler sees its parts.
torch.library.define(
    "dudley_fast::layer",
    "(Tensor x, Tensor v, Tensor? g, Tensor? bias, int[] geometry, float? slope, bool planar)"
    " -> Tensor",
)
LAYER = torch.ops.dudley_fast.layer.default


@torch.library.impl("dudley_fast::layer", "CompositeImplicitAutograd")
def layer_in_parts(
    x: Tensor,
    v: Tensor,
    g: Tensor | None,
    bias: Tensor | None,
    geometry: Sequence[int],
    slope: float | None,
    planar: bool,
) -> Tensor:
    weight = v if g is None else reference.weight_norm(v, g)
    weight = weight.reshape(as_geometry(geometry).weight_shape).to(x.dtype)
    y: Tensor = conv(x, weight, bias, geometry, slope, planar)
    return y


def layer_op(x: Tensor, layer: Layer, planar: bool) -> Tensor:
    geometry, slope, v, g, bias, _ = layer
    numbers: Any = geometry[:NUMBERS]
    y: Tensor = LAYER(x, v, g, bias, [int(number) for number in numbers], slope, planar)
    return y

"""Finds the runs of consecutive modules that one fused stack can compute."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import checks
from ..specs import Layer
from .recognise import activation_slope, as_layer, is_a, is_identity, is_plain_sequence, leaves

Shape = tuple[int, ...]
OPERAND_TYPES = {*checks.PLAIN_TYPES, type(None)}


class Run(NamedTuple):
    layers: list[Layer]
    length: int  # in modules
    input_images: Shape  # the 4-D shape in which the stack takes the input
    output_shape: Shape  # what the modules return
    multiply_adds: int


def as_images(shape: Shape) -> Shape:
    if len(shape) == 3:
        return shape[0], shape[1], 1, shape[2]
    return shape if len(shape) == 4 else (shape[0], math.prod(shape[1:]), 1, 1)


def flattened(shape: Shape, flatten: Any) -> Shape | None:
    start, end = (dim + len(shape) * (dim < 0) for dim in (flatten.start_dim, flatten.end_dim))
    if not 0 <= start <= end < len(shape):
        return None
    return *shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]


def is_batch(x: Any) -> bool:
    return (
        type(x) in checks.PLAIN_TYPES
        and checks.in_plain_memory([x])
        and x.dtype in checks.FLOAT_DTYPES
        and x.ndim > 1
        and x.numel() > 0
    )


def is_ordinary(layer: Layer) -> bool:
    """Any other layer runs by itself, so that it broadcasts, dispatches or raises as in eager."""
    geometry, slope, v, g, bias = layer
    return (
        {type(v), type(g), type(bias)} <= OPERAND_TYPES
        and (bias is None or (bias.shape, bias.dtype) == ((geometry.out_channels,), v.dtype))
        and (slope is None or slope >= 0)
        and checks.is_sound(geometry)
    )


def fitted(layer: Layer, shape: Shape, images: Shape) -> Layer | None:
    """`layer` on a tensor that the modules see with `shape`, and the stack holds as `images`."""
    _, channels, height, width = images
    geometry = layer.geometry
    if shape[:2] != (images[0], geometry.in_channels) or not is_ordinary(layer):
        return None
    if geometry.is_linear:
        # After Flatten, a linear layer is a conv that covers its input.
        covering = geometry._replace(in_channels=channels, kernel_h=height, kernel_w=width)
        return layer._replace(geometry=covering)
    fits = as_images(shape) == images and min(geometry.output_size((height, width))) > 0
    return layer if fits else None


def longest_run(modules: Sequence[nn.Module], x: Any) -> Run | None:
    """The longest run at the start of `modules`. Misfits are left to raise their own errors."""
    if not is_batch(x):
        return None
    shape: Shape = tuple(x.shape)
    images = input_images = as_images(shape)
    layers: list[Layer] = []
    length = multiply_adds = 0
    for module in modules:
        if (layer := as_layer(module, len(shape))) and (layer := fitted(layer, shape, images)):
            layers.append(layer)
            geometry = layer.geometry
            height, width = geometry.output_size((images[2], images[3]))
            images = (shape[0], geometry.out_channels, height, width)
            shape = {2: images[:2], 3: (*images[:2], width), 4: images}[len(shape)]
            multiply_adds += math.prod(images) * geometry.filter_length
        elif (
            layers and layers[-1].slope is None and (slope := activation_slope(module)) is not None
        ):
            layers[-1] = layers[-1]._replace(slope=slope)
        elif (
            is_a(module, nn.Flatten)
            and (flat := flattened(shape, module))
            and (layers or len(flat) > 1)
        ):
            shape = flat
            if not layers:
                images = input_images = as_images(shape)
        elif not is_identity(module):
            break
        length += 1
    return Run(layers, length, input_images, shape, multiply_adds) if layers else None


def whole_critic(critic: object, x: Tensor) -> Run | None:
    """`critic` as one run, if it is piecewise linear and gives each sample one score of its own."""
    if not isinstance(critic, nn.Sequential) or not is_plain_sequence(critic):
        return None
    modules = list(leaves(critic))
    run = longest_run(modules, x)
    return run if run and run.length == len(modules) and gives_scores(run, x) else None


def gives_scores(run: Run, x: Tensor) -> bool:
    return run.input_images[0] == len(x) == math.prod(run.output_shape)

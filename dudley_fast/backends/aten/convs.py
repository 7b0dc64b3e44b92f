"""The three conv passes on PyTorch's own kernels (oneDNN, cuDNN, BLAS).

They are channels-last, or with `planar` the very calls that eager PyTorch makes on NCHW tensors.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from ... import reference
from ...layout import as_images, blank_images, channels_last, image_size, memory_format, unstacked
from ...plan.geometry import Geometry, Size
from ...specs import Pair


def dense(x: Tensor, planar: bool) -> Tensor:
    """In the format, with even the strides of its sides of 1 as that has them.

    A conv takes its own format from those, and torch's grouped float64 kernel misreads others.
    """
    x, (_, channels, height, width) = x.contiguous(memory_format=memory_format(planar)), x.shape
    strides = (height * width, width, 1) if planar else (1, width * channels, channels)
    return x.as_strided(x.shape, (channels * height * width, *strides))


def as_rows(x: Tensor, planar: bool = False) -> Tensor:
    """One row for each sample or filter."""
    return (x if planar else x.permute(0, 2, 3, 1)).reshape(len(x), -1)


def from_rows(rows: Tensor, size: Size, planar: bool = False) -> Tensor:
    if planar:
        return rows.view(len(rows), -1, *size)
    return rows.view(len(rows), *size, -1).permute(0, 3, 1, 2)


def is_matrix_product(geometry: Geometry, size: Size, like: Tensor) -> bool:
    # On a GPU a conv stays a conv, so that it follows the convs' TF32 setting.
    return geometry.is_linear or (like.is_cpu and geometry.covers(size))


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, planar: bool = False
) -> Tensor:
    if is_matrix_product(geometry, image_size(x), x):
        rows = F.linear(as_rows(x, planar), as_rows(weight, planar), bias)
        return from_rows(rows, (1, 1), planar)
    if x.is_cpu and not planar and geometry.is_cramped(image_size(x)):
        # oneDNN's channels-last conv can read memory that it never wrote.
        weight, planar = dense(weight, True), True
    if x.is_cpu and not planar and geometry.may_miss_input(image_size(x)):
        # oneDNN's channels-last conv can crash on outputs that see nothing but its own padding.
        x, geometry = with_its_padding(x, geometry)
    return reference.conv(dense(x, planar), weight, bias, geometry)


def with_its_padding(x: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    sides = [pad for pad in reversed(geometry.options[1]) for _ in range(2)]
    if (frames := geometry.frames) is not None:
        x = unstacked(x, frames.inputs)
        frames = frames._replace(padding=0, inputs=frames.inputs + 2 * frames.padding)
    return as_images(F.pad(x, sides)), geometry._replace(pad_h=0, pad_w=0, frames=frames)


def suits_phases(geometry: Geometry, size: Size) -> bool:
    return (
        geometry.in_channels <= 4
        and (geometry.groups, geometry.frames) == (1, None)
        and geometry.dilation == (1, 1)
        and geometry.stride != (1, 1)
        and all(
            kernel % stride == 0 and (side + 2 * pad) % stride == 0
            for kernel, stride, pad, side in zip(
                geometry.kernel, geometry.stride, geometry.padding, size, strict=True
            )
        )
    )


def input_grad_by_phases(dy: Tensor, weight: Tensor, geometry: Geometry, size: Size) -> Tensor:
    """One stride-1 conv with the stride's phases as channels.

    An image's one or three channels leave most of oneDNN's vector lanes idle; its phases fill them.
    """
    (stride_h, stride_w), channels = geometry.stride, geometry.in_channels
    taps_h, taps_w = geometry.kernel_h // stride_h, geometry.kernel_w // stride_w
    by_phase = weight.reshape(-1, channels, taps_h, stride_h, taps_w, stride_w).flip(2, 4)
    by_phase = by_phase.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
    phases = F.conv2d(channels_last(dy), channels_last(by_phase), padding=(taps_h - 1, taps_w - 1))
    batch, _, cells_h, cells_w = phases.shape
    padded: Tensor = phases.permute(0, 2, 3, 1).unflatten(3, (stride_h, -1)).transpose(2, 3)
    padded = padded.reshape(batch, cells_h * stride_h, cells_w * stride_w, channels)
    inside = padded.narrow(1, geometry.pad_h, size[0]).narrow(2, geometry.pad_w, size[1])
    return inside.permute(0, 3, 1, 2)


def input_grad(
    dy: Tensor, weight: Tensor, geometry: Geometry, size: Size, planar: bool = False
) -> Tensor:
    if is_matrix_product(geometry, size, dy):
        return from_rows(as_rows(dy, planar) @ as_rows(weight, planar), size, planar)
    if dy.is_cpu and not planar and suits_phases(geometry, size):
        return input_grad_by_phases(dy, weight, geometry, size)
    # Its values are never read, but a broadcast stand-in would be copied out in full.
    x = blank_images(dy, (len(dy), geometry.in_channels, *size), planar)
    return reference.conv_backward(x, weight, dense(dy, planar), geometry, (True, False, False))[0]


def transposed_conv(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, size: Size, planar: bool
) -> Tensor:
    """`input_grad` with a bias, which costs more than the conv if it is added afterwards."""
    least = geometry.transposed_size(image_size(x), (0, 0))
    options = geometry.stride, geometry.padding, (size[0] - least[0], size[1] - least[1])
    return F.conv_transpose2d(
        dense(x, planar), weight, bias, *options, geometry.groups, geometry.dilation
    )


def weight_grad_as_conv(x: Tensor, dy: Tensor, geometry: Geometry) -> Tensor:
    """A forward conv of `x` with `dy`, with the samples as channels.

    On maps of a few pixels this takes about 0.7 of the time of oneDNN's own weight gradient.
    """
    images, filters = channels_last(x.transpose(0, 1)), channels_last(dy.transpose(0, 1))
    taps = F.conv2d(images, filters, None, geometry.dilation, geometry.padding, geometry.stride)
    return taps[:, :, : geometry.kernel_h, : geometry.kernel_w].transpose(0, 1)


def trips_onednn(geometry: Geometry, size: Size, like: Tensor) -> bool:
    """Whether its weight gradient can be wrong, or in half precision crash the process."""
    return like.is_cpu and (needs_float32(geometry, size, like) or needs_padded_input(geometry))


def needs_float32(geometry: Geometry, size: Size, like: Tensor) -> bool:
    is_ragged = geometry.group_inputs % 16 > 0 or geometry.group_outputs % 16 > 0
    return like.itemsize == 2 and (
        geometry.is_cramped(size) or (geometry.dilation_h > 1 and is_ragged)
    )


def needs_padded_input(geometry: Geometry) -> bool:
    return min(geometry.dilation_w, geometry.stride_w) > 1 and geometry.pad_w > 0


def weight_grad(
    x: Tensor,
    dy: Tensor,
    geometry: Geometry,
    with_bias: bool = False,
    planar: bool = False,
    also: Pair | None = None,
) -> tuple[Tensor, Tensor | None]:
    """With the bias's gradient, if that is wanted and comes with the same call."""
    if also is not None:
        weight, bias = weight_grad(x, dy, geometry, with_bias, planar)
        return weight.add_(weight_grad(*also, geometry, False, planar)[0]), bias
    if is_matrix_product(geometry, image_size(x), x):
        return from_rows(as_rows(dy, planar).T @ as_rows(x, planar), geometry.kernel, planar), None
    if x.is_cpu and needs_float32(geometry, image_size(x), x):
        x, dy = x.float(), dy.float()
    if x.is_cpu and needs_padded_input(geometry):
        x, geometry = F.pad(x, (geometry.pad_w,) * 2), geometry._replace(pad_w=0)
    on_few_pixels = geometry.groups == 1 and math.prod(image_size(dy)) <= 16 <= len(x)
    if x.is_cpu and not planar and on_few_pixels and geometry.frames is None:
        return weight_grad_as_conv(x, dy, geometry), None
    weight, wanted = blank_images(x, geometry.weight_shape, planar), (False, True, with_bias)
    _, d_weight, d_bias = reference.conv_backward(
        dense(x, planar), weight, dense(dy, planar), geometry, wanted
    )
    return d_weight, d_bias if with_bias else None

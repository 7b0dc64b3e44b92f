"""The three conv passes on PyTorch's own kernels (oneDNN, cuDNN, BLAS), channels-last."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout import blank_images, channels_last, image_size
from ...plan.geometry import Geometry, Size


def as_rows(x: Tensor) -> Tensor:
    """One row for each sample or filter, in channels-last order."""
    return x.permute(0, 2, 3, 1).reshape(len(x), -1)


def from_rows(rows: Tensor, size: Size) -> Tensor:
    return rows.view(len(rows), *size, -1).permute(0, 3, 1, 2)


def is_matrix_product(geometry: Geometry, size: Size, like: Tensor) -> bool:
    # On a GPU a conv stays a conv, so that it follows the convs' TF32 setting.
    return geometry.is_linear or (like.is_cpu and geometry.covers(size))


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if is_matrix_product(geometry, image_size(x), x):
        return from_rows(F.linear(as_rows(x), as_rows(weight), bias), (1, 1))
    padding = geometry.padding
    if x.is_cpu and geometry.may_miss_input(image_size(x)):
        # oneDNN's channels-last conv can crash on outputs that see nothing but its own padding.
        x, padding = F.pad(x, (geometry.pad_w,) * 2 + (geometry.pad_h,) * 2), (0, 0)
    options = geometry.stride, padding, geometry.dilation, geometry.groups
    return F.conv2d(channels_last(x), weight, bias, *options)


def conv_backward(x: Tensor, weight: Tensor, dy: Tensor, geometry: Geometry, which: int) -> Tensor:
    options = geometry.stride, geometry.padding, geometry.dilation, False, (0, 0), geometry.groups
    wanted = (which == 0, which == 1, False)
    grads = torch.ops.aten.convolution_backward(
        channels_last(dy), x, weight, None, *options, wanted
    )
    grad: Tensor = grads[which]
    return grad


def suits_phases(geometry: Geometry, size: Size) -> bool:
    return (
        geometry.in_channels <= 4
        and geometry.groups == 1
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
    dy: Tensor, weight: Tensor, geometry: Geometry, size: Size, x: Tensor | None = None
) -> Tensor:
    """`x`, any tensor of the input's shape, spares allocating one."""
    if is_matrix_product(geometry, size, dy):
        return from_rows(as_rows(dy) @ as_rows(weight), size)
    if dy.is_cpu and suits_phases(geometry, size):
        return input_grad_by_phases(dy, weight, geometry, size)
    if x is None or x.dtype != dy.dtype:
        # Its values are never read, but a broadcast stand-in would be copied out in full.
        x = blank_images(dy, (len(dy), geometry.in_channels, *size), planar=False)
    return conv_backward(x, weight, dy, geometry, which=0)


def weight_grad_as_conv(x: Tensor, dy: Tensor, geometry: Geometry) -> Tensor:
    """A forward conv of `x` with `dy`, with the samples as channels.

    On maps of a few pixels this takes about 0.7 of the time of oneDNN's own weight gradient.
    """
    images, filters = channels_last(x.transpose(0, 1)), channels_last(dy.transpose(0, 1))
    taps = F.conv2d(images, filters, None, geometry.dilation, geometry.padding, geometry.stride)
    return taps[:, :, : geometry.kernel_h, : geometry.kernel_w].transpose(0, 1)


def weight_grad(x: Tensor, dy: Tensor, geometry: Geometry) -> Tensor:
    if is_matrix_product(geometry, image_size(x), x):
        return from_rows(as_rows(dy).T @ as_rows(x), geometry.kernel)
    if x.is_cpu and geometry.groups == 1 and math.prod(image_size(dy)) <= 16 <= len(x):
        return weight_grad_as_conv(x, dy, geometry)
    weight = blank_images(x, geometry.weight_shape, planar=False)
    x, (_, channels, height, width) = channels_last(x), x.shape
    # torch's grouped float64 kernel misreads a lone sample unless even its unused stride is right.
    x = x.as_strided(x.shape, (height * width * channels, 1, width * channels, channels))
    return conv_backward(x, weight, dy, geometry, which=1)

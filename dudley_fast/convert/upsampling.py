"""Finds a generator's trunk: [transposed conv, BatchNorm, activation] blocks and a last conv."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import checks
from ..geometry import Size, conv_geometry
from ..layout import image_size
from ..specs import Layer, Normalisation, Upsampler
from .recognise import activation_slope, is_a
from .runs import is_batch


def as_upsampler(module: Any, channels: int, size: Size) -> Upsampler | None:
    if not is_a(module, nn.ConvTranspose2d) or module.bias is not None:
        return None
    weight, options = module.weight, (module.stride, module.padding, module.dilation)
    if not checks.in_plain_memory([weight]) or weight.ndim != 4:
        return None
    if not all(isinstance(option, tuple) and len(option) == 2 for option in options):
        return None
    geometry = conv_geometry(weight.shape, *options, module.groups)
    height, width = (
        (side - 1) * stride - 2 * pad + dilation * (kernel - 1) + 1 + extra
        for side, stride, pad, dilation, kernel, extra in zip(
            size, *options, geometry.kernel, module.output_padding, strict=True
        )
    )
    if not checks.is_sound(geometry) or geometry.out_channels != channels:
        return None
    if min(height, width) < 1 or geometry.output_size((height, width)) != size:
        return None
    return Upsampler(Layer(geometry, None, weight), (height, width), None)


def as_normalisation(module: Any, like: Tensor, channels: int) -> Normalisation | None:
    if not is_a(module, nn.BatchNorm2d) or not module.training or module.momentum is None:
        return None
    vectors = module.weight, module.bias, module.running_mean, module.running_var
    counter = module.num_batches_tracked
    if not module.track_running_stats or not checks.in_plain_memory([*vectors, counter]):
        return None

    def fits(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
        return (
            tensor is not None
            and (tensor.shape, tensor.device, tensor.dtype) == (shape, like.device, dtype)
            and tensor.is_contiguous()
        )

    if not all(fits(vector, (channels,), like.dtype) for vector in vectors):
        return None
    if not fits(counter, (), torch.int64) or module.eps <= 0:
        return None
    return Normalisation(*vectors, counter, float(module.momentum), float(module.eps))


def longest_trunk(modules: Sequence[nn.Module], x: Any) -> list[Upsampler]:
    """The blocks at the start of `modules`: three modules each, and one for the last."""
    if not is_batch(x) or x.ndim != 4:
        return []
    blocks: list[Upsampler] = []
    channels, size = x.shape[1], image_size(x)
    for start in range(0, len(modules), 3):
        if (block := as_upsampler(modules[start], channels, size)) is None:
            break
        blocks.append(block)
        channels, size = block.layer.geometry.in_channels, block.size
        if start + 2 >= len(modules) or len(x) * size[0] * size[1] == 1:
            break
        norm = as_normalisation(modules[start + 1], block.layer.v, channels)
        slope = activation_slope(modules[start + 2])
        if norm is None or slope is None:
            break
        blocks[-1] = Upsampler(block.layer._replace(slope=slope), size, norm)
    if len(blocks) < 2:
        return []
    return [*blocks[:-1], Upsampler(blocks[-1].layer._replace(slope=None), blocks[-1].size, None)]

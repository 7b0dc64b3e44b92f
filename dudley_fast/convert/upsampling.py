"""Finds a generator's trunk: [transposed conv, BatchNorm, activation] blocks and a last conv."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..checks import FLOAT_DTYPES
from ..geometry import Size, conv_geometry
from ..layout import image_size
from ..specs import Layer, Normalisation, Upsampler
from .recognise import activation_slope, is_a


def as_upsampler(module: Any, channels: int, size: Size) -> Upsampler | None:
    if not is_a(module, nn.ConvTranspose2d) or module.bias is not None:
        return None
    options = module.stride, module.padding, module.dilation
    height, width = (
        (side - 1) * stride - 2 * pad + dilation * (kernel - 1) + 1 + extra
        for side, stride, pad, dilation, kernel, extra in zip(
            size, *options, module.kernel_size, module.output_padding, strict=True
        )
    )
    geometry = conv_geometry(module.weight.shape, *options, module.groups)
    fits = min(height, width) > 0 and geometry.output_size((height, width)) == size
    if not fits or geometry.out_channels != channels:
        return None
    return Upsampler(Layer(geometry, None, module.weight), (height, width), None)


def as_normalisation(module: Any, like: Tensor, channels: int) -> Normalisation | None:
    if not is_a(module, nn.BatchNorm2d) or not module.training or module.momentum is None:
        return None
    vectors = module.weight, module.bias, module.running_mean, module.running_var
    if not module.track_running_stats or not all(
        vector is not None
        and (vector.shape, vector.device, vector.dtype) == ((channels,), like.device, like.dtype)
        and vector.is_contiguous()
        for vector in vectors
    ):
        return None
    counter = module.num_batches_tracked
    return Normalisation(*vectors, counter, float(module.momentum), float(module.eps))


def longest_trunk(modules: Sequence[nn.Module], x: object) -> list[Upsampler]:
    """The blocks at the start of `modules`: three modules each, and one for the last."""
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES or x.ndim != 4 or x.numel() == 0:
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

"""Finds a generator's trunk: [transposed conv, BatchNorm, activation] blocks and a last conv."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import checks
from ..layout import image_size
from ..plan.geometry import Size, conv_geometry
from ..specs import Layer, Normalisation, Upsampler
from .recognise import activation_slope, is_a
from .request import LayerReport, fused_report
from .runs import is_batch


class Block(NamedTuple):
    """As modules or a graph spell it, with nothing checked yet."""

    weight: Any
    options: tuple[Any, ...]  # stride, padding, output padding, groups and dilation
    norm: Normalisation | None = None
    slope: float | None = None


def blocks_of(modules: Sequence[Any]) -> Iterator[Block]:
    for start in range(0, len(modules), 3):
        padded: list[Any] = [*modules[start : start + 3], None, None]
        conv, norm, activation = padded[:3]
        if not is_a(conv, nn.ConvTranspose2d) or conv.bias is not None:
            return
        options = conv.stride, conv.padding, conv.output_padding, conv.groups, conv.dilation
        block, slope = Block(conv.weight, options), activation and activation_slope(activation)
        if isinstance(slope, float | int) and keeps_statistics(norm):
            vectors = norm.weight, norm.bias, norm.running_mean, norm.running_var
            numbers = float(norm.momentum), float(norm.eps)
            block = block._replace(
                norm=Normalisation(*vectors, norm.num_batches_tracked, *numbers), slope=slope
            )
        yield block


def keeps_statistics(norm: Any) -> bool:
    tracks = norm is not None and is_a(norm, nn.BatchNorm2d) and norm.track_running_stats
    return bool(tracks and norm.training and norm.momentum is not None)


def as_upsampler(block: Block, channels: int, size: Size) -> Upsampler | None:
    stride, padding, output_padding, groups, dilation = block.options
    weight, options = block.weight, (stride, padding, dilation)
    if not checks.in_plain_memory([weight]) or weight.ndim != 4:
        return None
    if not all(isinstance(option, tuple) and len(option) == 2 for option in options):
        return None
    geometry = conv_geometry(weight.shape, *options, groups)
    height, width = (
        (side - 1) * stride - 2 * pad + dilation * (kernel - 1) + 1 + extra
        for side, stride, pad, dilation, kernel, extra in zip(
            size, *options, geometry.kernel, output_padding, strict=True
        )
    )
    if not checks.is_sound(geometry) or geometry.out_channels != channels:
        return None
    if min(height, width) < 1 or geometry.output_size((height, width)) != size:
        return None
    return Upsampler(Layer(geometry, None, weight), (height, width), None)


def suits(norm: Normalisation, like: Tensor, channels: int) -> bool:
    def fits(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
        return (
            tensor is not None
            and (tensor.shape, tensor.device, tensor.dtype) == (shape, like.device, dtype)
            and tensor.is_contiguous()
        )

    return (
        checks.in_plain_memory(norm[:5])
        and all(fits(vector, (channels,), like.dtype) for vector in norm[:4])
        and fits(norm.batches, (), torch.int64)
        and norm.eps > 0
    )


def longest_trunk(blocks: Iterable[Block], x: Any) -> list[Upsampler]:
    """The first of `blocks` that the kernels take. Of the last of those, only the conv."""
    if not is_batch(x) or x.ndim != 4:
        return []
    trunk: list[Upsampler] = []
    channels, size = x.shape[1], image_size(x)
    for block in blocks:
        if (conv := as_upsampler(block, channels, size)) is None:
            break
        trunk.append(Upsampler(conv.layer._replace(slope=block.slope), conv.size, block.norm))
        channels, size = conv.layer.geometry.in_channels, conv.size
        if len(x) * size[0] * size[1] == 1:
            break
        if block.norm is None or not suits(block.norm, block.weight, channels):
            break
    if len(trunk) < 2:
        return []
    return [*trunk[:-1], Upsampler(trunk[-1].layer._replace(slope=None), trunk[-1].size, None)]


def trunk_report(name: str, layer: Layer, dtype: torch.dtype) -> LayerReport:
    report = fused_report(name, layer, dtype)
    return report._replace(
        work=f"transposed {report.work.replace('conv2d +', 'conv2d + BatchNorm +')}"
    )

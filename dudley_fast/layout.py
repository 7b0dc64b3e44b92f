"""Memory formats of 4-D tensors: planar (PyTorch's default) or channels-last."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .plan.geometry import Size

CHANNELS_LAST = torch.channels_last


def memory_format(planar: bool, ndim: int = 4) -> torch.memory_format:
    if planar or ndim < 4:
        return torch.contiguous_format
    return CHANNELS_LAST if ndim == 4 else torch.channels_last_3d


def blank_images(
    like: Tensor, shape: Sequence[int], planar: bool, dtype: torch.dtype | None = None
) -> Tensor:
    layout = memory_format(planar)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)


def looks_planar(x: Tensor) -> bool:
    """Whether `nn.Conv2d` would answer `x` in planar format. Ambiguous strides count as planar."""
    _, channel_step, *_, row_step, column_step = x.stride()
    return not (0 < channel_step <= column_step <= row_step and math.prod(x.shape[2:]) > 1)


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=CHANNELS_LAST)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=CHANNELS_LAST)


def dense_images(x: Tensor) -> Tensor:
    """`x` in whichever of the two formats it is nearer to."""
    return x.contiguous(memory_format=memory_format(looks_planar(x)))


def laid_out(x: Tensor, planar: bool) -> Tensor:
    # `to` also settles the strides of sides of 1, from which later convs take their format.
    layout = memory_format(planar, x.ndim)
    return x.to(memory_format=layout).contiguous(memory_format=layout)


def span_in_bytes(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """From a tensor's first value to the end of its last."""
    last: int = sum(map(operator.mul, shape, strides)) - sum(strides)
    return 0 if 0 in shape else (last + 1) * itemsize


def as_images(x: Tensor) -> Tensor:
    """A batch of rows, of sequences or of clips, with four dimensions."""
    if x.ndim == 5:
        return x.flatten(2, 3)
    return x if x.ndim == 4 else x.unsqueeze(2) if x.ndim == 3 else x[:, :, None, None]


def from_images(images: Tensor, ndim: int, frames: int = 1) -> Tensor:
    if ndim == 5:
        return unstacked(images, frames)
    return images if ndim == 4 else images.squeeze(2) if ndim == 3 else images.flatten(ndim - 1)


def unstacked(images: Tensor, frames: int) -> Tensor:
    batch, channels, rows, width = images.shape
    return images.view(batch, channels, frames, rows // frames, width)


def image_size(x: Tensor) -> Size:
    _, _, height, width = x.shape
    return height, width

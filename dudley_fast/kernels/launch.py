"""What all launchers share: output buffers, index width and precision."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from ..geometry import Geometry
from ..layout import channels_last, is_channels_last
from .tiles import Arithmetic

INTERPRETED = bool(triton.knobs.runtime.interpret)

# Short of 2^31, so that the masked overhang of a last tile cannot wrap around either.
WIDE_FROM = 2**31 - 2**24

# Up to here a pixel's channels are too few to vectorise, and planar input is read as it is.
NARROW_CHANNELS = 4


def launch(kernel: Any, programs: int, *args: Any, warps: int = 4, stages: int = 1) -> None:
    """Launch on the first argument's device, and on that device's current stream."""
    # Left alone, ptxas spills for an occupancy that a pipeline's shared memory rules out anyway.
    registers = 255 if stages > 1 else None
    with torch.cuda.device_of(args[0]):
        kernel[(programs,)](*args, num_warps=warps, num_stages=stages, maxnreg=registers)


def blank(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device)


def needs_wide_offsets(*tensors: Tensor) -> bool:
    return any(tensor.numel() >= WIDE_FROM for tensor in tensors)


def readable(x: Tensor) -> Tensor:
    """`x` in a layout that the convs gather from."""
    if is_channels_last(x) or (x.shape[1] <= NARROW_CHANNELS and x.is_contiguous()):
        return x
    return channels_last(x)


def arithmetic(dtype: torch.dtype, geometry: Geometry) -> Arithmetic:
    if dtype != torch.float32:
        return "half"
    # These getters answer for both of PyTorch's APIs; `allow_tf32` can raise once they are mixed.
    backends: Any = torch.backends
    setting = backends.cuda.matmul if geometry.is_linear else backends.cudnn.conv
    return "tf32" if setting.fp32_precision == "tf32" else "ieee"

"""What all launchers share: output buffers, index width and precision."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from copy import copy
from functools import cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from ....binding import Computed, Recorder, launching, recorder
from ....layout import channels_last, is_channels_last
from ....plan.geometry import Geometry
from ..devices import replay_on_device_of
from .tiles import Arithmetic, Tile

INTERPRETED = bool(triton.knobs.runtime.interpret)

# Short of 2^31, so that the masked overhang of a last tile cannot wrap around either.
WIDE_FROM = 2**31 - 2**24

# Up to here a pixel's channels are too few to vectorise, and planar input is read as it is.
NARROW_CHANNELS = 4


# While this is set, launches go to it in place of the GPU.
diverted: ContextVar[Callable[..., None] | None] = ContextVar("diverted", default=None)


def launch(
    kernel: Any,
    programs: int,
    *args: Any,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
) -> None:
    """Launch on the first argument's device, and on that device's current stream."""
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    if receiver := diverted.get():
        return receiver(kernel, args, options)
    record = recorder.get()
    with torch.cuda.device_of(args[0]), launching(record) if record else nullcontext():
        compiled = kernel[(programs,)](*args, **options)
        if record and INTERPRETED:
            record.note_launch(partial(kernel[(programs,)], **options), args, by_address=False)
        elif record:
            note_compiled_launch(record, compiled, programs, args)
            replay_on_device_of(args[0])


def note_compiled_launch(record: Recorder, compiled: Any, programs: int, args: Any) -> None:
    """The JIT's own last call, without the hooks of Triton's profiler."""
    driver, launcher = triton.runtime.driver.active, compiled.run
    stream = Computed(driver.get_current_stream, (driver.get_current_device(),))
    args = programs, 1, 1, stream, compiled.function, compiled.packed_metadata, *[None] * 3, *args
    # Without scratch memory or instruments, the launcher's Python only rearranges its arguments.
    needs = "global_scratch_size", "profile_scratch_size", "gsan_enabled"
    if hasattr(launcher, "launch") and not any(getattr(launcher, name, 0) for name in needs):
        rearranging = copy(launcher)
        rearranging.launch = lambda *given: record.note_launch(launcher.launch, given)
        rearranging(*args)
    else:
        record.note_launch(launcher, args)


@cache
def is_hopper(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] == 9
    # Meta tensors compile for the target of Triton's driver, where there is one.
    with suppress(RuntimeError):
        return bool(triton.runtime.driver.active.get_current_target().arch == 90)
    return True


def tile_options(
    tile: Tile, geometry: Geometry, wide: bool, device: torch.device
) -> dict[str, int]:
    """`launch`'s options for a conv."""
    # 128 registers put two blocks on a multiprocessor, and are enough for Hopper's 16-byte copies.
    # Otherwise ptxas must have all, or it spills for an occupancy that shared memory rules out.
    aligned = geometry.group_inputs % 16 == geometry.group_outputs % 16 == 0
    paired = tile.rows == tile.columns == 128 and aligned and not wide and is_hopper(device)
    return {"warps": tile.warps, "stages": tile.stages, "registers": 128 if paired else 255}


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

"""A 3-D conv as a 2-D one, whose weight has the same values in the same order.

A conv along time alone takes each frame as a row. For any other, each output frame is a sample,
whose channels are the window of input frames behind it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, get_num_threads

from ...binding import launch
from ...layout import blank_images
from ...plan.geometry import Frames, Geometry, Size
from ...specs import Epilogue, Result

# A copy that outgrows the cache needs so many products with each of its values.
MOST_CACHED_VALUES, FEWEST_PRODUCTS = 2**20, 192


def frames_of(geometry: Geometry) -> Frames:
    assert geometry.frames is not None
    return geometry.frames


def is_along_time(geometry: Geometry) -> bool:
    return (geometry.kernel, geometry.stride, geometry.padding) == ((1, 1), (1, 1), (0, 0))


def has_windows(geometry: Geometry) -> bool:
    """Other than its input's frames as they are."""
    return not is_along_time(geometry) and frames_of(geometry)[:3] != (1, 1, 0)


def folding_pays(geometry: Geometry, flat_values: int = 0) -> bool:
    """Whether the kernels win back any copy."""
    products = geometry.out_channels * math.prod(geometry.kernel) // math.prod(geometry.stride)
    is_repaid = flat_values <= MOST_CACHED_VALUES or products >= FEWEST_PRODUCTS
    return not has_windows(geometry) or (geometry.groups == 1 and is_repaid)


def folded(geometry: Geometry) -> Geometry:
    taps, stride, padding, dilation, _ = frames_of(geometry)
    flat = geometry._replace(frames=None)
    if is_along_time(geometry):
        return flat._replace(kernel_h=taps, stride_h=stride, pad_h=padding, dilation_h=dilation)
    return flat._replace(in_channels=geometry.in_channels * taps)


def flat_shape(geometry: Geometry, shape: Sequence[int]) -> tuple[int, ...]:
    """That of the 2-D conv's input."""
    frames, (batch, channels, rows, width) = frames_of(geometry), shape
    if is_along_time(geometry):
        return batch, channels, frames.inputs, rows // frames.inputs * width
    return batch * frames.outputs, channels * frames.taps, rows // frames.inputs, width


def regrouped(images: Tensor, samples: int) -> Tensor:
    """Channels-last ones, with their rows shared among so many `samples`."""
    _, channels, _, width = images.shape
    return images.permute(0, 2, 3, 1).view(samples, -1, width, channels).permute(0, 3, 1, 2)


class CpuClips:
    kernels: Any
    to_fill: Callable[[Tensor], Tensor]
    arrange: Callable[[Tensor], Tensor]
    in_layout: Callable[[Tensor, bool], Tensor]
    finished: Callable[[Tensor, Epilogue], Result]
    flat_conv: Callable[..., Result]
    flat_input_grad: Callable[..., Result]

    def flat(self, clips: Tensor, geometry: Geometry, count: int) -> Tensor:
        """Clips of `count` frames, as the 2-D conv has them."""
        if is_along_time(geometry):
            return self.arrange(clips).view(*clips.shape[:2], count, -1)
        return regrouped(self.in_layout(clips, False), len(clips) * count)

    def flat_input(self, x: Tensor, geometry: Geometry) -> Tensor:
        frames = frames_of(geometry)
        if not has_windows(geometry):
            return self.flat(x, geometry, frames.inputs)
        windows = self.to_fill(blank_images(x, flat_shape(geometry, x.shape), planar=True))
        operands = framing(x, frames), self.in_layout(x, True), windows
        launch(self.kernels.gather_frames, *operands, get_num_threads())
        return windows

    def through_flat(
        self,
        work: Callable[[Epilogue], Result],
        geometry: Geometry,
        form: tuple[int, int, int],
        epilogue: Epilogue,
    ) -> Result:
        """`work` is the 2-D pass. `form` is its result's samples, frames and width, as clips."""
        batch, count, width = form
        given = {name: getattr(epilogue, name) for name in ("mask", "addend", "late_addend")}
        images = {k: self.flat(x, geometry, count) for k, x in given.items() if x is not None}
        inner = epilogue._replace(**images)  # type: ignore[arg-type]
        if is_along_time(geometry):
            made = (x if x is None else x.view(batch, x.shape[1], -1, width) for x in work(inner))
            return Result._make(x if x is None else x.detach() for x in made)
        scale = per_flat_sample(epilogue.sample_scale, geometry)
        result = work(inner._replace(sample_scale=scale, planar=False, planar_copy=False))
        result = Result._make(x if x is None else regrouped(x, batch).detach() for x in result)
        if epilogue.planar:
            return result._replace(values=self.in_layout(result.values, True))
        copy = self.in_layout(result.values, True) if epilogue.planar_copy else None
        return result._replace(planar_copy=copy)

    def clip_conv(self, x: Tensor, filters: Any, geometry: Geometry, epilogue: Epilogue) -> Result:
        operands = self.flat_input(x, geometry), filters, folded(geometry)
        _, width = geometry.output_size((x.shape[2], x.shape[3]))
        form = len(x), frames_of(geometry).outputs, width
        return self.through_flat(partial(self.flat_conv, *operands), geometry, form, epilogue)

    def clip_input_grad(
        self, dy: Tensor, filters: Any, geometry: Geometry, size: Size, epilogue: Epilogue
    ) -> Result:
        frames, shape = frames_of(geometry), (len(dy), geometry.in_channels, *size)
        operands = self.flat(dy, geometry, frames.outputs), filters, folded(geometry)
        work = partial(self.flat_input_grad, *operands, flat_shape(geometry, shape)[2:])
        if not has_windows(geometry):
            return self.through_flat(work, geometry, (len(dy), frames.inputs, size[1]), epilogue)
        dx = self.to_fill(blank_images(dy, shape, planar=True))
        windows = work(Epilogue(planar=True)).values
        launch(self.kernels.overlap_frames, framing(dx, frames), windows, dx, get_num_threads())
        return self.finished(dx, epilogue)


def per_flat_sample(scale: Tensor | None, geometry: Geometry) -> Tensor | None:
    if scale is None or is_along_time(geometry):
        return scale
    return scale.repeat_interleave(frames_of(geometry).outputs)


def framing(clips: Tensor, frames: Frames) -> tuple[int, ...]:
    """As in csrc/cpu/channelwise.h."""
    batch, channels, rows, width = clips.shape
    return batch, channels, rows // frames.inputs * width, *frames, frames.outputs

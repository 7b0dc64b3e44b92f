"""Conv shapes, in plain Python. Every layer is a 2-D conv: 1-D and linear ones have unit sides.

A clip is an image too, with its frames one below the other. Neither memory format needs a copy.
"""

from collections.abc import Sequence
from typing import NamedTuple

Size = tuple[int, int]


class Frames(NamedTuple):
    """A 3-D conv's first axis."""

    taps: int
    stride: int
    padding: int
    dilation: int
    inputs: int = 0  # their number, once that is known

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def outputs(self) -> int:
        return (self.inputs + 2 * self.padding - self.reach) // self.stride + 1


class Geometry(NamedTuple):
    """What is fixed about a conv. Batch and image sizes are not, so they cause no recompiles."""

    in_channels: int
    out_channels: int
    kernel_h: int = 1
    kernel_w: int = 1
    stride_h: int = 1
    stride_w: int = 1
    pad_h: int = 0
    pad_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1
    groups: int = 1
    is_linear: bool = False  # PyTorch has one TF32 setting for convs and another for linear layers
    frames: Frames | None = None

    @property
    def kernel(self) -> Size:
        return self.kernel_h, self.kernel_w

    @property
    def stride(self) -> Size:
        return self.stride_h, self.stride_w

    @property
    def padding(self) -> Size:
        return self.pad_h, self.pad_w

    @property
    def dilation(self) -> Size:
        return self.dilation_h, self.dilation_w

    @property
    def options(self) -> tuple[tuple[int, ...], ...]:
        """The stride, the padding and the dilation, for torch's conv2d or conv3d."""
        flat = self.stride, self.padding, self.dilation
        if self.frames is None:
            return flat
        return tuple((first, *rest) for first, rest in zip(self.frames[1:4], flat, strict=True))

    @property
    def frame_taps(self) -> int:
        return self.frames.taps if self.frames else 1

    @property
    def frame_counts(self) -> tuple[int, int]:
        """Those of the input and of the output."""
        return (self.frames.inputs, self.frames.outputs) if self.frames else (1, 1)

    @property
    def taps(self) -> int:
        return self.frame_taps * self.kernel_h * self.kernel_w

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def filter_length(self) -> int:
        return self.taps * self.group_inputs

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.out_channels, self.group_inputs, self.frame_taps * self.kernel_h, self.kernel_w

    def output_size(self, size: Size) -> Size:
        reach_h = self.dilation_h * (self.kernel_h - 1) + 1
        reach_w = self.dilation_w * (self.kernel_w - 1) + 1
        inputs, outputs = self.frame_counts
        return (
            ((size[0] // inputs + 2 * self.pad_h - reach_h) // self.stride_h + 1) * outputs,
            (size[1] + 2 * self.pad_w - reach_w) // self.stride_w + 1,
        )

    def transposed_size(self, size: Size, output_padding: Size) -> Size:
        """What the transposed conv makes of `size`."""
        axes = size, self.stride, self.padding, self.dilation, self.kernel, output_padding
        height, width = (
            (side - 1) * stride - 2 * pad + dilation * (kernel - 1) + 1 + extra
            for side, stride, pad, dilation, kernel, extra in zip(*axes, strict=True)
        )
        return height, width

    def covers(self, size: Size) -> bool:
        """Whether one filter spans the whole input, which makes the conv a matrix product."""
        return (
            size == self.kernel
            and (self.groups, self.frames) == (1, None)
            and self.padding == (0, 0)
            and self.dilation == (1, 1)
        )

    def axes(self, size: Size) -> list[Frames]:
        """Its rows, its columns and any frames, all described as frames are."""
        sides = size[0] // self.frame_counts[0], size[1]
        flat = map(Frames, self.kernel, self.stride, self.padding, self.dilation, sides)
        return [*flat, self.frames] if self.frames else [*flat]

    def may_miss_input(self, size: Size) -> bool:
        """Whether some output's taps could all fall on padding."""
        return any(a.padding >= a.reach or a.inputs < a.dilation for a in self.axes(size))

    def is_cramped(self, size: Size) -> bool:
        """Whether a strided axis has one output, or is no longer than its stride.

        So is a clip with fewer frames than taps.
        """
        if self.frames and self.frames.inputs < self.frames.taps:
            return True
        strided = (axis for axis in self.axes(size) if axis.stride > 1)
        return any(axis.outputs == 1 or axis.inputs <= axis.stride for axis in strided)

    def flattened(self) -> "Geometry":
        """A covering conv as a 1 x 1 conv on the channels-last values of a whole sample."""
        return Geometry(self.filter_length, self.out_channels, is_linear=self.is_linear)


def conv_geometry(
    weight_shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Geometry:
    """From the arguments of a 1-D, 2-D or 3-D conv."""
    (filters, width, *kernel), frames = weight_shape, None
    if len(kernel) == 3:
        frames = Frames(kernel[0], stride[0], padding[0], dilation[0])
        kernel, stride, padding, dilation = kernel[1:], stride[1:], padding[1:], dilation[1:]
    if len(kernel) == 1:
        kernel, stride = [1, *kernel], (1, *stride)
        padding, dilation = (0, *padding), (1, *dilation)
    sides = (*kernel, *stride, *padding, *dilation)
    return Geometry._make((width * groups, filters, *sides, groups, False, frames))


def same_padding(
    kernel: Sequence[int], dilation: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For padding="same": each axis's padding on both sides, and what its end needs on top."""
    totals = [step * (taps - 1) for taps, step in zip(kernel, dilation, strict=True)]
    return tuple(total // 2 for total in totals), tuple(total % 2 for total in totals)

"""A 3-D conv as a 2-D one: each output frame is a sample, whose channels are a window of frames.

The weight has the same values in the same order, so it is not moved.
"""

import torch.nn.functional as F
from torch import Tensor

from ...layout import unstacked
from ...plan.geometry import Frames, Geometry

# With each value of the folded input. oneDNN is slower on a clip's few colours.
FEWEST_PRODUCTS, FEWEST_ON_COLOURS, COLOURS = 512, 256, 4


def folding_pays(geometry: Geometry) -> bool:
    """Whether the kernels win back the copy."""
    products = geometry.out_channels * geometry.kernel_h * geometry.kernel_w
    fewest = FEWEST_ON_COLOURS if geometry.in_channels <= COLOURS else FEWEST_PRODUCTS
    return geometry.groups == 1 and products // (geometry.stride_h * geometry.stride_w) >= fewest


def folded(geometry: Geometry) -> Geometry:
    channels = geometry.in_channels * geometry.frame_taps
    return geometry._replace(in_channels=channels, frames=None)


def regrouped(images: Tensor, samples: int) -> Tensor:
    """Channels-last, with their rows shared among so many `samples`."""
    _, channels, _, width = images.shape
    return images.permute(0, 2, 3, 1).reshape(samples, -1, width, channels).permute(0, 3, 1, 2)


def by_frame(outputs: Tensor, frames: Frames) -> Tensor:
    return regrouped(outputs, len(outputs) * frames.outputs)


def windows_of(images: Tensor, frames: Frames) -> Tensor:
    clips = unstacked(images, frames.inputs)
    if frames.padding:
        clips = F.pad(clips, (0, 0, 0, 0, frames.padding, frames.padding))
    windows = clips.unfold(2, frames.reach, frames.stride)[..., :: frames.dilation]
    return windows.permute(0, 2, 3, 4, 1, 5).flatten(4).flatten(0, 1).permute(0, 3, 1, 2)


def overlapped(windows: Tensor, frames: Frames) -> Tensor:
    """The adjoint of `windows_of`."""
    by_tap = windows.permute(0, 2, 3, 1).unflatten(3, (-1, frames.taps))
    by_tap = by_tap.unflatten(0, (-1, frames.outputs))
    clips = windows.new_zeros(len(by_tap), frames.inputs, *by_tap.shape[2:-1])
    for tap in range(frames.taps):
        shift = tap * frames.dilation - frames.padding
        met = [k for k in range(frames.outputs) if 0 <= k * frames.stride + shift < frames.inputs]
        if met:
            reached = clips[:, met[0] * frames.stride + shift :: frames.stride][:, : len(met)]
            reached.add_(by_tap[:, met[0] : met[-1] + 1, ..., tap])
    return clips.flatten(1, 2).permute(0, 3, 1, 2)

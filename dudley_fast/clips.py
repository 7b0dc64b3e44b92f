"""A 3-D conv as a 2-D step: each output frame is a sample, whose channels are a window of frames.

The folding is PyTorch's own ops, so every order works.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends.choice import chosen_name, load_backend
from .dispatch import SharedWeights, cast, run_plan
from .layout import laid_out, looks_planar
from .plan.geometry import conv_geometry
from .plan.plans import Plan, plan_of
from .plan.steps import ConvStep

# With each value of the folded input. oneDNN is slower on a clip's few colours.
FEWEST_PRODUCTS, FEWEST_ON_COLOURS, COLOURS = 512, 256, 4

Depth = tuple[int, int, int, int]  # the taps, stride, padding and dilation along the frames


def depth_of(weight_shape: Sequence[int], options: Sequence[Any]) -> Depth:
    """`options` are a 3-D conv's stride, padding, dilation and groups."""
    stride, padding, dilation, _ = options
    return weight_shape[2], stride[0], padding[0], dilation[0]


def flat_step(
    weight_shape: Sequence[int],
    options: Sequence[Any],
    slope: float | None,
    normed: bool,
    biased: bool,
) -> ConvStep:
    """Its weight has the same values in the same order, so groups and weight norm carry over."""
    (filters, width, taps, *kernel), (stride, padding, dilation, groups) = weight_shape, options
    shape = filters, width * taps, *kernel
    geometry = conv_geometry(shape, stride[1:], padding[1:], dilation[1:], groups)
    return ConvStep(geometry, slope, normed, biased)


def folding_pays(weight: Tensor, options: Sequence[Any], dtype: torch.dtype) -> bool:
    """Only the CPU kernels win back the copy. Forced kernels serve whatever it costs."""
    if (name := chosen_name()) != "auto":
        return name != "aten" or dtype == torch.float64  # which is how the folding is checked
    (filters, inputs, _, height, width), (stride, _, _, groups) = weight.shape, options
    products = filters * height * width // (stride[1] * stride[2])
    has_kernels = weight.is_cpu and load_backend(name, weight.device, dtype).has_image_kernels
    fewest = FEWEST_ON_COLOURS if inputs <= COLOURS else FEWEST_PRODUCTS
    return has_kernels and groups == 1 and products >= fewest


def windows_of(clips: Tensor, depth: Depth) -> Tensor:
    """(N, C, D, H, W) as (N, output frames, H, W, C, taps)."""
    taps, stride, padding, dilation = depth
    if clips.shape[2] + 2 * padding < (reach := dilation * (taps - 1) + 1):
        raise ValueError(f"x has {clips.shape[2]} frames: too few for a kernel that spans {reach}")
    if padding:
        clips = F.pad(clips, (0, 0, 0, 0, padding, padding))
    # The gradient of `unfold` is a pass of its own.
    windows = clips.unsqueeze(-1) if reach == stride == 1 else clips.unfold(2, reach, stride)
    windows = windows[..., ::dilation] if dilation > 1 else windows
    return windows.permute(0, 2, 3, 4, 1, 5)


def run_clips(
    plan: Plan,
    x: Tensor,
    parameters: Sequence[Tensor],
    unit: Tensor | None,
    weights: SharedWeights | None,
    depth: Depth,
) -> tuple[Tensor]:
    """`run_plan` for a plan of one step, whose output has five dimensions."""
    (output,), windows = plan.outputs, windows_of(cast(x)[0], depth)
    on_frames = (output._replace(ndim=4, planar=False),)
    plan = plan_of(plan.steps, on_frames, plan.from_outside, plan.slopes[-1])
    frames = windows.flatten(4).flatten(0, 1).permute(0, 3, 1, 2)
    (y,) = run_plan(plan, frames, parameters, unit, weights)
    clips = y.unflatten(0, windows.shape[:2]).transpose(1, 2)
    return (laid_out(clips, looks_planar(x) if output.planar is None else output.planar),)

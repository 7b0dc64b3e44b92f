"""Blur and resampling as one depthwise conv or its input gradient, where it is one."""

from torch import Tensor

from ... import reference
from ...layout import image_size, laid_out, looks_planar
from ...plan.geometry import Geometry
from ...plan.resampling import Resampling
from . import convs


def depthwise(step: Resampling, channels: int, padded: bool) -> Geometry:
    rows, columns = step.axes
    padding = (rows.before, columns.before) if padded else (0, 0)
    return Geometry(
        channels,
        channels,
        rows.taps,
        columns.taps,
        rows.down,
        columns.down,
        padding[0],
        padding[1],
        groups=channels,
    )


def pads_by_itself(step: Resampling, x_size: tuple[int, int]) -> bool:
    """Whether a conv's padding, which is alike at both ends, gives the same."""
    return all(
        0 <= axis.before < axis.taps
        and axis._replace(after=axis.before).output_size(side) == axis.output_size(side)
        for axis, side in zip(step.axes, x_size, strict=True)
    )


def resample(x: Tensor, taps: Tensor, step: Resampling, planar: bool) -> Tensor:
    channels, size, keeps_planar = x.shape[1], image_size(x), looks_planar(x)
    (rows, columns), result_size = step.axes, step.output_size(size)
    rises, falls = rows.up * columns.up > 1, rows.down * columns.down > 1
    is_transposed = rises or (step.flipped and not falls)
    if step.replicates or (rises and falls):
        return laid_out(reference.resample(x, taps, step), planar).detach()
    # An input gradient reads its filter backwards.
    weight = taps.flip(2, 3) if step.flipped != is_transposed else taps
    weight = convs.dense(weight.expand(channels, -1, -1, -1), keeps_planar)
    as_conv = step.adjoint(size) if is_transposed else step
    is_padded = pads_by_itself(as_conv, result_size if is_transposed else size)
    geometry, (rows, columns) = depthwise(as_conv, channels, is_padded), as_conv.axes
    sides = columns.before, columns.after, rows.before, rows.after
    if not is_transposed:
        source = x if is_padded else reference.padded(x, *sides)
        y = convs.conv(source, weight, None, geometry, keeps_planar)
    elif is_padded:
        y = convs.input_grad(x, weight, geometry, result_size, keeps_planar)
    else:
        whole = convs.input_grad(
            x, weight, geometry, geometry.transposed_size(size, (0, 0)), keeps_planar
        )
        y = reference.padded(whole, *(-side for side in sides))
    return laid_out(y, planar).detach()

"""An upper bound on the operator norm of a zero-padded 2-D conv, in float64.

The conv is a part of a circular one, whose norm the Fourier transform gives. Where the maps are so
small that this is loose, a Cholesky factorisation of t^2 - A A' proves a tighter t.
"""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..plan.geometry import Geometry, Size

ROUNDING_MARGIN = 1 + 1e-5
LOOSE = 1.12
# In operations and rows: a factorisation that is always worth it, and the largest that is tried.
CHEAP, LARGEST_BLOCK = 10**9, 8192


class Axis(NamedTuple):
    """An undilated conv along one axis: output m's tap t reads input m * stride + t - skipped."""

    taps: int
    stride: int
    skipped: int
    inputs: int
    outputs: int

    def links(self, from_outputs: bool) -> Tensor:
        """For each tap and each output (or input), the input (or output) that it meets, or -1."""
        taps = torch.arange(self.taps)[:, None]
        if from_outputs:
            met = torch.arange(self.outputs) * self.stride + taps - self.skipped
            return met.where((met >= 0) & (met < self.inputs), -1)
        offset = torch.arange(self.inputs) + self.skipped - taps
        met = offset // self.stride
        return met.where((offset % self.stride == 0) & (met >= 0) & (met < self.outputs), -1)


def independent_axes(
    size: int, outputs: int, taps: int, stride: int, pad: int, dilation: int
) -> set[Axis]:
    """The distinct sets of outputs that share no input with the others."""
    common = math.gcd(stride, dilation)
    step = outputs if taps <= stride // common else dilation // common
    axes = set()
    for first in range(min(step, outputs)):
        start, count = first * stride - pad, len(range(first, outputs, step))
        low = max(0, -(start // dilation))
        high = min((count - 1) * stride // common + taps, -((start - size) // dilation))
        if low < high:
            axes.add(Axis(taps, stride // common if count > 1 else taps, low, high - low, count))
    return axes


def conv_norm(weight: Tensor, geometry: Geometry, size: Size, outputs: Size) -> float:
    filters = weight.detach().cpu().double().reshape(geometry.weight_shape)
    peak = float(filters.abs().max())
    if peak == 0:
        return 0.0
    groups = (filters / peak).unflatten(0, (geometry.groups, -1)).unique(dim=0)
    sides = zip(size, outputs, *geometry_by_axis(geometry), strict=True)
    pieces = itertools.product(*(independent_axes(*side) for side in sides))
    return peak * ROUNDING_MARGIN * max((piece_norm(groups, *axes) for axes in pieces), default=0)


def geometry_by_axis(geometry: Geometry) -> tuple[Size, ...]:
    return geometry.kernel, geometry.stride, geometry.padding, geometry.dilation


def largest_singular_values(matrices: Tensor) -> Tensor:
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mH
    values: Tensor = torch.linalg.eigvalsh(wide @ wide.mH)[..., -1].clamp_min(0).sqrt()
    return values


def singular_value_bounds(matrices: Tensor, squarings: int = 8) -> Tensor:
    """From above: the Frobenius norm of a high power of A A' is nearly its largest eigenvalue.

    On many small matrices, LAPACK's threads would mostly wait for each other.
    """
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mH
    power, bound = wide @ wide.mH, torch.ones(())
    for k in range(squarings + 1):
        size = torch.view_as_real(power).square().sum((-3, -2, -1)).sqrt().clamp_min(1e-150)
        bound = bound * size ** (0.5 ** (k + 1))
        if k < squarings:
            power = power * (1 / size)[..., None, None]
            power = power @ power
    return bound


def piece_norm(groups: Tensor, down: Axis, across: Axis) -> float:
    """`groups` is (groups, out, in, height, width)."""
    if down.outputs == across.outputs == 1:
        seen = groups.narrow(3, down.skipped, down.inputs).narrow(4, across.skipped, across.inputs)
        return float(largest_singular_values(seen.flatten(2)).max())
    if down.outputs * across.taps < across.outputs * down.taps:  # the longer side goes down
        groups, down, across = groups.transpose(3, 4), across, down
    uppers, best = fourier_bounds(groups, down, across), 0.0
    for index in uppers.argsort(descending=True):
        if uppers[index] <= best:
            break
        best = max(best, tightened(groups[index], down, across, float(uppers[index])))
    return best


def fourier_bounds(groups: Tensor, down: Axis, across: Axis) -> Tensor:
    """One for each group. The stride's phases become channels."""
    waves, slack = [], 1.0
    for dimension, axis in ((3, down), (5, across)):
        cells = -(-axis.taps // axis.stride)
        ends = (0, cells * axis.stride - axis.taps)
        groups = F.pad(groups, ends if dimension == 5 else (0, 0, *ends))
        groups = groups.unflatten(dimension, (cells, axis.stride))
        count = axis.outputs + cells - 1
        if cells == 1:
            count = 1
        elif count > 16 * (cells - 1):
            # A coarser grid misses a trigonometric polynomial's peak by at most this factor.
            count, slack = 16 * (cells - 1), slack / math.cos(math.pi / 32)
        angles = (
            torch.outer(torch.arange(count), torch.arange(cells)).double() * 2 * math.pi / count
        )
        waves.append(torch.polar(torch.ones_like(angles), angles))
    phases = groups.permute(0, 1, 2, 4, 6, 3, 5).flatten(2, 4).to(torch.complex128)
    peaks = [
        singular_value_bounds(torch.einsum("goiw,fw->fgoi", wave @ phases, waves[1])).amax(0)
        for wave in waves[0][: len(waves[0]) // 2 + 1]  # the others are conjugates
    ]
    return slack * torch.stack(peaks).amax(0)


def tightened(filters: Tensor, down: Axis, across: Axis, upper: float) -> float:
    gram = min((Gram(filters, down, across, side) for side in (True, False)), key=Gram.cost)
    if gram.block > LARGEST_BLOCK:
        return upper
    lower = estimate(filters, down, across)
    if gram.cost() > CHEAP and upper <= LOOSE * lower:
        return upper
    guesses = (lower * factor for factor in (1.002, 1.03, LOOSE) if lower * factor < upper)
    return next(filter(gram.is_below, guesses), upper)


def estimate(filters: Tensor, down: Axis, across: Axis, steps: int = 24) -> float:
    """From below, by Lanczos's method. It only guides the search, so float32 will do."""
    weight, stride = filters.float(), (down.stride, across.stride)
    pads = [
        side
        for axis in (across, down)
        for side in (
            axis.skipped,
            (axis.outputs - 1) * axis.stride + axis.taps - axis.skipped - axis.inputs,
        )
    ]
    shape = weight.shape[1], down.inputs, across.inputs
    vector = torch.randn(shape, generator=torch.Generator().manual_seed(0)).flatten()
    basis, images = vector.new_empty(0, len(vector)), []
    for _ in range(min(steps, len(vector))):
        length = vector.norm()
        for _ in range(2):
            vector = vector - basis.T @ (basis @ vector)
        if vector.norm() <= 1e-4 * length:
            break
        basis = torch.cat([basis, (vector / vector.norm())[None]])
        images.append(F.conv2d(F.pad(basis[-1].view(shape), pads), weight, stride=stride))
        back = F.conv_transpose2d(images[-1], weight, stride=stride)
        vector = F.pad(back, [-side for side in pads]).flatten()
    return float(largest_singular_values(torch.stack(images).flatten(1).double()))


class Gram:
    """A A' or A' A. In blocks of a few lines of pixels, it is tridiagonal."""

    def __init__(self, filters: Tensor, down: Axis, across: Axis, of_outputs: bool) -> None:
        self.filters = filters if of_outputs else filters.transpose(0, 1)
        self.down, self.across = down.links(of_outputs), across.links(of_outputs)
        reach = (down.taps - 1) // down.stride if of_outputs else down.taps - 1
        self.lines = max(1, min(reach, self.down.shape[1]))
        self.block = self.lines * self.across.shape[1] * len(self.filters)

    def cost(self) -> float:
        return 3 * self.block**3 * self.down.shape[1] / self.lines

    def is_below(self, norm: float) -> bool:
        def meet(a: Tensor, b: Tensor) -> Tensor:
            return (
                (a[:, None, :, None] == b[None, :, None, :]) & (a >= 0)[:, None, :, None]
            ).double()

        pairs = torch.einsum("oitu,pivw->tvuwop", self.filters, self.filters)
        sideways = meet(self.across, self.across)

        def block(rows: Tensor, columns: Tensor) -> Tensor:
            lines = torch.einsum("tvyz,tvuwop->yzuwop", meet(rows, columns), pairs)
            return torch.einsum("yzuwop,uwxs->yxozsp", lines, sideways).flatten(3).flatten(0, 2)

        factor = before = None
        for lines in self.down.split(self.lines, 1):
            rest = block(lines, lines).neg_()
            rest.diagonal().add_(norm**2)
            if factor is not None and before is not None:
                coupling = torch.linalg.solve_triangular(factor, block(before, lines), upper=False)
                rest.addmm_(coupling.T, coupling, alpha=-1)
            (factor, failed), before = torch.linalg.cholesky_ex(rest), lines
            if failed:
                return False
        return True

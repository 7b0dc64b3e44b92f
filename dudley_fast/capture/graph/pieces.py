"""Fused steps that stand by themselves between runs: resampling, (de)modulation and norms."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ... import checks, reference
from ...autograd.demodulation import demodulate
from ...autograd.modulation import modulate
from ...autograd.resampling import filter_of, resample
from ...backends import backend_for
from ...backends.choice import chosen_name, load_backend
from ...dispatch import cast, run_norm
from ...layout import laid_out, looks_planar
from ...plan.normalisation import NormStep
from ...plan.resampling import BILINEAR, FixedResampling, Resampling
from ...plan.steps import Modulation
from ...specs import Normalisation
from ..request import LayerReport, activation_name
from .effects import Effects
from .nodes import operand

FEWEST_VALUES = 2**16  # for which a pooling or interpolation of ours is worth its call


class Piece(NamedTuple):
    """`function(step, *operands, planar)`, which executes in the place of the last of `nodes`."""

    function: Callable[..., Tensor]
    step: Any
    operands: Sequence[Any]
    nodes: Sequence[Node]
    spare: Sequence[Node] = ()  # to be erased too, unless something else reads them


def can_run_as_one(nodes: Sequence[Node], effects: Effects, region: frozenset[Node]) -> bool:
    return (
        all(len(node.users) == 1 for node in nodes[:-1])
        and len({node in region for node in nodes}) == 1
        and not any(map(effects.has_hidden_writes, nodes))
        and all(
            effects.can_delay(node, nodes[-1], set(node.all_input_nodes).difference(nodes))
            for node in nodes
        )
    )


def has_kernels_for(x: Tensor) -> bool:
    return backend_for(x).has_image_kernels and checks.in_plain_memory([x]) and x.numel() > 0


def run_filter(step: Resampling, x: Tensor, taps: Tensor, repeated: bool, planar: bool) -> Tensor:
    """Eager had `repeated` the taps for each channel, and so kept a copy of its own."""
    x, _ = cast(x)
    if repeated:
        taps = taps.to(x.dtype, copy=True).reshape(1, 1, step.rows.taps, step.columns.taps)
    return resample(x, taps.to(x.dtype), step, planar)


def run_fixed(fixed: FixedResampling, x: Tensor, mode: str) -> Tensor:
    """Like torch's own, it answers in the format of `x`, and so is not told one."""
    planar = looks_planar(x)
    # Channels-last, torch's own are as fast as ours, but for the atomic sums of this one on a GPU.
    gains = x.numel() >= FEWEST_VALUES and planar if x.is_cpu else fixed is BILINEAR
    if gains and has_kernels_for(x):
        return resample(x, filter_of(fixed, x.dtype, x.device), fixed.step, planar)
    if mode == "average":
        return F.avg_pool2d(x, 2)
    y: Tensor = F.interpolate(x, scale_factor=2, mode=mode)
    return y


def run_modulation(
    step: Modulation,
    x: Tensor,
    scale: Tensor,
    noise: Tensor | None,
    bias: Tensor | None,
    planar: bool,
) -> Tensor:
    function = modulate if has_kernels_for(x) else reference.modulate
    return laid_out(function(x, scale, noise, bias, step), planar)


def run_demodulation(
    step: tuple[float, int, torch.dtype], weight: Tensor, scale: Tensor, planar: bool
) -> Tensor:
    """`step` has the epsilon, and the result's number of axes and dtype."""
    eps, ndim, dtype = step
    factors = demodulate(weight, scale.to(weight.dtype), eps).to(dtype)
    return factors if ndim == 2 else factors[:, :, None, None, None]


def run_normalisation(
    step: NormStep,
    x: Tensor,
    vectors: Sequence[Any],
    written: bool,
    sums: Sequence[Tensor],
    planar: bool | None,
) -> Tensor:
    return run_norm(x, Normalisation(step, *vectors), planar, written, sums)


PIECES = run_filter, run_fixed, run_modulation, run_demodulation, run_normalisation


def piece_backend_name(device: torch.device, dtype: torch.dtype) -> str:
    if (name := chosen_name()) != "auto":
        return name
    if not load_backend(name, device, dtype).has_image_kernels:
        return "aten"
    return "native" if device.type == "cpu" else "triton"


def work_of(piece: Piece) -> list[str]:
    """That of a piece that has no row of its own."""
    if piece.function is not run_modulation:
        return []
    (slope, gain), (_, _, noise, bias) = piece.step, piece.operands
    activation = activation_name(slope)
    parts = {"noise": noise, "bias": bias, activation: slope is not None, "gain": gain != 1}
    return ["scale", *(part for part, present in parts.items() if present)]


def with_neighbours(
    row: LayerReport, first: Node, last: Node, pieces: Sequence[Piece]
) -> LayerReport:
    """A layer's `row`, with the pieces just before its `first` node and just after its `last`."""
    before = [part for p in pieces if p.nodes[-1] is operand(first) for part in work_of(p)]
    after = [part for p in pieces if p.operands[0] is last for part in work_of(p)]
    return row._replace(work=" + ".join([*before, row.work, *after]))

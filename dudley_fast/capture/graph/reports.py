"""What became of a graph's convs and matrix products: a row for each, and their work."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from ...plan.steps import ConvStep
from ..request import LayerReport, fused_report
from .calls import step_of
from .effects import Effects
from .links import Link, as_link
from .nodes import Call, call_of, example, module_path, operand, sides_at_capture
from .norms import Norm
from .ops import Kind
from .pieces import Piece, piece_backend_name, with_neighbours
from .runs import Run
from .trunks import Trunk


class Products(NamedTuple):
    """Those of a graph that is yet to be rewritten."""

    graph: Graph
    runs: Sequence[Run]
    trunks: Sequence[Trunk]
    pieces: Sequence[Piece]
    norms: Sequence[Norm]

    def each(self) -> Iterator[tuple[Node, Call, Any]]:
        """With the link or the trunk's block that takes it, or None."""
        fused: dict[Node, Any] = {link.nodes[0]: link for run in self.runs for link in run.links}
        for trunk in self.trunks:
            fused.update(zip(trunk.nodes[::3], trunk.blocks, strict=True))
        fused.update((node, piece) for piece in self.pieces for node in piece.nodes)
        for node in self.graph.nodes:
            call = call_of(node)
            if call and (call.op.kind in (Kind.CONV, Kind.MATRIX) or call.op.name.endswith("mm")):
                yield node, call, fused.get(node)

    def multiply_adds(self) -> tuple[list[int], int]:
        """Each one's, and the sum of the fused ones', at the sizes of the capture."""
        counts = [(multiply_adds(node, call), fused) for node, call, fused in self.each()]
        return [count for count, _ in counts], sum(count for count, fused in counts if fused)

    def rows(self, effects: Effects, device: torch.device | None) -> list[LayerReport]:
        """`device` is for examples that have none."""
        rows = []
        for node, call, fused in self.each():
            path, y = module_path(node), example(node)
            report = partial(fused_report, path, device or y.device, y.dtype)
            if isinstance(fused, Link):
                v, options = example(fused.v), map_arg(fused.options, example)
                step = step_of(v, options, fused.slope, bool(fused.g), bool(fused.bias))
                images = y if step.transposed else example(operand(node))
                step = step._replace(residual=fused.residual, shortcut=fused.shortcut)
                row = report(step, v.ndim, fused.gain, shape_as_images(images.shape))
                rows.append(with_neighbours(row, node, fused.last, self.pieces))
            elif isinstance(fused, Piece):
                backend = piece_backend_name(y.device, y.dtype)
                rows.append(LayerReport(path, f"{call.op.name} as a blur", None, backend))
            elif fused:
                geometry, output_padding, slope, *_ = fused.step
                row = report(ConvStep(geometry, slope, False, False, output_padding), 4)
                rows.append(row._replace(work=row.work.replace("conv2d +", "conv2d + BatchNorm +")))
            else:
                rows.append(LayerReport(path, call.op.name, str(as_link(node, effects))))
            before, after = (
                [norm.work for norm in self.norms if (norm.layer, norm.follows) == (node, follows)]
                for follows in (False, True)
            )
            rows[-1] = rows[-1]._replace(work=" + ".join([*before, rows[-1].work, *after]))
        return rows


def multiply_adds(node: Node, call: Call) -> int:
    x, weight, *_ = (example(value) for value in call.given.values())
    if call.op.name == "addmm":
        x = weight
    if call.op.kind is not Kind.CONV:
        return size_of(example(node).shape) * size_of(x.shape[-1:])
    images = x if "transpose" in call.op.name else example(node)
    return size_of(images.shape) * size_of(weight.shape[1:])


def size_of(shape: Sequence[Any]) -> int:
    return math.prod(sides_at_capture(shape))


def shape_as_images(shape: Sequence[Any]) -> tuple[int, ...] | None:
    batch, channels, *sides = sides_at_capture(shape)
    return (batch, channels, *[1] * (2 - len(sides)), *sides) if len(sides) <= 2 else None

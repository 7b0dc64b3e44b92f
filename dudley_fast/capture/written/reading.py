"""A Sequential or a single layer as it was last recognised, and its stretches of known layers."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _torch, checks
from ...autograd.engine import autocast_dtype
from ...layout import looks_planar
from ..graph import Program
from ..recognise import has_stock_convs, is_bare, is_plain_sequence, is_stock_layer
from ..request import findings_so_far
from .snapshot import Snapshot
from .spelling import Line, Spelling, compute_weight, spelling_of
from .writing import Script, new_program, shape_after, shared_program

MAX_INPUT_FORMS = 256


class Leaf(NamedTuple):
    module: int  # its place among the snapshot's modules
    tensors: slice  # and those of its tensors
    spelling: Spelling | None
    is_inert: bool  # it runs none of the user's code


class Stretch(NamedTuple):
    program: Program
    end: int  # the first leaf after it
    tensors: slice
    preparations: list[tuple[Callable[..., None], int, int]]  # with a module's and a tensor's place
    scale: float  # its work, against that of the program's example


class Reading:
    def __init__(self, root: nn.Module) -> None:
        self.snapshot = Snapshot()
        self.stretches: dict[tuple[Any, ...], Stretch | None] = {}
        self.is_bare = is_bare(root)
        # A Sequential's own hooks are its caller's business.
        self.is_sequence = is_plain_sequence(root, ignore_hooks=True)
        self.leaves = list(self.read(root, self.is_sequence))
        self.computes_weights = any(
            leaf.spelling and leaf.spelling.prepare is compute_weight for leaf in self.leaves
        )
        is_generator = self.is_sequence and any(
            isinstance(module, nn.ConvTranspose2d) for module in root.modules()
        )
        # Nothing is fused between such a model's stretches, so a capture would gain nothing.
        self.is_stock_generator = is_generator and all(leaf.is_inert for leaf in self.leaves)

    def read(self, module: Any, is_sequence: bool) -> Iterator[Leaf]:
        snapshot = self.snapshot
        if is_sequence:
            snapshot.add_module(module)
            for child in module:
                yield from self.read(child, is_plain_sequence(child))
            return
        place, start = len(snapshot.modules), len(snapshot.present.names)
        spelling = spelling_of(module, snapshot)
        is_inert = is_stock_layer(module) and is_bare(module) and not _torch.children_of(module)
        tensors = slice(start, len(snapshot.present.names))
        yield Leaf(place, tensors, spelling, is_inert or spelling is not None)

    def stretch(self, start: int, x: Any, modules: Sequence[nn.Module]) -> Stretch | None:
        """The longest from that leaf on, if it fuses anything. Misfits raise their own errors."""
        if type(x) not in checks.PLAIN_TYPES or x.is_nested or x.layout is not torch.strided:
            return None
        if findings_so_far() is not None:
            return self.new_stretch(start, x, modules)
        form = start, x.shape, x.stride(), x.dtype, x.is_cpu
        try:
            return self.stretches[form]
        except KeyError:
            if len(self.stretches) >= MAX_INPUT_FORMS:
                self.stretches.clear()
        stretch = self.stretches[form] = self.new_stretch(start, x, None)
        return stretch

    def new_stretch(
        self, start: int, x: Tensor, to_report: Sequence[nn.Module] | None
    ) -> Stretch | None:
        if x.dtype not in checks.FLOAT_DTYPES or x.ndim < 2 or x.numel() == 0:
            return None
        lines: list[Line] = []
        shapes: list[Any] = [tuple(x.shape)]
        taken: list[tuple[Leaf, Spelling]] = []
        for leaf in self.leaves[start:]:
            if (spelling := leaf.spelling) is None:
                break
            if spelling.lines:
                first, *activation = spelling.lines
                if not may_follow(first, lines) or not (shape := shape_after(first, shapes[-1])):
                    break
                lines += spelling.lines
                shapes += [shape] * (1 + len(activation))
            taken.append((leaf, spelling))
        if not any(line.product for line in lines):
            return None

        planar = x.ndim != 4 or looks_planar(x)
        script = Script(tuple(lines), tuple(shapes), x.dtype, planar, x.is_cpu)
        if to_report is None:
            program, size = shared_program(script)
        else:
            paths = {module: name for name, module in to_report[0].named_modules()}
            names = [paths[to_report[leaf.module]] for leaf, each in taken for _ in each.lines]
            script = script._replace(dtype=autocast_dtype(x) or x.dtype)
            program, size = new_program(script, names, x.device)
        tensors = slice(taken[0][0].tensors.start, taken[-1][0].tensors.stop)
        preparations = [
            (each.prepare, leaf.module, leaf.tensors.start) for leaf, each in taken if each.prepare
        ]
        stretch = Stretch(program, start + len(taken), tensors, preparations, x.numel() / size)
        return stretch if program.fuses else None


def may_follow(line: Line, lines: Sequence[Line]) -> bool:
    # An activation may be in place, and so must not be written onto the caller's tensor.
    is_activation = line.function is not torch.flatten and not line.tensors
    return not is_activation or any(each.tensors for each in lines)


# By the root's id, so that nothing is added to a module that is not accelerated.
readings: dict[int, Reading] = {}


def reading_of(root: nn.Module) -> tuple[Reading, list[Any], list[Tensor]] | None:
    """With the snapshot's modules and tensors. None while nothing may be fused."""
    if _torch.has_global_hooks() or not has_stock_convs():
        return None
    reading = readings.get(id(root))
    if reading and (current := reading.snapshot.compared()):
        return reading, *current
    fresh = Reading(root)
    if reading is None:
        weakref.finalize(root, readings.pop, id(root), None).atexit = False
    readings[id(root)] = fresh
    return fresh, *fresh.snapshot.take()

"""Writes lines into a graph of the kind that Dynamo captures, for the same rewriter."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from ... import _torch
from ...layout import memory_format
from ..graph import Program
from .spelling import Line

Shape = tuple[int, ...]
MAX_PROGRAMS = 256


def shape_after(line: Line, shape: Shape) -> Shape | None:
    """None if `line` does not take a batch of that shape."""
    if line.function is torch.flatten:
        start, end = (axis + len(shape) * (axis < 0) for axis in line.options)
        if not 0 <= start <= end < len(shape):
            return None
        return *shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]
    if line.normalises:
        channels, dimensions = line.normalises
        return shape if len(shape) in dimensions and shape[1] == channels else None
    if (step := line.product) is None:
        return shape
    if len(shape) != len(line.tensors[0][0]) or shape[1] != step.in_channels:
        return None
    *_, height, width = 1, 1, *shape[2:]
    size = step.output_size((height, width))
    return (shape[0], step.out_channels, *size[4 - len(shape) :]) if min(size) > 0 else None


class Script(NamedTuple):
    lines: tuple[Line, ...]
    shapes: tuple[Shape, ...]  # the input's, and then each line's result's
    dtype: torch.dtype
    planar: bool
    on_cpu: bool

    def outline(self) -> tuple[Any, ...]:
        """All that the rewriter makes use of, so that other sizes get the same program."""
        functions = [line.function for line in self.lines]
        shapes = (
            (min(shape[0], 2), *shape[1:])
            if functions[k : k + 1] == [torch.flatten] and F.linear in functions[k:]
            else tuple(min(side, 2) for side in shape)
            for k, shape in enumerate(self.shapes)
        )
        return self.lines, *shapes, self.dtype, self.planar, self.on_cpu


class Written(NamedTuple):
    program: Program
    input_size: int  # the number of values in the example


programs: dict[tuple[Any, ...], Written] = {}


def shared_program(script: Script) -> Written:
    if (written := programs.get(outline := script.outline())) is None:
        if len(programs) >= MAX_PROGRAMS:
            programs.clear()
        written = programs[outline] = new_program(script)
    return written


def new_program(
    script: Script, names: Sequence[str] = (), device: torch.device | None = None
) -> Written:
    """It takes x, and then the lines' tensors. For reports, `names` are those of their modules."""
    with torch.inference_mode(False):  # which also turns autograd on
        writer = Writer(script)
        for k, (line, shape) in enumerate(zip(script.lines, script.shapes[1:], strict=True)):
            writer.write(line, shape, names[k] if names else "")
        writer.graph.output((writer.value,))
        examples = [node.meta["example_value"] for node in writer.inputs]
        program = Program(nn.Module(), writer.graph, examples, 0, device)
    return Written(program, math.prod(script.shapes[0]))


def blank(shape: Shape, dtype: torch.dtype, planar: bool = True) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=memory_format(planar))


class Writer:
    """The examples are meta tensors. No op runs on them: torch's meta kernels load SymPy."""

    def __init__(self, script: Script) -> None:
        self.graph, self.dtype, self.planar = Graph(), script.dtype, script.planar
        # Those that answer in planar format, whatever they are given.
        self.planar_ops = F.instance_norm, None if script.on_cpu else F.group_norm
        self.inputs = [self.graph.placeholder("x")]
        self.value = self.inputs[0]
        self.value.meta["example_value"] = self.example(script.shapes[0])

    def example(self, shape: Shape) -> Tensor:
        return blank(shape, self.dtype, self.planar or len(shape) != 4).requires_grad_()

    def placeholder(self, shape: torch.Size, dtype: torch.dtype) -> Node:
        with self.graph.inserting_after(self.inputs[-1]):
            self.inputs.append(node := self.graph.placeholder(f"tensor_{len(self.inputs)}"))
        node.meta["example_value"] = blank(shape, dtype)
        return node

    def write(self, line: Line, shape: Shape, name: str) -> None:
        tensors: list[Any] = [form and self.placeholder(*form) for form in line.tensors]
        self.planar |= line.function in self.planar_ops
        options = list(line.options)
        result = self.example(shape)
        if line.normed:
            weight = self.graph.call_function(_torch.weight_norm, (*tensors[:2], 0))
            weight.meta["example_value"] = blank(*line.tensors[0])
            tensors[:2] = [weight]
        if line.product and len(tensors) == 1:
            tensors.append(None)  # the bias
        elif line.function is F.group_norm:
            tensors.insert(0, options.pop(0))
        elif line.function is F.batch_norm and tensors[4:]:
            counter = tensors.pop()
            self.graph.call_method("add_", (counter, 1)).meta.update(counter.meta)
        elif line.function is torch.flatten:  # it may be a view
            result = self.value.meta["example_value"].as_strided(shape, result.stride())
        self.value = self.graph.call_function(line.function, (self.value, *tensors, *options))
        self.value.meta["example_value"] = result
        self.value.meta["nn_module_stack"] = {"layer": (f"L['model'].{name}", None)}

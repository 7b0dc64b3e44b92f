"""Finds the runs of a graph's nodes that one fused stack can compute."""

import math
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, Node

from ...autograd.library import as_geometry
from ...checks import FLOAT_DTYPES
from ...plan.geometry import same_padding
from .effects import Effects
from .nodes import activation_slope, arguments_of, call_of, example, is_tensor, operand, per_axis


@dataclass
class Link:
    """A layer, with the nodes that stand for its tensors. `nodes` begins with its conv."""

    nodes: list[Node]
    v: Node
    g: Node | None
    bias: Node | None
    options: tuple[Any, ...]  # stride, padding, dilation and groups
    slope: float | None = None
    gain: float = 1.0  # a positive factor after it, which its weights can carry
    replaced: list[Node] = field(default_factory=list)  # torch's weight norm

    def operands(self) -> list[Node | None]:
        return [self.v, self.g, self.bias]


def conv_options(given: dict[str, Any], kernel: torch.Size) -> tuple[Any, ...] | str:
    stride = per_axis(given["stride"], len(kernel))
    dilation = per_axis(given["dilation"], len(kernel))
    padding = given["padding"]
    if padding == "same":
        if not all(isinstance(number, int) for number in (*kernel, *dilation)):
            return "its padding varies"
        padding, extra = same_padding(kernel, dilation)
        if any(extra):
            return "its padding is uneven"
    padding = per_axis(0 if padding == "valid" else padding, len(kernel))
    return stride, padding, dilation, given["groups"]


def as_link(node: Node, effects: Effects) -> Link | str:
    """`node` as a fused layer, or why it is none."""
    call = call_of(node)
    if call is None or not call.op.fusable:
        return "there is no fused kernel for it"
    given = call.given
    if call.op.name == "layer":
        _, v, g, bias, numbers, slope, _ = given.values()
        shape, axes = as_geometry(numbers), slice(4 - example(v).ndim, 2)
        options = shape.stride[axes], shape.padding[axes], shape.dilation[axes], shape.groups
        return Link([node], v, g, bias, options, slope)

    x, v, bias = given["input"], given["weight"], given["bias"]
    weight = example(v)
    if example(x).ndim != weight.ndim or weight.ndim < 2:
        return "its input is not a plain batch"
    if {example(x).dtype, weight.dtype} - set(FLOAT_DTYPES) or weight.numel() == 0:
        return "its weight is empty, or not of a supported dtype"
    if bias and (example(bias).dtype, example(bias).shape) != (weight.dtype, weight.shape[:1]):
        return "its bias has another dtype or shape than its weight"
    found = conv_options(given, weight.shape[2:]) if weight.ndim > 2 else ((), (), (), 1)
    if isinstance(found, str):
        return found
    if (norm := arguments_of(v, "_weight_norm")) and norm["dim"] == 0:
        direction, g = norm["v"], norm["g"]
        if not effects.is_tangled(v) and effects.can_delay(v, node, (direction, g)):
            return Link([node], direction, g, bias, found, replaced=[v])
    return Link([node], v, None, bias, found)


def absorbs(link: Link, node: Node, varying: frozenset[Node]) -> bool:
    """Takes `node`, the one reader of `link`'s result, into `link` if it can."""
    tail, call = link.nodes[-1], call_of(node)
    if call is None or not is_tensor(node) or example(node).dtype != example(tail).dtype:
        return False
    name, given = call.op.name, call.given
    others = [each for each in (given.get("input"), given.get("other")) if each is not tail]
    other = others[0] if len(others) == 1 and given.get("alpha", 1) == 1 else None
    if (
        link.slope is None
        and operand(node) is tail
        and (slope := activation_slope(node)) is not None
    ):
        link.slope = slope
    elif name == "mul" and is_gain(other):
        link.gain *= other
    elif name == "div" and is_gain(other) and operand(node) is tail:
        link.gain /= other
    elif (
        name == "add" and isinstance(other, Node) and other not in varying and is_bias(link, other)
    ):
        link.bias = other
    else:
        return False
    link.nodes.append(node)
    return True


def is_gain(factor: object) -> TypeGuard[float]:
    return isinstance(factor, int | float) and 0 < factor < math.inf


def is_bias(link: Link, node: Node) -> bool:
    if link.bias or link.slope is not None or link.gain != 1 or not is_tensor(node):
        return False
    bias, y = example(node), example(link.nodes[-1])
    by_channel = (1, y.shape[1], *[1] * (y.ndim - 2))
    return bias.dtype == example(link.v).dtype and bias.shape in (by_channel, by_channel[1:])


def longest_run(first: Link, effects: Effects, varying: frozenset[Node]) -> list[Link]:
    """The run will execute in its last node's place."""
    run, x = [first], operand(first.nodes[0])
    while len((tail := run[-1].nodes[-1]).users) == 1 and not effects.is_tangled(tail):
        (reader,) = tail.users
        if (tail in varying) != (reader in varying):
            break  # the closed form ends here
        if effects.is_tangled(reader) or not all(
            effects.can_delay(link.nodes[0], reader, [x, *link.operands()]) for link in run
        ):
            break
        if absorbs(run[-1], reader, varying):
            continue
        link = as_link(reader, effects)
        if isinstance(link, str) or operand(reader) is not tail or tail in link.operands():
            break
        run.append(link)
    return run


def find_runs(graph: Graph, effects: Effects, varying: frozenset[Node]) -> list[list[Link]]:
    runs, taken = [], set()
    for node in graph.nodes:
        if node not in taken and isinstance(link := as_link(node, effects), Link):
            runs.append(longest_run(link, effects, varying))
            taken |= {each for link in runs[-1] for each in link.nodes}
    return runs

"""A graph's conv or linear layer, with what its kernel takes over from the nodes after it."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch.fx import Node

from ... import _torch
from ...autograd.library import LAYER, as_geometry
from ...checks import FLOAT_DTYPES
from ...plan.geometry import same_padding
from .effects import Effects
from .nodes import (
    Call,
    activation_slope,
    arguments_of,
    call_of,
    example,
    is_tensor,
    nodes_in,
    operand,
    per_axis,
)
from .pieces import Piece


@dataclass(eq=False)
class Link:
    """A layer, with the nodes that stand for its tensors. `nodes` begins with its conv."""

    nodes: list[Node]
    v: Node
    g: Node | None
    bias: Node | None
    options: tuple[Any, ...]  # stride, padding, dilation, groups; if transposed, output padding
    slope: float | None = None
    gain: float = 1.0  # a positive factor after it, which its weights can carry
    replaced: list[Node] = field(default_factory=list)  # torch's weight norm
    reshapes: list[Node] = field(default_factory=list)  # those of its result, in order
    late_nodes: list[Node] = field(default_factory=list)  # taken in from behind a reshape
    covers: tuple[int, ...] | None = None  # the image that a linear layer takes flattened
    residual: int | None = None  # as a `ConvStep`'s
    shortcut: int | None = None  # likewise
    adds: "Link | None" = None  # a shortcut's other term
    blur: Piece | None = None

    def operands(self) -> list[Node | None]:
        return [self.v, self.g, self.bias, self.blur and self.blur.operands[1]]

    def own_nodes(self) -> list[Node]:
        return [*(self.blur.nodes if self.blur else ()), *self.nodes, *self.late_nodes]

    def connections(self) -> tuple[Any, ...]:
        """For `calls.planned`, in plain tuples, which a graph can hold."""
        blur = self.blur and (*map(tuple, self.blur.step.axes), self.blur.step.flipped)
        return self.residual, self.shortcut, blur

    @property
    def takes_a_sum(self) -> bool:
        return (self.slope, self.residual, self.shortcut) == (None, None, None)

    @property
    def terms(self) -> list["Link"]:
        """Those whose weights can carry a gain after it, if any can."""
        if self.adds is None:
            return [self] * (self.residual is None)
        return (others := self.adds.terms) and [self, *others]

    @property
    def ndim(self) -> int:
        """Its result's. The example's may have been changed in place, as by `unsqueeze_`."""
        return 4 if self.nodes[0].target is LAYER else int(example(self.v).ndim)

    @property
    def last(self) -> Node:
        return (self.late_nodes or self.nodes)[-1]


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
    if "output_padding" not in given:
        return stride, padding, dilation, given["groups"]
    extra = per_axis(given["output_padding"], len(kernel))
    if nodes_in((extra, stride)) or any(map(operator.ge, extra, stride)):
        return "its output padding varies, or is not under its stride"
    return stride, padding, dilation, given["groups"], extra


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
    # A bias that is too long widens a fake linear layer's result.
    outputs = weight.shape[:1] if weight.ndim == 2 else example(node).shape[1:2]
    if bias and (example(bias).dtype, example(bias).shape) != (weight.dtype, outputs):
        return "its bias has another dtype or shape than its weight"
    found = conv_options(given, weight.shape[2:]) if weight.ndim > 2 else ((), (), (), 1)
    if isinstance(found, str):
        return found
    if (norm := arguments_of(v, _torch.WEIGHT_NORM)) and norm["dim"] == 0:
        direction, g = norm["v"], norm["g"]
        if not effects.has_hidden_writes(v) and effects.can_delay(v, node, (direction, g)):
            return Link([node], direction, g, bias, found, replaced=[v])
    return Link([node], v, None, bias, found)


def absorbs(link: Link, tail: Node, node: Node, region: frozenset[Node]) -> bool:
    """Takes `node`, the one reader of `link`'s result `tail`, into `link` if it can."""
    call = call_of(node)
    if call is None or not is_tensor(node) or example(node).dtype != example(tail).dtype:
        return False
    name, other = call.op.name, other_term(call, tail)
    if (
        link.slope is None
        and operand(node) is tail
        and (slope := activation_slope(node)) is not None
    ):
        link.slope = slope
    elif name == "mul" and is_gain(other) and link.terms:
        for term in link.terms:
            term.gain *= other
    elif name == "div" and is_gain(other) and operand(node) is tail and link.terms:
        for term in link.terms:
            term.gain /= other
    elif name == "add" and isinstance(other, Node) and other not in region and is_bias(link, other):
        link.bias = other
    else:
        return False
    (link.late_nodes if link.reshapes else link.nodes).append(node)
    return True


def other_term(call: Call, tail: Node) -> Any:
    """What a plain sum or product combines with `tail`, or None."""
    given = call.given
    others = [each for each in (given.get("input"), given.get("other")) if each is not tail]
    return others[0] if len(others) == 1 and given.get("alpha", 1) == 1 else None


def is_gain(factor: object) -> TypeGuard[float]:
    return isinstance(factor, int | float) and 0 < factor < math.inf


def is_bias(link: Link, node: Node) -> bool:
    if link.bias or link.slope is not None or link.gain != 1 or link.reshapes:
        return False
    bias, y = example(node), example(link.nodes[-1])
    by_channel = (1, y.shape[1], *[1] * (y.ndim - 2))
    return (
        is_tensor(node)
        and bias.dtype == example(link.v).dtype
        and bias.shape in (by_channel, by_channel[1:])
    )

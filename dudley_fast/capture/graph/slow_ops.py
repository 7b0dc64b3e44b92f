"""Replaces the ops that torch runs slowly on a CPU: a variance along one axis, ELU and tanh."""

from typing import Any

from torch import Tensor, float32
from torch.fx import Graph, Node

from ...autograd import curves
from .effects import Effects
from .nodes import as_tuple, call_of, example, is_in_place, is_tensor, nodes_in

FEWEST_VALUES = 2**13  # for which it is worth more ops


def variance(x: Tensor, axis: int, correction: int, keepdim: bool) -> Tensor:
    """In two passes."""
    is_large = x.numel() >= FEWEST_VALUES and x.shape[axis] > correction
    if not (is_large and x.is_contiguous() and x.dtype == float32):
        return x.var(axis, correction=correction, keepdim=keepdim)
    shifted = x - x.detach().narrow(axis, 0, 1)  # so that equal values give exactly 0
    centred = shifted - shifted.mean(axis, keepdim=True)
    return (centred * centred).sum(axis, keepdim=keepdim) / (x.shape[axis] - correction)


def variance_call(given: dict[str, Any]) -> tuple[Any, ...] | None:
    axes, correction = as_tuple(given["dim"]), given.get("correction", given.get("unbiased"))
    options = *axes, 1 if correction is None else correction, given["keepdim"]
    if list(map(type, axes)) != [int] or nodes_in(options) or options[1] not in (0, 1):
        return None
    return variance, given["input"], options[0], int(options[1]), options[2]


def faster_call(node: Node, effects: Effects) -> tuple[Any, ...] | None:
    """The function and its arguments."""
    if (call := call_of(node)) is None or not (is_tensor(node) and example(node).is_cpu):
        return None
    name, given = call.op.name, call.given
    if name == "var":
        return variance_call(given)
    if name == "tanh" and not is_in_place(node):
        return curves.tanh, given["input"]
    if name != "elu" or (is_in_place(node) and effects.has_hidden_writes(node)):
        return None
    alpha, scales = given["alpha"], (given.get("scale", 1), given.get("input_scale", 1))
    is_plain = type(alpha) in (int, float) and scales == (1, 1)
    return (curves.elu, given["input"], alpha, is_in_place(node)) if is_plain else None


def replace_slow_ops(graph: Graph, effects: Effects) -> None:
    for node in graph.nodes:
        if faster := faster_call(node, effects):
            node.op, node.target = "call_function", faster[0]
            node.args, node.kwargs = faster[1:], {}

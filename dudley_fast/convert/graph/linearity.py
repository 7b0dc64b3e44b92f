"""Establishes from a graph's ops whether R1's closed form holds.

It does if every op between the input and the scores is piecewise linear and keeps samples apart.
Along the way, each sample owns an equal, contiguous block of every tensor's first axis.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, Node

from .effects import Effects
from .nodes import argument, description, example, is_tensor, op_name, operand, value_inputs

UNKNOWN = "is not known to be piecewise linear"
COUPLES = "may couple the samples"

POINTWISE = {"relu", "leaky_relu", "prelu", "abs", "neg", "contiguous", "clone"}
POINTWISE |= {"dropout", "dropout1d", "dropout2d", "to", "type_as", "float", "half", "bfloat16"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as"}
RESAMPLING = re.compile(r"(adaptive_)?(avg|max)_pool[123]d|interpolate|pixel_(un)?shuffle")
AFFINE = re.compile(r"conv(_transpose)?[123]d|linear|layer")
# Ops along some axes, with the position and name of each argument that gives them.
ALONG_AXES = {
    "sum": [(1, "dim")],
    "mean": [(1, "dim")],
    "amax": [(1, "dim")],
    "transpose": [(1, "dim0"), (2, "dim1")],
    "chunk": [(2, "dim")],
    "split": [(2, "dim")],
    "cat": [(1, "dim")],
}
# These may take constants beside the values, and `constant_term` makes those homogeneous.
JOINS = {"add", "sub", "cat"}


class Verdict(NamedTuple):
    source: Node | None  # the input, if the closed form holds
    varying: frozenset[Node]  # what depends on it
    reason: str


def judge(graph: Graph, effects: Effects, inputs: Sequence[Any]) -> Verdict:
    placeholders = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
    verdicts = [
        judge_from(node, effects)
        for node, value in placeholders
        if isinstance(value, Tensor)
        and not isinstance(value, nn.Parameter)
        and value.requires_grad
        and value.ndim
    ]
    verdicts.append(refusal("no input requires grad"))
    return next((verdict for verdict in verdicts if verdict.source), verdicts[0])


def refusal(reason: str) -> Verdict:
    return Verdict(None, frozenset(), reason)


def judge_from(source: Node, effects: Effects) -> Verdict:
    varying, batch = {source}, example(source).shape[0]
    if batch == 0:
        return refusal("the batch is empty")
    for node in source.graph.nodes:
        if node.op == "output" or varying.isdisjoint(value_inputs(node)):
            continue
        if effects.is_tangled(node):
            return refusal(f"{description(node)} shares memory that is written in place")
        if not effects.modes[node][0]:
            return refusal(f"{description(node)} runs without autograd")
        if fault := fault_of(node, varying, batch):
            return refusal(f"{description(node)} {fault}")
        varying.add(node)
    outputs = [node for node in source.graph.output_node().args[0] if node in varying]  # type: ignore[union-attr]
    if len(outputs) != 1:
        return refusal(f"{len(outputs)} values leave the critic, where one set of scores would do")
    if not is_tensor(outputs[0]) or example(outputs[0]).numel() != batch:
        return refusal("the output is a map of logits, not one score a sample")
    reason = "every op is piecewise linear and keeps the samples apart"
    return Verdict(source, frozenset(varying), reason)


def fault_of(node: Node, varying: set[Node], batch: Any) -> str | None:
    name = op_name(node) or ""
    inputs = [each for each in value_inputs(node) if each in varying]
    x, y = example(inputs[0]), example(node)
    if name == "batch_norm" and argument(node, 5, "training"):
        return "couples the samples"
    if not is_homogeneous(node, name, inputs, varying):
        return UNKNOWN
    if not isinstance(x, Tensor):
        return None  # a piece of a split
    if name in RESHAPES:
        apart = batch == 1 or (y.ndim > 0 and y.shape[0] % batch == 0)
    else:
        apart = x.ndim > 0 and spares_first_axis(node, name, inputs)
    return None if apart else COUPLES


def is_homogeneous(node: Node, name: str, inputs: Sequence[Node], varying: set[Node]) -> bool:
    x, y = example(inputs[0]), example(node)
    if isinstance(y, Tensor) and not y.is_floating_point():
        return False
    if name in JOINS:
        return name == "cat" or (len(node.args) == 2 and not node.kwargs)
    arguments = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, Node)]
    if name in ("maximum", "minimum"):
        return varying.issuperset(arguments)
    if len(inputs) > 1 or (arguments.count(inputs[0]) > 1 and name not in ("view_as", "type_as")):
        return False
    if name == "mul":
        return True
    if operand(node) is not inputs[0]:
        return False
    if name == "div":
        return not node.kwargs
    if name == "pad":
        return not argument(node, 3, "value")
    if name in RESHAPES:
        return bool(y.dtype == x.dtype)
    if RESAMPLING.fullmatch(name):
        return isinstance(y, Tensor)
    return name in (*POINTWISE, *ALONG_AXES, "getitem", "permute", "matmul") or bool(
        AFFINE.fullmatch(name)
    )


def spares_first_axis(node: Node, name: str, inputs: Sequence[Node]) -> bool:
    x, y = example(inputs[0]), example(node)

    def is_later_axis(axis: Any) -> bool:
        return isinstance(axis, int) and axis % x.ndim != 0

    if name in ALONG_AXES:
        given = [argument(node, *place) for place in ALONG_AXES[name]]
        axes = [a for each in given for a in (each if isinstance(each, tuple | list) else [each])]
        return bool(axes) and all(map(is_later_axis, axes))
    if name == "permute":
        axes = argument(node, 1, "dims")
        return bool((axes[0] if isinstance(axes, tuple | list) else axes) == 0)
    if name == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        simple = all(each is None or isinstance(each, int | slice | type(...)) for each in index)
        used = sum(isinstance(each, int | slice) for each in index)
        return simple and (index[:1] == (slice(None),) or (index[:1] == (...,) and used < x.ndim))
    if name == "pad":
        amounts = argument(node, 1, "pad")
        return isinstance(amounts, tuple | list) and len(amounts) < 2 * x.ndim
    if name in ("linear", "matmul"):
        return bool(x.ndim > 1 and example(argument(node, 1, "weight", x)).ndim == 2 and y.ndim > 1)
    if name.startswith("conv"):
        return bool(x.ndim == example(argument(node, 1, "weight")).ndim)
    if name.startswith("pixel"):
        return bool(x.ndim > 3)
    # Broadcasting must not move or stretch the first axis.
    return all(
        example(each).ndim == y.ndim and example(each).shape[0] == y.shape[0] for each in inputs
    )

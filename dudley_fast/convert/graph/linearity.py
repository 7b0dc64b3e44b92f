"""Establishes from a graph's ops whether R1's closed form holds.

It does if every op between the input and the scores is piecewise linear and keeps samples apart.
Along the way, each sample owns an equal, contiguous block of every tensor's first axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, Node

from .effects import Effects
from .nodes import (
    Call,
    activation_slope,
    arguments_among,
    call_of,
    description,
    example,
    is_tensor,
    value_inputs,
)
from .ops import Kind

UNKNOWN = "is not known to be piecewise linear"
COUPLES = "may couple the samples"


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
        if fault := fault_of(node, varying, batch):
            return refusal(f"{description(node)} {fault}")
        if not effects.modes[node][0] or (is_tensor(node) and not example(node).requires_grad):
            return refusal(f"{description(node)} runs without autograd")
        varying.add(node)
    outputs = [node for node in source.graph.output_node().args[0] if node in varying]  # type: ignore[union-attr]
    if len(outputs) != 1:
        return refusal(f"{len(outputs)} values leave the critic, where one set of scores would do")
    if not is_tensor(outputs[0]) or example(outputs[0]).numel() != batch:
        return refusal("the output is a map of logits, not one score a sample")
    reason = "every op is piecewise linear and keeps the samples apart"
    return Verdict(source, frozenset(varying), reason)


def fault_of(node: Node, varying: set[Node], batch: Any) -> str | None:
    call, y = call_of(node), example(node)
    if call and call.op.name == "batch_norm" and call.given["training"]:
        return "couples the samples"
    if call is None or not is_homogeneous(call, arguments_among(call, varying), y):
        return UNKNOWN
    inputs = [example(each) for each in value_inputs(node) if each in varying]
    if not isinstance(inputs[0], Tensor):
        return None  # a piece of a split
    if call.op.kind is Kind.RESHAPE:
        apart = batch == 1 or (y.ndim > 0 and y.shape[0] % batch == 0)
    else:
        apart = inputs[0].ndim > call.op.last_axes and spares_first_axis(call, inputs, y)
    return None if apart else COUPLES


def is_homogeneous(call: Call, varying: set[str], y: Any) -> bool:
    """In the arguments named in `varying`, once `constant_term` has been through the others."""
    op, given = call
    if not op.piecewise_linear or (isinstance(y, Tensor) and not y.is_floating_point()):
        return False
    match op.kind:
        case Kind.SUM:
            return varying <= {"input", "other"}
        case Kind.JOIN:  # torch skips an empty vector among them
            parts = given["tensors"]
            return varying == {"tensors"} and all(example(each).ndim == y.ndim for each in parts)
        case Kind.EXTREME:
            return varying == {"input", "other"}
        case Kind.PRODUCT if op.name == "mul":
            return len(varying) == 1
        case Kind.RESHAPE if y.dtype != example(given["input"]).dtype:
            return False
    if op.name == "pad" and given["value"]:
        return False
    # A pool may return its indices too.
    return varying == {"input"} and (isinstance(y, Tensor) or op.kind is Kind.PICK)


def rectified_sign(node: Any) -> int:
    """1 or -1 for a sum of ReLUs with factors of that sign, which is 0 only where all are off.

    0 for anything else. It assumes that `judge` has accepted the ops.
    """
    if not isinstance(node, Node) or (call := call_of(node)) is None:
        return 0
    op, given = call
    if activation_slope(node) == 0 or given.get("slope") == 0:
        return 1
    match op.kind:
        case Kind.POINTWISE if op.name == "neg":
            return -rectified_sign(given["input"])
        case Kind.POINTWISE if activation_slope(node):
            return rectified_sign(given["input"])
        case Kind.COPY | Kind.DROPOUT | Kind.RESHAPE | Kind.MIX | Kind.PICK | Kind.MAX_POOL:
            return rectified_sign(given["input"])
        case Kind.PRODUCT:
            terms = given["input"], given["other"]
            return math.prod(sign(term) or rectified_sign(term) for term in terms)
        case Kind.SUM:
            first = rectified_sign(given["input"])
            factor = sign(given["alpha"]) * (-1 if op.name == "sub" else 1)
            return first if first and first == factor * rectified_sign(given["other"]) else 0
    return 0


def sign(factor: Any) -> int:
    return (1 if factor > 0 else -1) if isinstance(factor, int | float) and factor else 0


def as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def spares_first_axis(call: Call, inputs: Sequence[Tensor], y: Any) -> bool:
    (op, given), x = call, inputs[0]
    if op.axes:
        axes = [axis for name in op.axes for axis in as_tuple(given.get(name))]
        return bool(axes) and all(isinstance(axis, int) and axis % x.ndim for axis in axes)
    match op.name:
        case "permute":
            return as_tuple(given["dims"])[0] in (0, -x.ndim)
        case "getitem":
            return keeps_rows(as_tuple(given["index"]), x.ndim)
        case "pad":
            return isinstance(given["pad"], tuple | list) and len(given["pad"]) < 2 * x.ndim
        case "linear" | "matmul":
            return bool(example(given["weight" if op.name == "linear" else "other"]).ndim == 2)
    # Broadcasting must not move or stretch the first axis.
    return all(each.ndim == y.ndim and each.shape[0] == y.shape[0] for each in inputs)


def keeps_rows(index: tuple[Any, ...], axes: int) -> bool:
    # A bool is an index tensor to torch, and two of those may move their axis to the front.
    simple = all(type(each) in (int, slice, type(None), type(...)) for each in index)
    used = sum(isinstance(each, int | slice) for each in index)
    return simple and (index[:1] == (slice(None),) or (index[:1] == (...,) and used < axes))

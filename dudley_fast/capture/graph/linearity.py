"""Whether an op allows R1's closed form: if it is piecewise linear, and keeps samples apart.

Each sample owns an equal, contiguous block of every tensor's first axis.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .effects import Effects
from .nodes import (
    Call,
    activation_slope,
    arguments_among,
    as_tuple,
    call_of,
    example,
    is_tensor,
    value_inputs,
)
from .ops import Kind

UNKNOWN = "is not known to be piecewise linear"
COUPLES = "may couple the samples"
FROM_LISTS = (torch.tensor, torch.as_tensor, torch.LongTensor)


def fault_of(node: Node, varying: set[Node], batch: Any, effects: Effects) -> str | None:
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
    elif call.op.name == "getitem" and picks_by_row(call.given["index"], inputs[0], effects):
        apart = True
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
    if op.name == "addmm":
        return varying - {"input"} == {"mat1"}
    if op.name == "bmm":
        return len(varying) == 1
    if op.saturates and any(map(is_tensor, bounds_of(call))):
        return False
    if op.name == "pad" and given["value"]:
        return False
    # A pool may return its indices too.
    return varying == {"input"} and (isinstance(y, Tensor) or op.kind is Kind.PICK)


def rectified_sign(node: Any) -> int:
    """1 or -1 for a sum of ReLUs with factors of that sign, which is 0 only where all are off.

    0 for anything else. It assumes that `fault_of` has accepted the ops.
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


def ends_in_clamp(node: Node, varying: set[Node]) -> bool:
    """For a sum of clamps at 0. Where it is 0, eager drops even an infinite gradient."""
    call = call_of(node)
    if call is None or call.op.kind in (Kind.CONV, Kind.MATRIX, Kind.OTHER):
        return False
    if call.op.saturates and (call.op.name == "relu6" or 0 in bounds_of(call)):
        return True
    return all(ends_in_clamp(each, varying) for each in value_inputs(node) if each in varying)


def bounds_of(clamp: Call) -> list[Any]:
    return [value for name, value in clamp.given.items() if name not in ("input", "inplace")]


def sign(factor: Any) -> int:
    return (1 if factor > 0 else -1) if isinstance(factor, int | float) and factor else 0


def spares_first_axis(call: Call, inputs: Sequence[Tensor], y: Any) -> bool:
    (op, given), x = call, inputs[0]
    if op.axes:
        axes = [axis for name in op.axes for axis in as_tuple(given.get(name))]
        if op.name == "gather" and y.shape[0] != x.shape[0]:
            return False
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


def picks_by_row(index: Any, x: Tensor, effects: Effects) -> bool:
    """Whether `x[index]` is like `x[arange(len(x)), labels]`."""
    rows, *others = as_tuple(index) or (None,)
    return counts_up_to(rows, x.shape[0], effects) and all(
        type(each) in (int, slice) or (is_whole_numbers(each) and example(each).ndim == 1)
        for each in others
    )


def is_whole_numbers(node: Any) -> bool:
    return is_tensor(node) and example(node).dtype in (torch.int64, torch.int32)


def counts_up_to(value: Any, size: Any, effects: Effects) -> bool:
    """Whether `value` is known to hold 0, 1, ..., size - 1."""
    if isinstance(value, list | tuple | range):
        counts = all(type(each) is int and each == k for k, each in enumerate(value))
        return counts and bool(len(value) == size)
    if (
        not is_whole_numbers(value)
        or example(value).shape != (size,)
        or effects.has_hidden_writes(value)
    ):
        return False
    if value.target is torch.arange:
        from_zero = len(value.args) == 1 or value.args[:-1] == (0,)
        return from_zero and not {"start", "end", "step"} & set(value.kwargs)
    call = call_of(value)
    copies = value.target in FROM_LISTS or (call is not None and call.op.kind is Kind.COPY)
    return copies and bool(value.args) and counts_up_to(value.args[0], size, effects)

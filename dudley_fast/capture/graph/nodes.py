"""Reads the nodes of a Dynamo graph, whose ops are as the user's code spelled them."""

import inspect
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from inspect import BoundArguments
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from ... import _torch
from ...autograd.library import LAYER
from .ops import KEYWORDS, OPS, SYNONYMS, Kind, Op, signature_of

NAMESPACES = (torch, F, _torch.nn_builtins, operator)
# Python's operators, under the names of the tensor methods that they call.
OPERATORS = {"truediv": "div", "itruediv": "div_", "setitem": "setitem_", "concat": "add"} | {
    f"i{name}": f"{name}_"
    for name in "add sub mul floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
}
NEW_OR_WHOLE_AXES = None, ..., slice(None)
ABSENT_IF_NONE = ("out", "rounding_mode")


class Call(NamedTuple):
    op: Op
    given: dict[str, Any]  # every argument by name, with the defaults


def is_torchs_own(function: Any) -> bool:
    """False for a replacement that was patched in, even through `functools.wraps`."""
    if inspect.isfunction(function):
        return bool(function.__globals__["__name__"].startswith("torch."))
    return inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)


def spelled_name(node: Node) -> str | None:
    """The name of a tensor's method or of torch's function. None for a stranger."""
    if node.op == "call_method":
        name = str(node.target)
        return name if is_torchs_own(getattr(Tensor, name, None)) else None
    if node.target is LAYER:
        return "layer"
    if node.target is getattr:
        return "getattr"
    name = getattr(node.target, "__name__", "")
    homes = [space for space in NAMESPACES if getattr(space, name, None) is node.target]
    if not homes or not is_torchs_own(node.target):
        return None
    return OPERATORS.get(name, name) if operator in homes else name


def own_signature(node: Node) -> inspect.Signature | None:
    """A Python function's, which may differ from that of the ATen op of its name."""
    if not inspect.isfunction(node.target):
        return None
    signature = signature_of(node.target)
    return None if "args" in signature.parameters else signature


def bound_arguments(node: Node) -> tuple[Op, BoundArguments] | None:
    name = (spelled_name(node) or "").removesuffix("_")
    if (op := OPS.get(SYNONYMS.get(name, name))) is None:
        return None
    keywords = {
        KEYWORDS.get(key, key): value
        for key, value in node.kwargs.items()
        if value is not None or key not in ABSENT_IF_NONE
    }
    if "out" not in keywords:
        for signature in [own] if (own := own_signature(node)) else op.signatures:
            with suppress(TypeError):
                return op, signature.bind(*node.args, **keywords)
    return None


def call_of(node: Node) -> Call | None:
    """`node` as one of `OPS`, however it is spelled, in place or not."""
    if (found := bound_arguments(node)) is None:
        return None
    op, arguments = found
    arguments.apply_defaults()
    return Call(op, dict(arguments.arguments))


def set_arguments(node: Node, **changes: Any) -> None:
    found = bound_arguments(node)
    assert found is not None
    _, arguments = found
    arguments.arguments.update(changes)
    node.args, node.kwargs = arguments.args, arguments.kwargs


def op_name(node: Node) -> str | None:
    call = call_of(node)
    return call and call.op.name


def arguments_of(node: Any, name: str) -> dict[str, Any] | None:
    """The arguments of `node`, if it is a call of the op of that name."""
    call = call_of(node) if isinstance(node, Node) else None
    return call.given if call and call.op.name == name else None


def as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (axes // len(values))


def operand(node: Node) -> Any:
    """The first argument."""
    named = (value for key, value in node.kwargs.items() if KEYWORDS.get(key, key) == "input")
    return node.args[0] if node.args else next(named, None)


def example(node: Any) -> Any:
    """A fake tensor with the node's shape, strides and dtype in eager PyTorch."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor)


def may_be_watched(node: Node) -> bool:
    """Whether the caller can hook its gradient. All its readers must then read that very tensor."""
    return node.graph.output_node() in node.users and bool(example(node).requires_grad)


def storages(node: Any) -> set[int]:
    tensors = (value for value in _torch.tree_leaves(example(node)) if isinstance(value, Tensor))
    return set(map(_torch.storage_id, tensors))


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def shape_of(node: Node) -> list[Any]:
    """A size that varies is given as its expression, because comparing it would pin it."""
    return [side if type(side) is int else str(side) for side in example(node).shape]


def sides_at_capture(shape: Sequence[Any]) -> list[int]:
    return [n if type(n) is int else _torch.size_at_capture(n) for n in shape]


def is_reshape_of(node: Node, tail: Node) -> bool:
    call = call_of(node)
    if call is None or operand(node) is not tail:
        return False
    if call.op.name == "getitem":
        return all(each in NEW_OR_WHOLE_AXES for each in as_tuple(call.given["index"]))
    return call.op.kind is Kind.RESHAPE and example(node).dtype == example(tail).dtype


def has_fixed_shapes(weight: Node, options: Any) -> bool:
    """Whether a conv has one geometry in all calls."""
    return not nodes_in(options) and all(type(side) is int for side in example(weight).shape)


def value_inputs(node: Node) -> list[Node]:
    """The inputs whose values count, and not just their shapes."""
    if (call := call_of(node)) is None:
        return node.all_input_nodes
    if call.op.name == "getattr" and not storages(node):
        return []  # such as `is_cuda`
    return nodes_in([value for name, value in call.given.items() if name != call.op.shape_only])


def arguments_among(call: Call, nodes: Any) -> set[str]:
    """The names of the arguments that bring in the values of any of `nodes`."""
    return {
        name
        for name, value in call.given.items()
        if name != call.op.shape_only and any(each in nodes for each in nodes_in(value))
    }


def is_in_place(node: Node) -> bool:
    """Whether one of torch's functions writes to its first argument."""
    signature = own_signature(node)
    if signature and "inplace" in signature.parameters:
        positional = dict(zip(signature.parameters, node.args, strict=False))
        return bool({**positional, **node.kwargs}.get("inplace"))
    return (spelled_name(node) or "").endswith("_") and is_tensor(operand(node))


def activation_slope(node: Node) -> float | None:
    call = call_of(node)
    if call is None or call.op.name not in ("relu", "leaky_relu"):
        return None
    slope = call.given.get("negative_slope", 0.0)
    return float(slope) if isinstance(slope, int | float) and slope >= 0 else None


def module_path(node: Node) -> str:
    """The dotted name of the innermost module that `node` came from."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    words = re.findall(r"\w+", stack[-1][0])[2:] if stack else []  # after "L['model']"
    return ".".join(word for word in words if word != _torch.CHILDREN)


def description(node: Node) -> str:
    name = op_name(node) or getattr(node.target, "__name__", str(node.target))
    return f"{name} in {module_path(node)}" if module_path(node) else name

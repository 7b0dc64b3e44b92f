"""Reads the nodes of a Dynamo graph, whose ops are as the user's code spelled them."""

import inspect
import operator
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...autograd.library import LAYER

NAMESPACES = (torch, F, torch._C._nn, operator)
IN_PLACE_OPERATORS = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div"}
SYNONYMS = IN_PLACE_OPERATORS | {"truediv": "div", "concat": "cat", "concatenate": "cat"}
# These read only the shape or type of their first tensor, and these only that of their second.
QUERIES = {"size", "zeros_like", "ones_like", "rand_like", "randn_like", "new_zeros", "new_ones"}
IMITATIONS = {"view_as", "reshape_as", "expand_as", "type_as"}


def spelled_name(node: Node) -> str | None:
    """A tensor method's name, or a function's if it is torch's own."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    if node.target is LAYER:
        return "layer"
    return name if any(getattr(space, name, None) is node.target for space in NAMESPACES) else None


def op_name(node: Node) -> str | None:
    """One name for all of an op's spellings, in place or not."""
    name = spelled_name(node)
    return name and SYNONYMS.get(name, name.removesuffix("_"))


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (axes // len(values))


def operand(node: Node) -> Any:
    return argument(node, 0, "input")


def example(node: Any) -> Any:
    """A fake tensor with the node's shape, strides and dtype in eager PyTorch."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor)


def storages(node: Any) -> set[int]:
    tensors = (value for value in tree_leaves(example(node)) if isinstance(value, Tensor))
    return {tensor.untyped_storage()._cdata for tensor in tensors}


def value_inputs(node: Node) -> list[Node]:
    """The inputs whose values count, and not just their shapes."""
    if op_name(node) in QUERIES:
        return []
    return [operand(node)] if op_name(node) in IMITATIONS else node.all_input_nodes


def is_in_place(node: Node) -> bool:
    name = spelled_name(node) or ""
    if node.op == "call_function" and getattr(operator, name, None) is node.target:
        return name == "setitem" or hasattr(operator, name[1:]) or name in ("iand", "ior")
    if inspect.isfunction(node.target):
        names = list(inspect.signature(node.target).parameters)
        if "inplace" in names:
            return bool(argument(node, names.index("inplace"), "inplace"))
    return name.endswith("_")


def activation_slope(node: Node) -> float | None:
    if op_name(node) == "relu":
        return 0.0
    slope = argument(node, 1, "negative_slope", 0.01) if op_name(node) == "leaky_relu" else None
    return float(slope) if isinstance(slope, int | float) and slope >= 0 else None


def module_path(node: Node) -> str:
    """The dotted name of the innermost module that `node` came from."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    words = re.findall(r"\w+", stack[-1][0])[2:] if stack else []  # after "L['model']"
    return ".".join(word for word in words if word != "_modules")


def description(node: Node) -> str:
    name = op_name(node) or getattr(node.target, "__name__", str(node.target))
    return f"{name} in {module_path(node)}" if module_path(node) else name

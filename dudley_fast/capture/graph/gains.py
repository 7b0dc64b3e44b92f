"""Finds the constant factors on a layer's operands, which its step can carry in their place."""

import math

from torch.fx import Node

from .effects import Effects
from .links import other_term
from .nodes import call_of, example, is_in_place, is_tensor, op_name, operand
from .tidying import keeps_the_values


def constant_multiple(node: Node) -> tuple[Node, float] | None:
    """The tensor that `node` multiplies or divides by a number, and the factor."""
    call = call_of(node)
    if call is None or call.op.name not in ("mul", "div") or is_in_place(node):
        return None
    x = operand(node) if call.op.name == "div" else next(iter(node.all_input_nodes))
    number = other_term(call, x)
    if not (is_tensor(x) and example(x).dtype == example(node).dtype):
        return None
    if not isinstance(number, int | float) or not 0 < abs(number) < math.inf:
        return None
    return x, float(number if call.op.name == "mul" else 1 / number)


def origin_of(value: Node, effects: Effects) -> tuple[Node, float, list[Node]]:
    """An input of the graph that nothing writes to, the factor that makes `value` of it, and the
    nodes between them. Failing that, `value` itself.
    """
    node, factor, between = value, 1.0, []
    while node.op != "placeholder" and is_tensor(node) and not effects.has_hidden_writes(node):
        if node not in effects.modes or effects.modes[node] != effects.modes[value]:
            break
        between.append(node)
        if multiple := constant_multiple(node):
            node, factor = multiple[0], factor * multiple[1]
        elif keeps_the_values(node) and op_name(node) != "getitem":
            node = operand(node)
        else:
            break
    if node.op == "placeholder" and not effects.is_written(node):
        return node, factor, between
    return value, 1.0, []

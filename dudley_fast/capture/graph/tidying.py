"""Removes the nodes that compute nothing, and would stand between a layer and its only reader."""

from torch import SymInt
from torch.fx import Graph, Node

from ... import _torch
from .effects import Effects
from .layouts import eager_planar
from .nodes import (
    as_tuple,
    call_of,
    example,
    is_reshape_of,
    is_tensor,
    op_name,
    operand,
    shape_of,
    storages,
)
from .ops import Kind


def tidy(graph: Graph) -> None:
    sizes = {
        str(example(node)): node
        for node in graph.find_nodes(op="placeholder")
        if isinstance(example(node), SymInt)
    }
    for node in list(graph.nodes):
        call = call_of(node)
        if call and call.op.kind is Kind.DROPOUT and call.given["training"] is False:
            node.replace_all_uses_with(operand(node))
            graph.erase_node(node)
        elif reads_a_size(node) and isinstance(size := example(node), SymInt):
            node.replace_all_uses_with(sizes.get(str(size), node))
    for node in reversed(graph.nodes):
        is_idle = node.target is _torch.log_api_usage or op_name(node) == _torch.WEIGHT_NORM
        if not node.users and (is_idle or reads_a_size(node)):
            graph.erase_node(node)


def reads_a_size(node: Node) -> bool:
    return op_name(node) == "size" or (op_name(node) == "getitem" and reads_a_size(operand(node)))


def skip_round_trips(graph: Graph, effects: Effects) -> None:
    """Such as a reshape, a padding by nothing and a reshape back, which would each need NCHW."""
    for node in reversed(graph.nodes):
        if node.users and (start := start_of_round_trip(node, effects)):
            node.replace_all_uses_with(start)
        if not node.users and keeps_the_values(node) and node not in effects.writes:
            graph.erase_node(node)


def start_of_round_trip(end: Node, effects: Effects) -> Node | None:
    start, node = None, end
    while keeps_the_values(node) and not effects.has_hidden_writes(node):
        node, later = operand(node), node
        # A copy may differ from its source once either has been written to.
        copies = storages(later) != storages(node)
        if copies and (effects.overwritten_later(later) or effects.overwritten_later(node)):
            break
        if effects.modes[node] != effects.modes[end] or node.graph.output_node() in end.users:
            break
        if shape_of(node) == shape_of(end) and eager_planar(node) is eager_planar(end) is not None:
            start = node
    return start


def keeps_the_values(node: Node) -> bool:
    """And their order."""
    call, x = call_of(node), operand(node)
    if call is None or not (is_tensor(node) and is_tensor(x)):
        return False
    if call.op.name == "pad":
        return all(type(side) is int and side == 0 for side in as_tuple(call.given["pad"]))
    if call.op.name == "getitem" and shape_of(node) == shape_of(x):
        return all(type(each) in (slice, type(...)) for each in as_tuple(call.given["index"]))
    if call.op.kind is Kind.COPY:  # one that has nothing to do returns its operand
        return call.op.name != "detach" and storages(node) == storages(x)
    return is_reshape_of(node, x)

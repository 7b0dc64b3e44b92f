"""Removes the nodes that compute nothing, and would stand between a layer and its only reader."""

from torch import SymInt
from torch.fx import Graph, Node

from ... import _torch
from .nodes import call_of, example, op_name, operand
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
        if not node.users and (reads_a_size(node) or op_name(node) == _torch.WEIGHT_NORM):
            graph.erase_node(node)


def reads_a_size(node: Node) -> bool:
    return op_name(node) == "size" or (op_name(node) == "getitem" and reads_a_size(operand(node)))

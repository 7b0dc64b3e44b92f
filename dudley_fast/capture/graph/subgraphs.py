"""Parts of a graph, as functions of their own."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node, map_arg

from .nodes import nodes_in


def as_function(
    root: nn.Module, inputs: Sequence[Node], body: Collection[Node], outputs: Sequence[Any]
) -> Callable[..., Sequence[Any]]:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(map_arg(tuple(outputs), copies.__getitem__))
    return GraphModule(root, graph).forward


def read_from_outside(body: Collection[Node], outputs: Sequence[Any] = ()) -> list[Node]:
    read = [each for node in body for each in node.all_input_nodes] + nodes_in(outputs)
    return [node for node in dict.fromkeys(read) if node not in body]


def ancestors(ends: Sequence[Node]) -> set[Node]:
    """`ends`, and every node that they need."""
    found, waiting = set(), list(ends)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found

"""Runs a rewritten graph with its region in closed form: up to the scores, and then the rest."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from ...autograd.linearised import linearised_call, selected
from ...autograd.repeated import with_repeated_backward
from .nodes import nodes_in
from .regions import Region, dependents, leading_to


def as_function(
    root: nn.Module, inputs: Sequence[Node], body: Collection[Node], outputs: Sequence[Any]
) -> Callable[..., Sequence[Any]]:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] if isinstance(node, Node) else node for node in outputs))
    return GraphModule(root, graph).forward


def read_from_outside(body: Collection[Node], outputs: Sequence[Any] = ()) -> list[Node]:
    read = [each for node in body for each in node.all_input_nodes] + nodes_in(outputs)
    return [node for node in dict.fromkeys(read) if node not in body]


class ClosedForm:
    """`graph`'s first input is the unit of `linearised.py`."""

    def __init__(self, root: nn.Module, graph: Graph, region: Region) -> None:
        source, scores, _, self.ends_in_relu = region
        unit, *inputs = graph.find_nodes(op="placeholder")
        body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        cut = body.index(scores) + 1
        front, rest = dict.fromkeys(body[:cut]), dict.fromkeys(body[cut:])
        outputs: Any = graph.output_node().args[0]
        handed_on = [n for n in read_from_outside(rest, outputs) if n in front and n is not scores]

        varying = leading_to(nodes_in(outputs), set(dependents(source))) - {source}
        features = [node for node in handed_on if node in varying]
        needed = leading_to(features, varying)
        repeated = dict.fromkeys(node for node in front if node in needed)
        operands = [node for node in read_from_outside(repeated) if node is not unit]
        others = [n for n in dict.fromkeys(handed_on + operands) if n in front and n not in varying]

        known = [*inputs, scores, *features, *others]
        self.front = as_function(root, [unit, *inputs], front, known[len(inputs) :])
        self.again = as_function(root, [unit, *operands], repeated, features)
        self.rest = as_function(root, [unit, *known], rest, outputs)
        self.source, self.operands = inputs.index(source), [known.index(n) for n in operands]
        self.features = slice(1, 1 + len(features))

    def front_without_features(self, unit: Tensor, *inputs: Any) -> list[Any]:
        values = list(self.front(unit, *inputs))
        values[self.features] = [feature.detach() for feature in values[self.features]]
        return values

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        values = list(linearised_call(self.front_without_features, inputs, self.source))
        if self.ends_in_relu:
            values[0] = selected(values[0])
        if features := values[self.features]:
            known = *inputs, *values
            values[self.features] = with_repeated_backward(
                features, lambda *given: self.again(None, *given), [known[k] for k in self.operands]
            )
        return self.rest(None, *inputs, *values)

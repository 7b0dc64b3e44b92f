"""Finds the region of a graph in which R1 takes the closed form.

It leads from an input to one score a sample, through ops that `linearity.py` accepts. Any function
of those scores may follow, such as a sigmoid. Other values that are read outside are its features.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, Node

from .effects import Effects
from .linearity import ends_in_clamp, fault_of, rectified_sign
from .nodes import (
    call_of,
    description,
    example,
    is_in_place,
    is_tensor,
    operand,
    value_inputs,
)
from .ops import Kind


class Region(NamedTuple):
    source: Node
    scores: Node
    nodes: frozenset[Node]  # those two, and all between them
    ends_in_relu: bool


def find_region(graph: Graph, effects: Effects, inputs: Sequence[Any]) -> Region | str:
    """The region, or why there is none."""
    placeholders = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
    found = [
        region_from(node, effects)
        for node, value in placeholders
        if isinstance(value, Tensor)
        and not isinstance(value, nn.Parameter)
        and value.requires_grad
        and value.ndim
    ]
    found.append("no input requires grad")
    return next((each for each in found if isinstance(each, Region)), found[0])


def dependents(source: Node) -> list[Node]:
    """The nodes that `source`'s values reach, in order."""
    reached = {source: None}
    for node in source.graph.nodes:
        if node.op != "output" and any(each in reached for each in value_inputs(node)):
            reached[node] = None
    return list(reached)


def leading_to(ends: Collection[Node], among: Collection[Node]) -> set[Node]:
    """`ends`, and those nodes of `among` from which they are computed."""
    found, waiting = set(), list(ends)
    while waiting:
        if (node := waiting.pop()) in among and node not in found:
            found.add(node)
            waiting += value_inputs(node)
    return found


def region_from(source: Node, effects: Effects) -> Region | str:
    if (batch := example(source).shape[0]) == 0:
        return "the batch is empty"
    order = dependents(source)
    varying, faults = set(order), dict[Node, str]()
    for node in order[1:]:
        # After such a write, the graph's edges do not show all that the input reaches.
        if effects.has_hidden_writes(node):
            return f"{description(node)} shares memory that is written in place"
        if earlier := [faults[each] for each in value_inputs(node) if each in faults]:
            faults[node] = earlier[0]
        elif fault := obstacle(node, varying, batch, effects):
            faults[node] = f"{description(node)} {fault}"
    candidates = [
        node
        for node in reversed(order[1:])
        if node not in faults and is_tensor(node) and example(node).numel() == batch
    ]
    outputs = [node for node in source.graph.output_node().all_input_nodes if node in varying]
    used = leading_to(outputs, varying) | {source.graph.output_node()}
    for output in outputs:
        for scores in candidates:
            if ends_in_clamp(scores, varying):
                faults.setdefault(output, "the scores are sums of values that are clamped at 0")
            elif source not in leading_to([output], varying - {scores}):
                nodes = frozenset(leading_to([scores], varying))
                region = Region(source, scores, nodes, rectified_sign(scores) != 0)
                return fault_of_features(region, used, effects) or region
    if not outputs:
        return "no output depends on the input"
    return faults.get(outputs[0], "the output is a map of logits, not one score a sample")


def obstacle(node: Node, varying: set[Node], batch: Any, effects: Effects) -> str | None:
    if fault := fault_of(node, varying, batch, effects):
        return fault
    if not effects.modes[node][0] or (is_tensor(node) and not example(node).requires_grad):
        return "runs without autograd"
    return None


def fault_of_features(region: Region, used: set[Node], effects: Effects) -> str | None:
    """Features leave after the scores, and are computed again if they get a gradient."""
    source, scores, nodes, _ = region
    features = set()
    for reader in sorted(used - nodes, key=effects.order.__getitem__):
        for feature in nodes.intersection(value_inputs(reader)) - {scores}:
            if not is_tensor(feature) or effects.order[reader] < effects.order[scores]:
                return f"{description(reader)} reads a feature before the scores are known"
            features.add(feature)
    for node in leading_to(features, nodes) - {source}:
        call, constants = call_of(node), set(node.all_input_nodes) - nodes
        if (
            (call and call.op.kind is Kind.DROPOUT and call.given["training"] is not False)
            or (is_in_place(node) and operand(node) in constants)
            or not effects.can_delay(node, scores, constants)
        ):
            return f"features leave the critic, and {description(node)} could not be repeated"
    return None

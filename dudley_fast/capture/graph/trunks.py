"""Finds generators' trunks among a graph's nodes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ...checks import FLOAT_DTYPES
from ...plan.geometry import conv_geometry
from ...plan.steps import UpsamplingStep
from .effects import Effects
from .nodes import (
    activation_slope,
    arguments_of,
    example,
    has_fixed_shapes,
    is_in_place,
    operand,
    per_axis,
    storages,
)

VECTORS = "weight", "bias", "running_mean", "running_var"


class Block(NamedTuple):
    """A transposed conv; then, but for a trunk's last, a BatchNorm and an activation."""

    step: UpsamplingStep
    weight: Node
    vectors: Sequence[Node] = ()
    increment: Node | None = None  # that of BatchNorm's counter, which the kernels take over


class Trunk(NamedTuple):
    nodes: list[Node]  # three for each block, and one for the last
    blocks: list[Block]


def only_reader(node: Node | None, effects: Effects) -> Node | None:
    if node is None or len(node.users) != 1 or effects.has_hidden_writes(node):
        return None
    (reader,) = node.users
    return reader if reader.op != "output" and operand(reader) is node else None


def transposed_conv(node: Node | None) -> Block | None:
    given = arguments_of(node, "conv_transpose2d")
    if given is None or given["bias"] is not None or example(given["input"]).ndim != 4:
        return None
    names = "stride", "padding", "dilation", "output_padding"
    stride, padding, dilation, extra = pairs = [per_axis(given[name], 2) for name in names]
    weight, groups = given["weight"], given["groups"]
    if not has_fixed_shapes(weight, (*pairs, groups)) or example(node).dtype not in FLOAT_DTYPES:
        return None
    geometry = conv_geometry(example(weight).shape, stride, padding, dilation, groups)
    return Block(UpsamplingStep(geometry, (extra[0], extra[1])), weight)


def increment_before(norm: Node) -> Node | None:
    """`num_batches_tracked.add_(1)`, if nothing else in the graph reads that counter."""
    node = norm.prev
    given = arguments_of(node, "add")
    if given is None or not is_in_place(node) or node.users:
        return None
    counter, step = given["input"], (given["other"], given["alpha"])
    is_counter = (example(counter).ndim, example(counter).dtype) == (0, torch.int64)
    is_alone = counter.op == "placeholder" and len(counter.users) == 1
    return node if is_counter and is_alone and step == (1, 1) else None


def trunk_from(first: Node, effects: Effects) -> Trunk | None:
    nodes, blocks = [first], []
    while block := transposed_conv(nodes[-1]):
        blocks.append(block)
        norm = only_reader(nodes[-1], effects)
        activation = only_reader(norm, effects)
        following, given = only_reader(activation, effects), arguments_of(norm, "batch_norm")
        if not (norm and activation and following and given and transposed_conv(following)):
            break
        longer, slope = [*nodes, norm, activation, following], activation_slope(activation)
        momentum, eps = given["momentum"], given["eps"]
        if (
            slope is None
            or given["training"] is not True
            or not (isinstance(momentum, float) and isinstance(eps, float))
            or not all(given[name] for name in VECTORS)
            or not can_run_as_one(longer, effects)
        ):
            break
        nodes, step = longer, block.step._replace(slope=slope, momentum=momentum, eps=eps)
        blocks[-1] = Block(step, block.weight, [given[n] for n in VECTORS], increment_before(norm))
    return Trunk(nodes, blocks) if len(blocks) > 1 else None


def can_run_as_one(nodes: Sequence[Node], effects: Effects) -> bool:
    """In the last one's place. Nothing between may read the statistics that are updated late."""
    last = nodes[-1]
    for node in nodes:
        updated = effects.writes.get(node, set()) if arguments_of(node, "batch_norm") else set()
        operands = [each for each in node.all_input_nodes if each not in nodes]
        between = (
            n for n, k in effects.order.items() if effects.order[node] < k <= effects.order[last]
        )
        if not effects.can_delay(node, last, operands) or any(
            updated & storages(each) for other in between for each in other.all_input_nodes
        ):
            return False
    return True


def find_trunks(graph: Graph, effects: Effects) -> list[Trunk]:
    trunks: list[Trunk] = []
    for node in graph.nodes:
        is_taken = any(node in trunk.nodes for trunk in trunks)
        if not is_taken and (trunk := trunk_from(node, effects)):
            trunks.append(trunk)
    return trunks

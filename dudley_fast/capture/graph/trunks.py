"""Finds generators' trunks among a graph's nodes, and runs them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ... import reference
from ...dispatch import upsample
from ...specs import Normalisation
from ..upsampling import Block, longest_trunk
from .effects import Effects
from .nodes import activation_slope, arguments_of, example, operand, per_axis, storages

VECTORS = "weight", "bias", "running_mean", "running_var"


class Trunk(NamedTuple):
    nodes: list[Node]  # three for each block, and one for the last
    blocks: list[tuple[Any, ...]]  # `Block`s of nodes, without BatchNorm's counter


def only_reader(node: Node | None, effects: Effects) -> Node | None:
    if node is None or len(node.users) != 1 or effects.is_tangled(node):
        return None
    (reader,) = node.users
    return reader if reader.op != "output" and operand(reader) is node else None


def transposed_conv(node: Node | None) -> tuple[Any, ...] | None:
    given = arguments_of(node, "conv_transpose2d")
    if given is None or given["bias"] is not None or example(given["input"]).ndim != 4:
        return None
    pairs = [per_axis(given[name], 2) for name in ("stride", "padding", "output_padding")]
    return given["weight"], (*pairs, given["groups"], per_axis(given["dilation"], 2))


def trunk_from(first: Node, effects: Effects) -> Trunk | None:
    nodes, blocks = [first], []
    while conv := transposed_conv(nodes[-1]):
        norm = only_reader(nodes[-1], effects)
        activation = only_reader(norm, effects)
        following, given = only_reader(activation, effects), arguments_of(norm, "batch_norm")
        if not (norm and activation and following and given and transposed_conv(following)):
            blocks.append((*conv, None, None))
            break
        longer, slope = [*nodes, norm, activation, following], activation_slope(activation)
        settings = given["momentum"], given["eps"]
        if (
            slope is None
            or given["training"] is not True
            or not all(isinstance(number, float) for number in settings)
            or not all(given[name] for name in VECTORS)
            or not can_run_as_one(longer, effects)
        ):
            blocks.append((*conv, None, None))
            break
        nodes = longer
        blocks.append((*conv, (*(given[name] for name in VECTORS), *settings), slope))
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


def run_trunk(x: Tensor, spelled: Sequence[Any], planar: bool) -> Tensor:
    counter = torch.empty((), dtype=torch.int64, device=x.device)  # the graph keeps the real one
    blocks = [
        Block(weight, options, norm and Normalisation._make((*norm[:4], counter, *norm[4:])), slope)
        for weight, options, norm, slope in spelled
    ]
    if len(trunk := longest_trunk(blocks, x)) == len(blocks):
        return upsample(x, trunk, planar)
    for weight, options, norm, slope in blocks:
        x = F.conv_transpose2d(x, weight, None, *options)
        if norm is not None:
            x = F.batch_norm(x, *norm[2:4], *norm[:2], True, norm.momentum, norm.eps)
            x = reference.activated(x, slope)
    return x

"""Finds the normalisations among a graph's nodes that are worth fusing, with their activations."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from ...plan.normalisation import NormStep
from ..request import activation_name
from .effects import Effects
from .links import Link, as_link
from .nodes import Call, activation_slope, call_of, example, is_tensor, operand
from .pieces import Piece, can_run_as_one, run_normalisation
from .trunks import increment_before, only_reader

KINDS: dict[str, Any] = {"batch_norm": "batch", "instance_norm": "instance", "group_norm": "group"}
VECTORS = "weight", "bias", "running_mean", "running_var"


class Norm(NamedTuple):
    piece: Piece
    layer: Node | None  # the nearest fused conv or linear layer
    follows: bool  # whether that comes before it

    @property
    def work(self) -> str:
        name, slope = f"{self.piece.step.kind.title()}Norm", self.piece.step.slope
        return name if slope is None else f"{name} + {activation_name(slope)}"


def step_of(node: Node, call: Call) -> NormStep | None:
    given, shape = call.given, example(node).shape
    eps, momentum, groups = given["eps"], given.get("momentum", 0.0), given.get("num_groups")
    frozen = not given.get(call.op.updates_if, True)
    if len(shape) > 5 or any(isinstance(each, Node) for each in (eps, momentum, groups)):
        return None
    is_a_pixel = all(type(side) is int and side == 1 for side in shape[2:])
    if is_a_pixel and groups is not None:  # the statistics by channel would outweigh the values
        return None
    # What the kernels decline goes to torch's Python functions, which refuse more than its ops.
    if not inspect.isfunction(node.target) and (is_a_pixel or eps <= 0):
        return None
    momentum = None if momentum is None else float(momentum)
    return NormStep(KINDS[call.op.name], float(eps), momentum, None, groups, frozen)


def nearest_layer(
    start: Node, onward: Callable[[Node], Iterable[Node]], effects: Effects
) -> Node | None:
    """One from which, or to which, values can pass channels-last."""
    reached = list(onward(start))
    for node in reached:
        if isinstance(as_link(node, effects), Link):
            return node
        if (call := call_of(node)) and (call.op.any_format or call.op.name in KINDS):
            reached += [each for each in onward(node) if each not in reached]
    return None


def piece_of(node: Node, effects: Effects, region: frozenset[Node]) -> Piece | None:
    call = call_of(node)
    if call is None or call.op.name not in KINDS or node in region or not is_tensor(node):
        return None
    if (step := step_of(node, call)) is None:
        return None
    nodes, reader, updates = [node], only_reader(node, effects), node in effects.writes
    # Nothing between the two may read running statistics that are updated late.
    if reader and (reader is node.next or not updates):
        slope = activation_slope(reader)
        if slope is not None and can_run_as_one([node, reader], effects, region):
            nodes, step = [node, reader], step._replace(slope=slope)
    increment = increment_before(node) if step.kind == "batch" and updates else None
    vectors = [*map(call.given.get, VECTORS), increment and operand(increment)]
    operands = call.given["input"], vectors, effects.overwritten_later(nodes[-1]), ()
    return Piece(run_normalisation, step, operands, nodes, [increment] if increment else [])


def as_norm(node: Node, effects: Effects, region: frozenset[Node]) -> Norm | None:
    if (piece := piece_of(node, effects, region)) is None:
        return None
    before = nearest_layer(node, lambda each: each.all_input_nodes, effects)
    layer = before or nearest_layer(node, lambda each: each.users, effects)
    # Among PyTorch's own ops it would cost two changes of layout. Only written graphs have a
    # momentum of None, which no function of torch's takes.
    is_worth_it = layer is not None or piece.step.momentum is None
    return Norm(piece, layer, bool(before)) if is_worth_it else None


def find_norms(nodes: Sequence[Node], effects: Effects, region: frozenset[Node]) -> list[Norm]:
    return [norm for node in nodes if (norm := as_norm(node, effects, region))]

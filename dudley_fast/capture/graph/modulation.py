"""Finds a modulated conv's two ends: a scale for each sample's channel, and what follows that."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ...checks import FLOAT_DTYPES
from ...plan.steps import Modulation
from .effects import Effects
from .links import is_gain, other_term
from .nodes import activation_slope, call_of, example, is_tensor, op_name, operand, shape_of
from .pieces import Piece, can_run_as_one, run_modulation

FEWEST_CHANNELS = 8  # or the kernels' lanes idle
CONVS = "conv2d", "conv_transpose2d", "layer"


def shape_among(x: Node, other: Any) -> list[Any] | None:
    """With four axes, for a tensor that can be an operand beside `x`."""
    if not is_tensor(other) or other is x or example(other).ndim > 4:
        return None
    alike = (example(other).dtype, example(other).device) == (example(x).dtype, example(x).device)
    return [1] * (4 - example(other).ndim) + shape_of(other) if alike else None


def other_operand(node: Node, tail: Node, name: str) -> Any:
    """Of a sum or a product with `tail`."""
    call = call_of(node)
    if call is None or call.op.name != name or (name == "div" and operand(node) is not tail):
        return None
    return other_term(call, tail)


def piece_from(first: Node, effects: Effects, region: frozenset[Node]) -> Piece | None:
    if op_name(first) != "mul" or first in region or not is_tensor(first):
        return None
    shape = shape_of(first)
    x = next((n for n in first.all_input_nodes if is_tensor(n) and shape_of(n) == shape), None)
    if x is None or len(shape) != 4 or type(shape[1]) is not int or shape[1] < FEWEST_CHANNELS:
        return None
    batch, channels, *size = shape
    if size == [1, 1]:  # an image could then pass for a bias, here or to a run
        return None
    scale = other_operand(first, x, "mul")
    if example(x).dtype not in FLOAT_DTYPES or shape_among(x, scale) != [batch, channels, 1, 1]:
        return None

    nodes, noise, bias, step = [first], None, None, Modulation()
    while len(nodes[-1].users) == 1:
        tail, (reader,) = nodes[-1], nodes[-1].users
        if not is_tensor(reader) or not can_run_as_one([*nodes, reader], effects, region):
            break
        term = other_operand(reader, tail, "add") if step == Modulation() else None
        term_shape = shape_among(tail, term)
        if not bias and term_shape == [1, channels, 1, 1]:
            bias = term
        elif not noise and term_shape in ([batch, 1, *size], [1, 1, *size]):
            noise = term
        elif step.slope is None and (slope := activation_slope(reader)) is not None:
            step = step._replace(slope=slope)
        elif is_gain(factor := other_operand(reader, tail, "mul")):
            step = step._replace(gain=step.gain * factor)
        elif is_gain(divisor := other_operand(reader, tail, "div")):
            step = step._replace(gain=step.gain / divisor)
        else:
            break
        nodes.append(reader)

    # Beside a conv, the images are channels-last already.
    feeds_a_conv = any(op_name(n) in CONVS and operand(n) is nodes[-1] for n in nodes[-1].users)
    saves_a_pass = len(nodes) > 1 or example(scale).requires_grad
    if (
        (op_name(x) in CONVS or feeds_a_conv)
        and saves_a_pass
        and can_run_as_one(nodes, effects, region)
    ):
        return Piece(run_modulation, step, (x, scale, noise, bias), nodes)
    return None


def find_modulations(
    nodes: Sequence[Node], effects: Effects, region: frozenset[Node]
) -> list[Piece]:
    """None lies in the closed form's `region`, where a bias would need the unit."""
    pieces, taken = list[Piece](), set[Node]()
    for node in nodes:
        # Two pieces may meet in one sum.
        if (piece := piece_from(node, effects, region)) and taken.isdisjoint(piece.nodes):
            pieces.append(piece)
            taken.update(piece.nodes)
    return pieces

"""Finds a demodulation: the reciprocal norm of each filter, once a sample's scales are on it."""

from collections.abc import Sequence

from torch.fx import Node

from .effects import Effects
from .links import other_term
from .nodes import (
    arguments_of,
    as_tuple,
    call_of,
    example,
    is_in_place,
    op_name,
    operand,
    shape_of,
)
from .per_sample import WIDE_DTYPES, factors_of, five_sides
from .pieces import Piece, can_run_as_one, run_demodulation


def base_of(squares: Node) -> Node | None:
    exponent = (arguments_of(squares, "pow") or {}).get("exponent")
    is_square = op_name(squares) == "square" or (type(exponent) in (int, float) and exponent == 2)
    return operand(squares) if is_square and not is_in_place(squares) else None


def summed_squares(total: Node, ndim: int) -> Node | None:
    """The tensor whose squares `total` sums over all axes from the third."""
    if (given := arguments_of(total, "sum")) is None or given["dtype"] is not None:
        return None
    x, axes = base_of(given["input"]), as_tuple(given.get("dim"))
    if x is None or example(x).ndim != ndim or any(type(axis) is not int for axis in axes):
        return None
    return x if sorted(axis % ndim for axis in axes) == list(range(2, ndim)) else None


def of_each_samples_weights(total: Node, effects: Effects) -> Piece | None:
    x = summed_squares(total, 5)
    if x is None or (factors := factors_of(x, total, effects)) is None or len(factors.scales) > 1:
        return None
    ((scale, _),) = factors.scales
    if five_sides(scale)[1:3] != [1, shape_of(x)[2]]:
        return None
    nodes = [operand(total), total]
    return Piece(run_demodulation, None, (factors.weight, scale), nodes, factors.products)


def of_a_matrix_product(total: Node) -> Piece | None:
    """That of the scales' squares and the kernels' energies."""
    if (given := arguments_of(total, "linear")) is None or given["bias"] is not None:
        return None
    squares, energy = given["input"], given["weight"]
    scale, weight = base_of(squares), summed_squares(energy, 4)
    if scale is None or weight is None or not example(scale).ndim == example(energy).ndim == 2:
        return None
    nodes = [operand(energy), energy, squares, total]
    is_wide = example(weight).dtype in WIDE_DTYPES
    return Piece(run_demodulation, None, (weight, scale), nodes) if is_wide else None


def piece_to(root: Node, effects: Effects, region: frozenset[Node]) -> Piece | None:
    if op_name(root) != "rsqrt" or root in region:
        return None
    total, eps, nodes = operand(root), 0.0, [root]
    if (call := call_of(total)) and call.op.name == "add" and len(total.all_input_nodes) == 1:
        nodes, (total,) = [total, root], total.all_input_nodes
        eps = other_term(call, total)
    piece = of_each_samples_weights(total, effects) or of_a_matrix_product(total)
    if piece is None or not isinstance(eps, int | float):
        return None
    nodes = [*piece.nodes, *nodes]
    step = float(eps), example(root).ndim, example(root).dtype
    return (
        piece._replace(step=step, nodes=nodes) if can_run_as_one(nodes, effects, region) else None
    )


def find_demodulations(
    nodes: Sequence[Node], effects: Effects, region: frozenset[Node]
) -> list[Piece]:
    return [piece for node in nodes if (piece := piece_to(node, effects, region))]

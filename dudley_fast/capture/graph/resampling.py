"""Finds blurs and resamplings: a depthwise conv whose filter does not learn, with its padding.

Reshapes keep the values' order, so all along a spelling the tensor is a stack of planes, whatever
its shape. Each padding and slice is known by which side of those planes it changes.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ...checks import FLOAT_DTYPES
from ...plan.resampling import AVERAGE, BILINEAR, NEAREST, Axis, Resampling
from .effects import Effects
from .layouts import eager_planar
from .nodes import (
    arguments_of,
    as_tuple,
    call_of,
    example,
    is_reshape_of,
    nodes_in,
    op_name,
    operand,
    per_axis,
    shape_of,
    sides_at_capture,
    storages,
)
from .pieces import Piece, can_run_as_one, run_filter, run_fixed

MOST_TAPS, MOST_PHASES = 64, 64
ROWS, COLUMNS = 0, 1
INTERPOLATIONS = {"nearest": NEAREST, "nearest-exact": NEAREST, "bilinear": BILINEAR}


def are_whole_numbers(values: Sequence[Any]) -> bool:
    return all(type(each) is int for each in values)


def sides_of(node: Node) -> list[int]:
    return sides_at_capture(example(node).shape)


class Walk:
    """The step that leads from `source` to the last node taken. A method says if it could."""

    def __init__(self, source: Node, has_one_filter: bool) -> None:
        self.source, self.axes, self.flipped = source, [Axis(), Axis()], False
        self.has_one_filter = has_one_filter
        self.is_filtered, self.cropped = False, set[int]()
        self.is_fixed = are_whole_numbers(shape_of(source)[1:])

    def size(self, which: int) -> int:
        return self.axes[which].output_size(sides_of(self.source)[2 + which])

    def take(self, node: Node) -> bool:
        call, x = call_of(node), operand(node)
        if call is None:
            return False
        if is_reshape_of(node, x):
            return self.is_fixed
        match call.op.name:
            case "permute":
                shape = shape_of(x)
                order = [axis % len(shape) for axis in as_tuple(call.given["dims"])]
                moved = [axis for axis in order if shape[axis] != 1]
                return self.is_fixed and moved == sorted(moved)
            case "pad":
                return self.padded(call.given, sides_of(x))
            case "getitem":
                return self.sliced(as_tuple(call.given["index"]), x)
        return not self.is_filtered and self.filtered(call.given, x)

    def side_at(self, sides: Sequence[int], axis: int, length: int | None = None) -> int | None:
        """Which side of the planes lies along `axis`; with a `length` of 1, ends just before it."""
        inner = math.prod(sides[axis + 1 :])
        for which, step in (COLUMNS, 1), (ROWS, self.size(COLUMNS)):
            if inner == step and sides[axis] == (length or self.size(which)):
                return which
        return None

    def extend(self, which: int, before: int, after: int) -> bool:
        if which in self.cropped and max(before, after) > 0:
            return False  # zeros would take the place of values
        if min(before, after) < 0:
            self.cropped.add(which)
        axis = self.axes[which]
        before, after = axis.before + before * axis.down, axis.after + after * axis.down
        self.axes[which] = axis._replace(before=before, after=after)
        return True

    def padded(self, given: dict[str, Any], sides: list[int]) -> bool:
        amounts = as_tuple(given["pad"])
        if self.is_filtered or given["mode"] != "constant" or given["value"]:
            return False
        if not are_whole_numbers(amounts):
            return False
        for k, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
            if not (before or after):
                continue
            axis = len(sides) - 1 - k
            if (which := self.side_at(sides, axis)) is not None:
                if not self.extend(which, before, after):
                    return False
            elif (which := self.side_at(sides, axis, 1)) is not None:
                if before or after < 0 or self.axes[which] != Axis():
                    return False
                self.axes[which] = Axis(up=1 + after)
            else:
                return False
            sides[axis] += before + after
        return True

    def sliced(self, index: tuple[Any, ...], x: Node) -> bool:
        sides, shape = sides_of(x), shape_of(x)
        if index[:1] == (...,):
            index = (slice(None),) * (len(sides) + 1 - len(index)) + index[1:]
        if nodes_in(index) or not all(type(each) is slice for each in index):
            return False
        for axis, each in reversed(list(enumerate(index))):
            if type(shape[axis]) is not int and (each.start or each.stop is not None):
                return False
            start, stop, step = each.indices(sides[axis])
            if (start, stop, step) == (0, sides[axis], 1):
                continue
            which = self.side_at(sides, axis)
            if which is None or stop <= start or (step > 1 and not self.is_filtered):
                return False
            self.extend(which, -start, stop - sides[axis])
            self.axes[which] = self.axes[which]._replace(down=self.axes[which].down * step)
            sides[axis] = len(range(start, stop, step))
        return True

    def filtered(self, given: dict[str, Any], x: Node) -> bool:
        filters, _, *kernel = shape_of(given["weight"])
        is_whole = self.has_one_filter or filters in (1, shape_of(self.source)[1])
        if not is_whole or sides_of(x)[2:] != [self.size(ROWS), self.size(COLUMNS)]:
            return False
        self.is_filtered, self.flipped = True, "output_padding" in given
        padding = 0 if given["padding"] == "valid" else given["padding"]
        for which, taps in enumerate(kernel):
            stride = per_axis(given["stride"], 2)[which]
            if self.flipped:
                if self.axes[which] != Axis():
                    return False
                pad, extra = (per_axis(n, 2)[which] for n in (padding, given["output_padding"]))
                self.axes[which] = Axis(
                    taps, stride, 1, taps - 1 - pad, taps - stride - pad + extra
                )
                continue
            pads = ((taps - 1) // 2, taps // 2) if padding == "same" else None
            if not self.extend(which, *(pads or [per_axis(padding, 2)[which]] * 2)):
                return False
            self.axes[which] = self.axes[which]._replace(taps=taps, down=stride)
        return True

    def has_come_back(self, node: Node) -> bool:
        """Whether `node` is a batch of images like the source."""
        size = [self.size(ROWS), self.size(COLUMNS)]
        return shape_of(node)[:2] == shape_of(self.source)[:2] and sides_of(node)[2:] == size


def is_fixed_filter(node: Node) -> bool:
    given = arguments_of(node, "conv2d") or arguments_of(node, "conv_transpose2d")
    if given is None or given["bias"] is not None or example(node).ndim != 4:
        return False
    weight, shape = example(given["weight"]), shape_of(given["weight"])
    options = [value for name, value in given.items() if name not in ("input", "weight")]
    return (
        # A written graph, whose examples are no fake tensors, serves frozen and learning alike.
        type(weight) is not Tensor
        and not weight.requires_grad
        and are_whole_numbers(shape)
        and not nodes_in(options)
        and shape[:2] == [given["groups"], 1]
        and math.prod(shape[2:]) <= MOST_TAPS
        and per_axis(given["dilation"], 2) == (1, 1)
        and example(node).dtype in FLOAT_DTYPES
    )


def rearranges(node: Node) -> bool:
    return op_name(node) in ("pad", "permute", "getitem") or is_reshape_of(node, operand(node))


def may_be_dense(node: Node) -> bool:
    """A copy of a strided slice, as by `contiguous`, would be none of a dense tensor."""
    has_one_reader = len(node.users) == 1 and not storages(node) & storages(next(iter(node.users)))
    return has_one_reader or eager_planar(node) is not None


def shared_taps(weight: Node, last: Node, effects: Effects) -> Node | None:
    """What `weight` repeats for each channel, if the graph shows that."""
    if op_name(weight) != "repeat" or effects.is_written(weight):
        return None
    taps = operand(weight)
    kernel, shape = shape_of(weight)[2:], [1, 1, *shape_of(taps)]
    is_one = shape[-2:] == kernel and all(side == 1 for side in shape[:-2])
    return taps if is_one and effects.can_delay(weight, last, [taps]) else None


def filter_piece(
    conv: Node, effects: Effects, region: frozenset[Node], taken: set[Node]
) -> Piece | None:
    path = [conv]
    while (x := operand(path[0])) not in taken and len(x.users) == 1 and rearranges(x):
        if not isinstance(example(operand(x)), Tensor):
            break  # a piece of a split
        path.insert(0, x)
    while len(path[-1].users) == 1 and rearranges(reader := next(iter(path[-1].users))):
        if operand(reader) is not path[-1]:
            break
        path.append(reader)
    weight = (arguments_of(conv, "conv2d") or arguments_of(conv, "conv_transpose2d") or {})[
        "weight"
    ]
    for start in range(path.index(conv) + 1):
        source, best = operand(path[start]), None
        if example(source).ndim != 4 or 0 in shape_of(source):
            continue
        walk = Walk(source, shared_taps(weight, path[-1], effects) is not None)
        for end in range(start, len(path)):
            if not walk.take(path[end]):
                break
            nodes, (rows, columns) = path[start : end + 1], walk.axes
            if (
                walk.is_filtered
                and walk.has_come_back(nodes[-1])
                and max(rows.up * columns.up, rows.down * columns.down) <= MOST_PHASES
                and may_be_dense(nodes[-1])
                and can_run_as_one(nodes, effects, region)
            ):
                taps = shared_taps(weight, nodes[-1], effects)
                step, operands = (
                    Resampling(rows, columns, walk.flipped),
                    (taps or weight, bool(taps)),
                )
                best = Piece(run_filter, step, (source, *operands), nodes, [weight] if taps else [])
        if best:
            return best
    return None


def fixed_piece(node: Node) -> Piece | None:
    """torch's own halving or doubling."""
    call = call_of(node)
    if call is None or call.op.name not in ("avg_pool2d", "interpolate"):
        return None
    given, x = call.given, operand(node)
    if example(x).ndim != 4 or example(x).dtype != example(node).dtype:
        return None
    if example(x).dtype not in FLOAT_DTYPES or node.all_input_nodes != [x]:
        return None
    if call.op.name == "avg_pool2d":
        options = given["kernel_size"], given["stride"] or 2, given["padding"]
        fits = [per_axis(each, 2) for each in options] == [(2, 2), (2, 2), (0, 0)]
        fits &= not given["ceil_mode"] and given["divisor_override"] is None
        return Piece(run_fixed, AVERAGE, (x, "average"), [node]) if fits else None
    if given["size"] is None:
        doubles = per_axis(given["scale_factor"], 2) == (2, 2)
    else:
        doubles = are_whole_numbers(shape_of(x)[2:]) and shape_of(node)[2:] == [
            2 * side for side in shape_of(x)[2:]
        ]
    fixed = INTERPOLATIONS.get(given["mode"])
    if not (doubles and fixed) or given["align_corners"] or given["antialias"]:
        return None
    return Piece(run_fixed, fixed, (x, given["mode"]), [node])


def find_resamplings(
    nodes: Sequence[Node], effects: Effects, region: frozenset[Node]
) -> list[Piece]:
    pieces, taken = list[Piece](), set[Node]()
    for node in nodes:
        is_filter = is_fixed_filter(node)
        piece = filter_piece(node, effects, region, taken) if is_filter else fixed_piece(node)
        if piece and can_run_as_one(piece.nodes, effects, region):
            pieces.append(piece)
            taken.update(piece.nodes)
    return pieces

"""StyleGAN2's weights for each sample, which are one weight times a few scales, are never made.

Their grouped conv becomes one conv for the whole batch, between scales on its input and its output.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from .effects import Effects
from .layouts import eager_planar
from .nodes import (
    arguments_of,
    as_tuple,
    call_of,
    example,
    is_in_place,
    is_reshape_of,
    is_tensor,
    may_be_watched,
    op_name,
    operand,
    set_arguments,
    shape_of,
    sides_at_capture,
)
from .tidying import keeps_the_values

WIDE_DTYPES = torch.float32, torch.float64
BATCH, ROWS, COLUMNS = 0, 3, 4  # of the five axes. Two of channels lie between


class Factors(NamedTuple):
    weight: Node
    scales: list[tuple[Node, int]]  # each with the axis of its channels
    products: list[Node]  # the last one first


def five_sides(node: Node) -> list[Any]:
    return [1] * (5 - example(node).ndim) + shape_of(node)


def are_unseen(values: Sequence[Node], reader: Node, effects: Effects) -> bool:
    """Whether `reader` may go round these, to what they were made from."""
    return not any(
        may_be_watched(each)
        or effects.modes[each] != effects.modes[reader]
        or any(map(effects.is_written, (each, *each.all_input_nodes)))
        for each in values
    )


def factors_of(node: Node, reader: Node, effects: Effects) -> Factors | None:
    shape, dtype, scales, products = shape_of(node), example(node).dtype, [], []
    if len(shape) != 5 or any(type(side) is not int for side in shape[1:]) or 1 in shape[:3]:
        return None
    while five_sides(node) == shape:
        given = arguments_of(node, "mul")
        if given is None or is_in_place(node) or not all(map(is_tensor, given.values())):
            return None
        products.append(node)
        scale, node = sorted(given.values(), key=lambda each: five_sides(each)[1:] == shape[1:])
        sides = five_sides(scale)
        is_by_channel = 1 in sides[1:3] and sides[ROWS:] == [1, 1]
        if not is_by_channel or five_sides(node)[1:] != shape[1:] or example(scale).ndim == 0:
            return None
        scales.append((scale, 2 if sides[1] == 1 else 1))
    is_wide = example(node).dtype == dtype and dtype in WIDE_DTYPES
    is_free = is_wide and are_unseen(products, reader, effects)
    return Factors(node, scales, products) if is_free else None


def regrouped(axes: Sequence[int], sizes: Sequence[int], sides: Sequence[int]) -> Any:
    """The `axes` of these `sizes` that each of `sides` holds, or None if one is cut."""
    left, groups = list(axes), []
    for side in sides:
        groups.append(group := list[int]())
        while side > 1 and left and side % sizes[left[0]] == 0:
            side //= sizes[left[0]]
            group.append(left.pop(0))
        if side > 1:
            return None
    return groups


def arrangement(product: Node, steps: Sequence[Node]) -> tuple[list[list[int]], set[int]] | None:
    """The product's longer axes that each axis has after `steps`, and the flipped ones."""
    sizes = sides_at_capture(example(product).shape)
    groups, flipped = [[k] * (size > 1) for k, size in enumerate(sizes)], set[int]()
    for step in steps:
        if given := arguments_of(step, "transpose"):
            a, b = given["dim0"], given["dim1"]
            groups[a], groups[b] = groups[b], groups[a]
        elif given := arguments_of(step, "flip"):
            listed = (*given["options"], *given["settings"].values())
            flipped ^= {k for axes in listed for axis in as_tuple(axes) for k in groups[axis]}
        else:
            in_order = [k for group in groups for k in group]
            groups = regrouped(in_order, sizes, sides_at_capture(example(step).shape))
            if groups is None:
                return None
    return groups, flipped


def rearranges(node: Node) -> bool:
    if op_name(node) in ("transpose", "flip"):
        return len(node.all_input_nodes) == 1 and not is_in_place(node)
    return keeps_the_values(node) or is_reshape_of(node, operand(node))


class SharedConv(NamedTuple):
    """Takes the place of a `grouped` one."""

    grouped: Node
    factors: Factors
    inner: int  # the product's axis that is the weight's second
    flipped: set[int]
    steps: Sequence[Node]

    def call(self, target: Any, *args: Any) -> Node:
        given, graph = map_arg(args, example), self.grouped.graph
        is_method = type(target) is str
        node = (graph.call_method if is_method else graph.call_function)(target, args)
        value = getattr(given[0], target)(*given[1:]) if is_method else target(*given)
        node.meta = self.grouped.meta | {"example_value": value}
        return node

    def scaled(self, images: Node, axis: int) -> Node:
        for scale in (scale for scale, own in self.factors.scales if own == axis):
            scale = self.call("reshape", scale, -1, five_sides(scale)[axis], 1, 1)
            if example(scale).dtype != example(images).dtype:
                scale = self.call("to", scale, example(images).dtype)
            images = self.call(operator.mul, images, scale)
        return images

    def write(self) -> None:
        grouped, (weight, _, products), graph = self.grouped, self.factors, self.grouped.graph
        sides = five_sides(weight)
        inputs = self.inner if op_name(grouped) == "conv2d" else 3 - self.inner
        if example(weight).ndim != 4:
            weight = self.call("reshape", weight, *sides[1:])
        weight = weight if self.inner == 2 else self.call("transpose", weight, 0, 1)
        if self.flipped:
            weight = self.call("flip", weight, [axis - 1 for axis in sorted(self.flipped)])
        x = self.call("unflatten", operand(grouped), 1, (-1, sides[inputs]))
        x = self.scaled(self.call("flatten", x, 0, 1), inputs)
        conv = graph.node_copy(grouped)
        set_arguments(conv, input=x, weight=weight, groups=1)
        result = example(grouped).unflatten(1, (-1, sides[3 - inputs])).flatten(0, 1)
        conv.meta = grouped.meta | {"example_value": result.clone()}
        y = self.scaled(conv, 3 - inputs)
        y.meta["example_value"] = result  # with the storage that later views and writes have
        grouped.replace_all_uses_with(self.call("unsqueeze", self.call("flatten", y, 0, 1), 0))
        for node in grouped, *reversed(self.steps), *products:
            if not node.users:
                graph.erase_node(node)


def shared_conv(node: Node, effects: Effects) -> SharedConv | None:
    call = call_of(node)
    if call is None or call.op.name not in ("conv2d", "conv_transpose2d"):
        return None
    x, product, steps = call.given["input"], call.given["weight"], list[Node]()
    is_one_image = shape_of(x)[:-3] == [1] and eager_planar(x) and eager_planar(node)
    # In float16, a scaled input could overflow where no result does.
    if not is_one_image or call.given["bias"] is not None or example(node).dtype == torch.float16:
        return None
    while rearranges(product):
        product, steps = operand(product), [product, *steps]
    factors = factors_of(product, node, effects)
    if factors is None or str(example(call.given["groups"])) != str(shape_of(product)[BATCH]):
        return None
    if not are_unseen(steps, node, effects) or (found := arrangement(product, steps)) is None:
        return None
    (groups, flipped), sides = found, shape_of(product)
    kernel = [[axis] * (sides[axis] > 1) for axis in (ROWS, COLUMNS)]
    for inner in 1, 2:
        if groups == [[BATCH, 3 - inner], [inner], *kernel] and flipped <= {ROWS, COLUMNS}:
            return SharedConv(node, factors, inner, flipped, steps)
    return None


def share_convs(graph: Graph, effects: Effects) -> bool:
    """Whether it changed the graph, which `effects` then no longer fit."""
    found = [conv for node in graph.nodes if (conv := shared_conv(node, effects))]
    # The last first, because its scales may be an earlier one's result.
    for conv in reversed(found):
        records, _ = effects.modes[conv.grouped]
        with graph.inserting_before(conv.grouped), torch.set_grad_enabled(records):
            conv.write()
    return bool(found)

"""Turns a graph's layers into fused runs, and readies its region for the closed form."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph, Node, map_arg

from ... import _torch
from ...autograd.linearised import constant_term, selecting_amax
from ...dispatch import run_plan, run_trunk
from ...plan.steps import Gains
from ..lazy_weight import lazy_weight
from . import calls
from .effects import Effects
from .gains import origin_of
from .layouts import counts_as_planar, eager_planar, settle_layouts
from .linearity import bounds_of
from .links import Link
from .nodes import (
    activation_slope,
    arguments_of,
    call_of,
    example,
    has_fixed_shapes,
    is_in_place,
    operand,
    set_arguments,
    shape_of,
)
from .ops import Kind
from .pieces import Piece, run_fixed, run_normalisation
from .runs import Run
from .trunks import Trunk


class FusedRun(NamedTuple):
    """A call of `run_plan` that has no plan yet, because its results' formats are still open."""

    node: Node
    links: Sequence[Link]
    source_slope: float | None
    layers: list[tuple[Any, ...]]  # for `calls.planned`
    results: dict[Node, tuple[int, bool]]  # each one's step, and whether it may be written to


class Rewriter:
    """Gives `graph` a first input: the unit of `linearised.py`, or None. `root` gets the plans."""

    def __init__(
        self, root: nn.Module, graph: Graph, effects: Effects, region: frozenset[Node]
    ) -> None:
        self.root, self.graph, self.effects, self.region = root, graph, effects, region
        self.successors: dict[Node, Node] = {}
        self.products: dict[tuple[Node, float], Node] = {}
        self.fused: list[FusedRun] = []
        with graph.inserting_before():
            self.unit = graph.placeholder("dudley_fast_unit")

    def rewrite(
        self,
        runs: Sequence[Run],
        trunks: Sequence[Trunk],
        pieces: Sequence[Piece],
        from_outside: bool,
    ) -> None:
        in_runs = {node for run in runs for node in run.nodes()}
        for node in list(self.graph.nodes):
            if node in self.region and node not in in_runs:
                self.make_homogeneous(node)
        for run in sorted(runs, key=lambda run: self.effects.order[run.last]):
            self.fuse(run)
        for trunk in trunks:
            self.fuse_trunk(trunk)
        results = {node for fused in self.fused for node in fused.results}
        between = [node for node in map(self.fuse_piece, pieces) if node.target is not run_fixed]
        planar = settle_layouts(self.graph, self.effects, results.union(between))
        for node in between:
            is_free = node.target is run_normalisation and counts_as_planar(node)
            node.args = *node.args, node in planar or (None if is_free else False)
        for fused in self.fused:
            fused.node.update_arg(0, self.plan(fused, planar, from_outside))

    def hand_on_sums(self, fused: FusedRun) -> bool:
        """To a BatchNorm that alone reads the run's last result, if there is one."""
        readers = list[Any](list(fused.results)[-1].users)
        if len(readers) != 1 or readers[0].target is not run_normalisation:
            return False
        (norm,), in_closed_form = readers, fused.node.args[3] is not None
        step = getattr(self.root, norm.args[0].target)
        is_its_input = norm.args[1] in fused.results
        if step.by_sample or step.frozen or in_closed_form or not is_its_input:
            return False
        sums = self.call(fused.node, list)
        fused.node.args = *fused.node.args, sums
        norm.update_arg(4, sums)
        return True

    def current(self, node: Node) -> Node:
        """What stands for `node` now. An operand may be another run's result."""
        return self.current(self.successors[node]) if node in self.successors else node

    def call(self, place: Node, function: Callable[..., Any], *arguments: Any) -> Node:
        with self.graph.inserting_before(place):
            return self.graph.call_function(function, arguments)

    def replace(self, old: Node, function: Callable[..., Any], *arguments: Any) -> Node:
        return self.succeed(old, self.call(old.next, function, *arguments))

    def succeed(self, old: Node, new: Node) -> Node:
        new.meta, self.successors[old] = old.meta, new
        self.effects.modes[new] = self.effects.modes[old]
        if old in self.region:
            self.region |= {new}
        old.replace_all_uses_with(new, lambda user: user is not new)
        return new

    def make_homogeneous(self, node: Node) -> None:
        """Prepares an op that no run has taken for the closed form."""
        if (call := call_of(node)) is None:
            return  # the input
        op, given = call
        if (slope := activation_slope(node)) is not None:
            options = slope, is_in_place(node), self.effects.overwritten_later(node)
            self.replace(node, calls.rectified, operand(node), self.unit, *options)
            self.graph.erase_node(node)
        elif op.saturates:
            bounds = bounds_of(call)
            self.replace(node, calls.clamped, operand(node), self.unit, op.name, bounds)
            self.graph.erase_node(node)
        elif op.name == "addmm":
            term, _ = self.homogeneous_terms(node, (given["input"], given["mat1"]))
            set_arguments(node, input=term)
        elif op.name == "amax":
            axes = given["dim"], given["keepdim"]
            self.replace(node, selecting_amax, operand(node), self.unit, *axes)
            self.graph.erase_node(node)
        elif op.kind is Kind.JOIN:
            set_arguments(node, tensors=self.homogeneous_terms(node, given["tensors"]))
        elif op.kind is Kind.SUM:
            first, second = self.homogeneous_terms(node, (given["input"], given["other"]))
            set_arguments(node, input=first, other=second)
        elif (bias := given.get("bias")) is not None:
            set_arguments(node, bias=None)
            later_axes = 0 if op.name == "linear" else example(node).ndim - 2
            self.replace(node, calls.biased, node, self.unit, bias, later_axes)

    def homogeneous_terms(self, node: Node, terms: Sequence[Any]) -> list[Node]:
        partner = next(term for term in terms if term in self.region)
        return [
            term
            if term in self.region
            else self.call(node, constant_term, term, partner, self.unit)
            for term in terms
        ]

    def scaled(self, value: Node, gain: float, place: Node) -> Node:
        value = self.current(value)
        if gain == 1:
            return value
        is_constant = value.op == "placeholder" and not self.effects.is_written(value)
        if not (is_constant and self.effects.has_one_mode and (value, gain) in self.products):
            self.products[value, gain] = self.call(place, operator.mul, value, gain)
            self.products[value, gain].meta["example_value"] = example(value)
        return self.products[value, gain]

    def with_gain(
        self, value: Node, shape: Sequence[Any], link: Link, spare: list[Node]
    ) -> tuple[Node, float]:
        """The operand of this `shape` that `value` is a multiple of, and its whole gain."""
        value = self.current(value)
        origin, factor, between = origin_of(value, self.effects)
        in_one_mode = self.effects.modes.get(value) == self.effects.modes[link.nodes[0]]
        if in_one_mode and shape_of(origin) == list(shape):
            spare += between
            return origin, factor * link.gain
        return value, link.gain

    def operands_of(self, link: Link, place: Node, spare: list[Node]) -> tuple[list[Node], Gains]:
        gains = Gains()
        if link.g:
            operands = [self.current(link.v), self.scaled(link.g, link.gain, place)]
        else:
            v, gain = self.with_gain(link.v, shape_of(link.v), link, spare)
            if v.op == "placeholder":
                operands, gains = [v], Gains(gain)
            else:  # a step with a gain holds on to its weight for longer than autograd would
                operands = [self.scaled(v, gain, place)]
        if link.bias:
            shape = shape_of(link.bias)
            flat = [side for side in shape if side != 1] or [1]
            bias, gain = self.with_gain(link.bias, flat, link, spare)
            operands += [bias if example(bias).ndim == 1 else self.call(place, torch.flatten, bias)]
            gains = gains._replace(bias=gain)
        return operands, gains

    def fuse(self, run: Run) -> None:
        links, place, slope = run.links, run.last, run.source_slope
        norms = [node for link in links for node in link.replaced]
        spare = list(norms)
        operands = [self.operands_of(link, place, spare) for link in links]
        parameters = [each for own, _ in operands for each in own]
        for blur in filter(None, (link.blur for link in links)):
            parameters.append(self.current(blur.operands[1]))
            spare += blur.spare
        unit = self.unit if place in self.region else None
        source = operand(run.nodes()[0])  # as it is after the edits so far
        node = self.call(place.next, run_plan, None, source, parameters, unit, None)
        layers = [
            (v, k.options, k.covers, k.slope, bool(k.g), bool(k.bias), *k.connections(), *gains)
            for k, ((v, *_), gains) in zip(links, operands, strict=True)
        ]
        self.fused.append(FusedRun(node, links, slope, layers, self.take_results(links, node)))
        if run.activation:
            self.graph.erase_node(run.activation)
        for norm in dict.fromkeys(norms):
            self.put_off(norm)
        for each in sorted(set(spare), key=self.effects.order.__getitem__, reverse=True):
            if not each.users:
                self.graph.erase_node(each)

    def take_results(self, run: Sequence[Link], node: Node) -> dict[Node, tuple[int, bool]]:
        """Erases `run`'s nodes. Whatever else read a link's result now reads it from `node`."""
        order, place, after = self.effects.order, run[-1].last, node.next
        written = {
            link: any(map(self.effects.overwritten_later, [link.nodes[-1], *link.late_nodes]))
            for link in run
        }
        results: dict[Node, tuple[int, bool]] = {}
        for step, link in reversed(list(enumerate(run))):
            for late in reversed(link.late_nodes):
                (self.successors[late],) = late.all_input_nodes
                late.replace_all_uses_with(self.successors[late])
                self.graph.erase_node(late)
            for reshape in reversed(link.reshapes):
                if not reshape.users and link is not run[-1]:
                    self.graph.erase_node(reshape)
                elif order[reshape] < order[place]:
                    after.prepend(reshape)
                    after = reshape
            if (old := link.nodes[-1]).users or link is run[-1]:
                after = self.succeed(old, self.call(after, operator.getitem, node, None))
                results = {after: (step, written[link]), **results}
            for each in reversed([*(link.blur.nodes if link.blur else ()), *link.nodes]):
                self.graph.erase_node(each)
        for index, result in enumerate(results):
            result.update_arg(1, index)
        return results

    def put_off(self, norm: Node) -> None:
        """The old weight norm's hook stores the weight, so the graph would still compute it."""
        output, given = self.graph.output_node(), arguments_of(norm, _torch.WEIGHT_NORM)
        if given and list(norm.users) == [output]:
            operands = given["v"], given["g"]
            if all(n.op == "placeholder" and not self.effects.is_written(n) for n in operands):
                output.replace_input_with(norm, self.call(output, lazy_weight, *operands))

    def plan(self, fused: FusedRun, planar: set[Node], from_outside: bool) -> Node:
        outputs = list[tuple[Any, ...]]()
        for node, (step, written) in fused.results.items():
            is_planar = node in planar or example(node).ndim < 3
            any_format = counts_as_planar(node) and not is_planar
            outputs.append((step, fused.links[step].ndim, is_planar, written, any_format))
        outputs[-1] += (self.hand_on_sums(fused),)
        layers = fused.layers
        if not all(has_fixed_shapes(v, options) for v, options, *_ in layers):
            return self.call(
                fused.node, calls.planned, layers, outputs, from_outside, fused.source_slope
            )
        examples = list[Any](map_arg(layers, example))
        return self.constant(
            fused.node, calls.planned(examples, outputs, from_outside, fused.source_slope)
        )

    def constant(self, place: Node, value: object, role: str = "") -> Node:
        setattr(self.root, name := f"dudley_fast_{role}{place.name}", value)
        with self.graph.inserting_before(place):
            return self.graph.create_node("get_attr", name)

    def fuse_piece(self, piece: Piece) -> Node:
        """Its call still lacks its result's format."""
        last, operands = piece.nodes[-1], list[Any](map_arg(piece.operands, self.current))
        node = self.replace(last, piece.function, self.constant(last, piece.step), *operands)
        for each in *reversed(piece.nodes), *piece.spare:
            if not each.users:
                self.graph.erase_node(each)
        return node

    def fuse_trunk(self, trunk: Trunk) -> None:
        first, last = trunk.nodes[0], trunk.nodes[-1]
        parameters, statistics = [block.weight for block in trunk.blocks], list[Node]()
        for _, weight, vectors, increment in trunk.blocks[:-1]:
            # The kernels always count, so they get a spare where the graph keeps the real counter.
            counter = operand(increment) if increment else self.call(last, spare_counter, weight)
            parameters += vectors[:2]
            statistics += *vectors[2:], counter
        steps = self.constant(last, tuple(block.step for block in trunk.blocks))
        parameters, planar = list(map(self.current, parameters)), eager_planar(last) is not False
        self.replace(last, run_trunk, steps, operand(first), parameters, statistics, planar)
        increments = [block.increment for block in trunk.blocks if block.increment]
        for node in reversed([*increments, *trunk.nodes]):
            self.graph.erase_node(node)


def spare_counter(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty((), dtype=torch.int64)

"""A captured graph, rewritten onto the fused ops."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node, map_arg

from ...autograd.linearised import constant_term, selecting_amax
from ...specs import Layer
from ..request import Finding, LayerReport, fused_report, listener, wants_closed_form
from ..upsampling import trunk_report
from . import calls
from .closed_form import ClosedForm
from .effects import Effects
from .fusion import Link, as_link, find_runs
from .layouts import eager_planar, settle_layouts
from .linearity import bounds_of
from .nodes import (
    activation_slope,
    arguments_of,
    call_of,
    example,
    is_in_place,
    module_path,
    operand,
    set_arguments,
)
from .ops import Kind
from .regions import Region, find_region
from .trunks import Trunk, find_trunks, run_trunk

CLOSED_FORM_HOLDS = "every op up to the scores is piecewise linear and keeps the samples apart"


def refuse_the_opaque(captured: GraphModule, inputs: Sequence[Any]) -> None:
    for node in captured.graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            # Once traced, a Function has lost its second order, and a checkpoint its random state.
            raise NotImplementedError(
                f"it calls a custom Function, a checkpoint or the like ({node.target.name()})"
            )
    for value in inputs:
        if isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter):
            raise NotImplementedError(f"it takes a {type(value).__name__}")


class Program:
    """Takes the graph's inputs and returns its outputs, with ordinary autograd behind them."""

    def __init__(self, captured: GraphModule, inputs: Sequence[Any]) -> None:
        refuse_the_opaque(captured, inputs)
        self.graph = graph = copy.deepcopy(captured.graph)
        self.effects = effects = Effects(graph)
        self.input_learns = any(type(each) is Tensor and each.requires_grad for each in inputs)
        region = find_region(graph, effects, inputs)
        self.varying = region.nodes if isinstance(region, Region) else frozenset()
        runs = find_runs(graph, effects, self.varying)
        trunks = find_trunks(graph, effects)
        self.fuses = bool(runs or trunks)
        # `explain` captures afresh.
        reports = [] if listener() is None else self.reports(runs, trunks)
        reason = region if isinstance(region, str) else CLOSED_FORM_HOLDS
        self.finding = Finding(reports, isinstance(region, Region), reason)
        with graph.inserting_before():
            self.unit = graph.placeholder("dudley_fast_unit")

        self.successors: dict[Node, Node] = {}
        in_runs = {node for run in runs for link in run for node in link.nodes}
        for node in list(graph.nodes):
            if node in self.varying and node not in in_runs:
                self.make_homogeneous(node)
        for run in runs:
            self.fuse(run)
        for trunk in trunks:
            self.fuse_trunk(trunk)
        settle_layouts(graph, effects)
        self.forward = GraphModule(captured, graph).forward
        self.closed_form = None
        if isinstance(region, Region):
            scores = self.successors.get(region.scores, region.scores)
            self.closed_form = ClosedForm(captured, graph, region._replace(scores=scores))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self.closed_form and wants_closed_form():
            return self.closed_form(*inputs)
        return tuple(self.forward(None, *inputs))

    def reports(self, runs: Sequence[Sequence[Link]], trunks: Sequence[Trunk]) -> list[LayerReport]:
        links = {link.nodes[0]: link for run in runs for link in run}
        blocks = {n: b for t in trunks for n, b in zip(t.nodes[::3], t.blocks, strict=True)}
        reports = []
        for node in self.graph.nodes:
            call, path = call_of(node), module_path(node)
            if link := links.get(node):
                examples: Any = map_arg((*link.operands(), link.options), example)
                v, g, bias, options = examples
                layer = Layer(calls.geometry_of(v, options), link.slope, v, g, bias)
                reports.append(fused_report(path, layer, example(node).dtype, link.gain))
            elif node in blocks:
                weight, (stride, padding, _, groups, dilation), _, slope = blocks[node]
                shape = calls.geometry_of(example(weight), (stride, padding, dilation, groups))
                layer = Layer(shape, slope, example(weight))
                reports.append(trunk_report(path, layer, example(node).dtype))
            elif call and (call.op.kind in (Kind.CONV, Kind.MATRIX) or call.op.name.endswith("mm")):
                reports.append(LayerReport(path, call.op.name, str(as_link(node, self.effects))))
        return reports

    def call(self, place: Node, function: Callable[..., Any], *arguments: Any) -> Node:
        with self.graph.inserting_before(place):
            return self.graph.call_function(function, arguments)

    def replace(self, old: Node, function: Callable[..., Any], *arguments: Any) -> Node:
        new = self.call(old.next, function, *arguments)
        new.meta, self.successors[old] = old.meta, new
        if old in self.varying:
            self.varying |= {new}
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
        partner = next(term for term in terms if term in self.varying)
        return [
            term
            if term in self.varying
            else self.call(node, constant_term, term, partner, self.unit)
            for term in terms
        ]

    def fuse(self, run: Sequence[Link]) -> None:
        head, tail = run[0].nodes[0], run[-1].nodes[-1]
        spare = [node for link in run for node in link.replaced]

        def scaled(value: Node | None, gain: float) -> Node | None:
            value = value and self.successors.get(value, value)  # it may be another run's result
            if value is None or gain == 1:
                return value
            product = arguments_of(value, "mul")
            if (
                product
                and not (is_in_place(value) or self.effects.is_tangled(value))
                and isinstance(factor := product["other"], float)
            ):
                # An equalised learning rate: one pass over the weight serves both factors.
                spare.append(value)
                return self.call(value, operator.mul, product["input"], factor * gain)
            return self.call(tail, operator.mul, value, gain)

        links = [
            (
                scaled(link.v, 1 if link.g else link.gain),
                scaled(link.g, link.gain),
                scaled(link.bias, link.gain),
                link.options,
                link.slope,
            )
            for link in run
        ]
        unit = self.unit if head in self.varying else None
        escapes = self.effects.overwritten_later(tail)
        self.replace(
            tail, calls.fused, operand(head), unit, links, False, escapes, self.input_learns
        )
        for node in reversed([*dict.fromkeys(spare), *(n for link in run for n in link.nodes)]):
            if not node.users:
                self.graph.erase_node(node)

    def fuse_trunk(self, trunk: Trunk) -> None:
        first, last = trunk.nodes[0], trunk.nodes[-1]
        blocks = map_arg(trunk.blocks, lambda node: self.successors.get(node, node))
        self.replace(last, run_trunk, operand(first), blocks, eager_planar(last) is not False)
        for node in reversed(trunk.nodes):
            self.graph.erase_node(node)

"""Carries a bound through a captured graph: constants multiply along it and add across branches."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg

from .. import _torch, reference
from ..capture.graph.effects import Effects
from ..capture.graph.nodes import (
    Call,
    arguments_among,
    call_of,
    description,
    is_in_place,
    module_path,
    nodes_in,
    op_name,
    operand,
    storages,
    value_inputs,
)
from ..capture.graph.ops import Kind
from .rules import NoKnownBound, constant_of, floor_of, largest, smallest

NOISE_PROOF = (Kind.SUM, Kind.JOIN, Kind.EXTREME)


class LayerBound(NamedTuple):
    name: str
    op: str
    constant: float | None  # the op's own; None where it joins branches
    so_far: float  # from the input to here


class Draws(_torch.DispatchMode):
    """Notices an op that draws random numbers, whatever function it hides in."""

    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in op.tags
        return op(*args, **kwargs or {})


def with_true_derivatives(graph: Graph) -> Graph:
    """A copy in which nothing hides a path from autograd, and so from the search."""
    graph = copy.deepcopy(graph)
    for node in list(graph.nodes):
        if op_name(node) == "detach":
            node.replace_all_uses_with(operand(node))
        if op_name(node) == "detach" or node.target is _torch.set_grad_enabled:
            graph.erase_node(node)
    return graph


class Propagation(Interpreter):
    """Runs the graph, which yields the weights and shapes that the rules need."""

    def __init__(self, captured: GraphModule, inputs: Sequence[Any], x: Tensor) -> None:
        graph = with_true_derivatives(captured.graph)
        self.effects = Effects(graph)
        super().__init__(GraphModule(captured, graph), garbage_collect_values=False)
        self.extra_traceback = False
        placeholders = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        self.bounds = {node: 1.0 for node, value in placeholders if value is x}
        self.floors: dict[Node, float] = {}
        self.draws: dict[Node, Node] = {}  # for each random value, an op that it was drawn by
        self.layers: list[LayerBound] = []

    def value_of(self, arguments: Any) -> Any:
        return map_arg(arguments, self.env.__getitem__)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _torch.weight_norm and args[2:] in ((), (0,)):
            return reference.weight_norm(*args[:2])  # finite for a zero filter, as when fused
        return super().call_function(target, args, kwargs)

    def run_node(self, n: Node) -> Any:
        if n.op == "output":
            return super().run_node(n)
        if self.bounds.keys().isdisjoint(value_inputs(n)):
            return self.run_constant(n)
        if (call := call_of(n)) is None:
            raise NoKnownBound(n)
        if self.effects.has_hidden_writes(n):
            raise NoKnownBound(n, "shares memory that is written in place")
        # Added noise has the same bound at every draw. A random factor or weight does not.
        noise = {"input", "other", "tensors"} if call.op.kind in NOISE_PROOF else set()
        if random := arguments_among(call, self.draws) - noise:
            draw = self.draw_behind(nodes_in([call.given[name] for name in random]))
            raise NoKnownBound(n, f"depends on the random values of {description(draw)}")

        # The rules need an operand as it was before a write.
        y = self.run_on(n, self.env[operand(n)].clone()) if is_in_place(n) else super().run_node(n)
        if any(
            value.dtype not in (torch.float32, torch.float64) for value in _torch.tree_leaves(y)
        ):
            raise NoKnownBound(n, "has no known Lipschitz bound outside float32 and float64")
        constant, self.bounds[n] = self.bound_after(n, call, y)
        if not math.isfinite(self.bounds[n]):
            raise NoKnownBound(n, "has weights or a bound that are not finite")
        name = "conv + activation" if call.op.name == "layer" else call.op.name
        self.layers.append(LayerBound(module_path(n), name, constant, self.bounds[n]))
        return y

    def run_constant(self, node: Node) -> Any:
        with Draws() as draws:
            value = super().run_node(node)
        # Dynamo passes in what Python's own generators draw.
        is_drawn = draws.seen or (node.op == "placeholder" and node.name.startswith("random_value"))
        if draw := node if is_drawn else self.draw_behind(value_inputs(node)):
            # What it writes to is random from here on, through any view.
            written = self.effects.writes.get(node, set())
            for each in (node, *(other for other in self.env if storages(other) & written)):
                self.draws[each] = draw
        return value

    def draw_behind(self, nodes: Sequence[Node]) -> Any:
        return next((self.draws[node] for node in nodes if node in self.draws), None)

    def run_on(self, node: Node, x: Tensor) -> Any:
        """`node`'s op, with `x` as its operand."""
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda each: x if each is operand(node) else self.env[each]
        )
        return getattr(self, node.op)(node.target, args, kwargs)

    def bound_after(self, node: Node, call: Call, y: Any) -> tuple[float | None, float]:
        (op, given), varying = call, arguments_among(call, self.bounds)
        if op.kind is Kind.JOIN and varying == {"tensors"}:
            return None, math.hypot(*(self.bounds.get(part, 0) for part in given["tensors"]))
        if op.kind in (Kind.SUM, Kind.PRODUCT, Kind.EXTREME) and varying <= {"input", "other"}:
            return self.arithmetic(node, call, y)
        if varying != {"input"}:
            raise NoKnownBound(node)
        x = given["input"]
        if not isinstance(self.env[x], Tensor):
            return 1.0, self.bounds[x]  # a piece of a split
        values, floor = Call(op, self.value_of(given)), self.floors.get(x, -math.inf)
        constant = constant_of(node, values, y, partial(self.run_on, node), floor)
        self.floors[node] = floor_of(values, floor)
        return constant, constant * self.bounds[x]

    def arithmetic(self, node: Node, call: Call, y: Tensor) -> tuple[float | None, float]:
        (op, given), terms = call, (call.given["input"], call.given["other"])
        # Broadcasting repeats each change.
        a, b = (
            self.bounds[term] * math.sqrt(y.numel() / max(1, self.env[term].numel()))
            if term in self.bounds
            else 0
            for term in terms
        )
        fixed = [self.value_of(term) for term in terms if term not in self.bounds]
        if op.kind is Kind.EXTREME:
            return None, math.hypot(a, b)
        if op.kind is Kind.SUM:
            alpha = self.value_of(given["alpha"])
            if op.name == "add" and alpha == 1 and fixed and not self.draw_behind(terms):
                floor = max(self.floors.get(term, -math.inf) for term in terms)
                self.floors[node] = floor + smallest(fixed[0])
            return None, a + largest(alpha) * b
        if not fixed or (op.name == "div" and terms[1] in self.bounds):
            raise NoKnownBound(node, "of a varying value by another has no Lipschitz bound")
        factor = torch.as_tensor(fixed[0], dtype=torch.float64)
        constant = largest(factor if op.name == "mul" else 1 / factor)
        return constant, constant * (a + b)

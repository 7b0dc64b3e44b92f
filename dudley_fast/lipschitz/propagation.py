"""Carries a bound through a captured graph: constants multiply along it and add across branches."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node, map_arg

from .. import reference
from ..convert.graph.effects import Effects
from ..convert.graph.nodes import argument, module_path, op_name, operand, value_inputs
from .rules import NoKnownBound, constant_of, floor_of, largest


class LayerBound(NamedTuple):
    name: str
    op: str
    constant: float | None  # the op's own; None where it joins branches
    so_far: float  # from the input to here


class Propagation(Interpreter):
    """Runs the graph, which yields the weights and shapes that the rules need."""

    def __init__(self, captured: GraphModule, inputs: Sequence[Any], x: Tensor) -> None:
        graph = copy.deepcopy(captured.graph)
        self.effects = Effects(graph)
        super().__init__(GraphModule(captured, graph), garbage_collect_values=False)
        self.extra_traceback = False
        placeholders = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        self.bounds = {node: 1.0 for node, value in placeholders if value is x}
        self.floors: dict[Node, float] = {}
        self.layers: list[LayerBound] = []

    def value_of(self, arguments: Any) -> Any:
        return map_arg(arguments, self.env.__getitem__)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch._weight_norm and args[2:] in ((), (0,)):
            return reference.weight_norm(*args[:2])  # finite for a zero filter, as when fused
        return super().call_function(target, args, kwargs)

    def run_node(self, n: Node) -> Any:
        varying = [each for each in value_inputs(n) if each in self.bounds]
        if n.op == "output" or not varying:
            return super().run_node(n)
        if self.effects.is_tangled(n) and op_name(n):
            raise NoKnownBound(n, "shares memory that is written in place")
        if op_name(n) is None:
            raise NoKnownBound(n)
        y = super().run_node(n)
        constant, self.bounds[n] = self.through(n, varying, y)
        if not math.isfinite(self.bounds[n]):
            raise NoKnownBound(n, "has weights or a bound that are not finite")
        name = "conv + activation" if op_name(n) == "layer" else op_name(n) or ""
        self.layers.append(LayerBound(module_path(n), name, constant, self.bounds[n]))
        return y

    def through(self, node: Node, varying: Sequence[Node], y: Any) -> tuple[float | None, float]:
        name, first = op_name(node), varying[0]
        if name in ("cat", "stack"):
            parts = argument(node, 0, "tensors")
            return None, math.hypot(*(self.bounds.get(part, 0) for part in parts))
        if name in ("add", "sub", "mul", "div", "maximum", "minimum"):
            return self.arithmetic(node, y)
        others = [each for each in (*node.args[1:], *node.kwargs.values()) if each is first]
        if len(varying) > 1 or operand(node) is not first or (node.args and others):
            raise NoKnownBound(node)
        if not isinstance(self.env[first], Tensor):
            return 1.0, self.bounds[first]  # a piece of a split

        def rerun(x: Tensor) -> Any:
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda n: x if n is first else self.env[n]
            )
            return getattr(self, node.op)(node.target, args, kwargs)

        floor = self.floors.get(first, -math.inf)
        constant = constant_of(node, self.value_of, y, rerun, floor)
        self.floors[node] = floor_of(node, self.value_of, floor)
        return constant, constant * self.bounds[first]

    def arithmetic(self, node: Node, y: Tensor) -> tuple[float | None, float]:
        name, terms = op_name(node), (operand(node), argument(node, 1, "other"))
        # Broadcasting repeats each change.
        a, b = (
            self.bounds[term] * math.sqrt(y.numel() / self.env[term].numel())
            if term in self.bounds
            else 0
            for term in terms
        )
        fixed = [self.value_of(term) for term in terms if term not in self.bounds]
        if name in ("maximum", "minimum"):
            return None, math.hypot(a, b)
        if name in ("add", "sub"):
            if name == "add" and fixed and not node.kwargs:
                floor = max(self.floors.get(term, -math.inf) for term in terms)
                self.floors[node] = floor + float(torch.as_tensor(fixed[0]).min())
            return None, a + largest(self.value_of(node.kwargs.get("alpha", 1))) * b
        if (
            not fixed
            or node.kwargs.get("rounding_mode")
            or (name == "div" and terms[1] in self.bounds)
        ):
            raise NoKnownBound(node, "of a varying value by another has no Lipschitz bound")
        factor = torch.as_tensor(fixed[0], dtype=torch.float64)
        constant = largest(factor if name == "mul" else 1 / factor)
        return constant, constant * (a + b)

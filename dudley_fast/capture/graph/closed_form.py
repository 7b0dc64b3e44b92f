"""Runs a rewritten graph with its region in closed form: up to the scores, and then the rest."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph

from ...autograd.linearised import linearised_call, selected
from ...autograd.repeated import with_repeated_backward
from ..pacing import may_change_course
from .nodes import nodes_in
from .regions import Region, dependents, leading_to
from .subgraphs import as_function, read_from_outside


class ClosedForm:
    """`graph`'s first input is the unit of `linearised.py`."""

    def __init__(self, root: nn.Module, graph: Graph, region: Region) -> None:
        source, scores, _, self.ends_in_relu = region
        unit, *inputs = graph.find_nodes(op="placeholder")
        body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        cut = body.index(scores) + 1
        front, rest = dict.fromkeys(body[:cut]), dict.fromkeys(body[cut:])
        outputs: Any = graph.output_node().args[0]
        handed_on = [n for n in read_from_outside(rest, outputs) if n in front and n is not scores]

        varying = leading_to(nodes_in(outputs), set(dependents(source))) - {source}
        features = [node for node in handed_on if node in varying]
        needed = leading_to(features, varying)
        repeated = dict.fromkeys(node for node in front if node in needed)
        operands = [node for node in read_from_outside(repeated) if node is not unit]
        others = [n for n in dict.fromkeys(handed_on + operands) if n in front and n not in varying]

        known = [*inputs, scores, *features, *others]
        self.front = as_function(root, [unit, *inputs], front, known[len(inputs) :])
        self.again = as_function(root, [unit, *operands], repeated, features)
        self.rest = as_function(root, [unit, *known], rest, outputs)
        self.source, self.operands = inputs.index(source), [known.index(n) for n in operands]
        self.features = slice(1, 1 + len(features))
        self.has_features = bool(features)
        self.features_got_gradients = self.is_given_up = False

    def serves(self, inputs: Sequence[Any]) -> bool:
        """Features that get a gradient are computed again, so the general path is then faster."""
        if self.features_got_gradients and may_change_course():
            self.is_given_up = True
        return inputs[self.source].requires_grad and not self.is_given_up

    def features_again(self, *operands: Any) -> Sequence[Tensor]:
        self.features_got_gradients = True
        return self.again(None, *operands)

    def front_without_features(self, unit: Tensor, *inputs: Any) -> list[Any]:
        values = list(self.front(unit, *inputs))
        values[self.features] = [feature.detach() for feature in values[self.features]]
        return values

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        values = list(linearised_call(self.front_without_features, inputs, self.source))
        if self.ends_in_relu:
            values[0] = selected(values[0])
        if features := values[self.features]:
            known = *inputs, *values
            values[self.features] = with_repeated_backward(
                features, self.features_again, [known[k] for k in self.operands]
            )
        return self.rest(None, *inputs, *values)

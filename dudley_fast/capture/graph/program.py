"""A graph, rewritten onto the fused ops. Dynamo captured it, or `written/` wrote it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from ... import _torch
from ..request import Finding, findings_so_far, wants_closed_form
from .chains import find_chain
from .closed_form import ClosedForm
from .demodulation import find_demodulations
from .effects import Effects
from .modulation import find_modulations
from .norms import find_norms
from .per_sample import share_convs
from .regions import Region, find_region
from .reports import Products
from .resampling import find_resamplings
from .rewriting import Rewriter
from .runs import RunFinder
from .sharing import prepare_together, share_weights
from .slow_ops import replace_slow_ops
from .tidying import skip_round_trips, tidy
from .trunks import find_trunks

CLOSED_FORM_HOLDS = "every op up to the scores is piecewise linear and keeps the samples apart"
UNTIL_FEATURES_LEARN = ", for as long as no returned feature gets a gradient"


def refuse_the_opaque(graph: Graph, inputs: Sequence[Any]) -> None:
    for node in graph.nodes:
        if isinstance(node.target, _torch.HigherOrderOperator):
            # Once traced, a Function has lost its second order, and a checkpoint its random state.
            raise NotImplementedError(
                f"it calls a custom Function, a checkpoint or the like ({node.target.name()})"
            )
    for value in inputs:
        if isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter):
            raise NotImplementedError(f"it takes a {type(value).__name__}")


class Program:
    """Takes the graph's inputs and returns its outputs, with ordinary autograd behind them.

    `root` holds the graph's constants. `returned` is the output that the call returns as it is, if
    any. `device` is for examples that have none.
    """

    def __init__(
        self,
        root: nn.Module,
        graph: Graph,
        inputs: Sequence[Any],
        returned: int | None,
        device: torch.device | None = None,
    ) -> None:
        refuse_the_opaque(graph, inputs)
        graph = copy.deepcopy(graph)
        tidy(graph)
        if share_convs(graph, effects := Effects(graph)):
            effects = Effects(graph)
        skip_round_trips(graph, effects)
        region = find_region(graph, effects, inputs)
        inside = region.nodes if isinstance(region, Region) else frozenset()
        trunks = find_trunks(graph, effects)
        free = [node for node in graph.nodes if not any(node in trunk.nodes for trunk in trunks)]
        pieces = find_resamplings(free, effects, inside) + find_modulations(free, effects, inside)
        norms = find_norms(free, effects, inside)
        pieces += [norm.piece for norm in norms] + find_demodulations(free, effects, inside)
        free = [node for node in free if not any(node in piece.nodes for piece in pieces)]
        runs = RunFinder(free, pieces, effects, inside).runs
        products = Products(graph, runs, trunks, pieces, norms)
        counts, fused = products.multiply_adds()
        self.fuses, self.multiply_adds = bool(runs or trunks or pieces), (fused, sum(counts))
        # `explain` captures afresh.
        rows = [] if findings_so_far() is None else products.rows(effects, device)

        rewriter = Rewriter(root, graph, effects, inside)
        input_learns = any(type(each) is Tensor and each.requires_grad for each in inputs)
        in_runs = [link.blur for run in runs for link in run.links]
        apart = [piece for piece in pieces if piece not in in_runs]
        rewriter.rewrite(runs, trunks, apart, input_learns)
        share_weights(rewriter)
        prepare_together(rewriter)
        self.chain = find_chain(root, graph, effects, returned)
        replace_slow_ops(graph, effects)
        self.forward = GraphModule(root, graph).forward
        self.closed_form = None
        if isinstance(region, Region):
            scores = rewriter.current(region.scores)
            self.closed_form = ClosedForm(root, graph, region._replace(scores=scores))
            reason = CLOSED_FORM_HOLDS + UNTIL_FEATURES_LEARN * self.closed_form.has_features
        else:
            reason = region
        self.finding = Finding(rows, self.closed_form is not None, reason, (), counts)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        closed_form = self.closed_form
        if closed_form and wants_closed_form() and closed_form.serves(inputs):
            return closed_form(*inputs)
        outputs: Sequence[Any] = self.forward(None, *inputs)
        return outputs

"""Spares a rewritten graph's runs the preparing of their weights."""

import operator
from typing import Any

from ...dispatch import SharedWeights, prepare_all
from .nodes import nodes_in
from .rewriting import FusedRun, Rewriter

PLAN, PARAMETERS, UNIT, WEIGHTS = 0, 2, 3, 4  # among the arguments of `run_plan`


def share_weights(rewriter: Rewriter) -> None:
    """As where `forward` runs one critic on real and on fake."""
    effects = rewriter.effects

    def identity(fused: FusedRun) -> tuple[Any, ...]:
        return fused.node.args[PARAMETERS], fused.layers, effects.modes[fused.links[0].nodes[0]]

    for fused in rewriter.fused:
        first = next(each for each in rewriter.fused if identity(each) == identity(fused)).node
        if first is fused.node or any(map(effects.is_written, nodes_in(first.args[PARAMETERS]))):
            continue
        if first.args[WEIGHTS] is None:
            first.update_arg(WEIGHTS, rewriter.call(first, SharedWeights))
        fused.node.update_arg(WEIGHTS, first.args[WEIGHTS])


def prepare_together(rewriter: Rewriter) -> None:
    """One launch for all that are known up front."""

    def is_known(run: Any) -> bool:
        is_plain = run.args[PLAN].op == "get_attr" and run.args[UNIT] is run.args[WEIGHTS] is None
        return is_plain and all(
            each.op == "placeholder" and not rewriter.effects.is_written(each)
            for each in run.args[PARAMETERS]
        )

    runs: list[Any] = [fused.node for fused in rewriter.fused if is_known(fused.node)]
    if len(runs) < 2 or not rewriter.effects.has_one_mode:
        return
    first = next(node for node in rewriter.graph.nodes if node in runs)
    plans = tuple(getattr(rewriter.root, run.args[PLAN].target) for run in runs)
    parameters = [each for run in runs for each in run.args[PARAMETERS]]
    constant = rewriter.constant(first, plans, "all_")
    prepared = rewriter.call(first, prepare_all, constant, parameters)
    for k, run in enumerate(runs):
        run.update_arg(WEIGHTS, rewriter.call(run, operator.getitem, prepared, k))

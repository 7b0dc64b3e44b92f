"""A graph that is one run, from its input to one score a sample, can leave that run to its caller.

`loss/r1.py` then takes the scores and R1 in one Function, and for real and fake together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, Node, map_arg

from ...dispatch import run_plan
from ...plan.plans import Plan
from .effects import Effects
from .nodes import call_of, example, is_reshape_of, nodes_in, operand
from .ops import Kind
from .subgraphs import ancestors, as_function


class Chain(NamedTuple):
    """A call whose layers have yet to run. All else that it does has been done."""

    form: "ChainForm"
    parameters: Sequence[Tensor]
    origins: Sequence[Any]  # what `form.recipe` made the parameters from
    takes_any_batch: bool  # another input of its kind needs no call of its own

    def has_the_layers_of(self, other: "Chain") -> bool:
        ours, theirs = self.form, other.form
        return (
            ours.recipe is not None
            and (ours.recipe, ours.plan.steps) == (theirs.recipe, theirs.plan.steps)
            and (ours.sample_shape, ours.plan.slopes) == (theirs.sample_shape, theirs.plan.slopes)
            and list(map(id, self.origins)) == list(map(id, other.origins))
        )


class ChainForm:
    """What all the calls of one such graph have in common."""

    def __init__(
        self, root: nn.Module, path: Sequence[Node], run: Node, effects: Effects, place: int
    ) -> None:
        plan, x, parameters, *_ = list[Any](run.args)
        unit, *inputs = run.graph.find_nodes(op="placeholder")
        self.plan: Plan = getattr(root, plan.target)
        self.source, self.place = inputs.index(path[0]), place
        self.sample_shape = None if x is path[0] else tuple(example(x).shape[1:])
        shape = [1 if is_one(side) else -1 for side in example(path[-1]).shape]
        is_as_made = len(shape) == self.plan.outputs[0].ndim and -1 not in shape[1:]
        self.scores_shape = None if is_as_made else shape

        body = [n for n in run.graph.nodes if n.op not in ("placeholder", "output")]
        needed = ancestors(parameters)
        steps = [node for node in run.graph.nodes if node in needed]
        origins = [node for node in steps if node.op == "placeholder"]
        self.recipe = None if any(map(effects.is_written, inputs)) else recipe_of(steps, parameters)
        outputs: Any = run.graph.output_node().args[0]
        others = [None if each is path[-1] else each for each in outputs]
        rest = [node for node in body if node not in path and node is not plan]
        self.all_but_the_run = as_function(
            root, [unit, *inputs], rest, [parameters, origins, others]
        )

    def deferred(self, inputs: Sequence[Any], takes_any_batch: bool = False) -> list[Any]:
        """The graph's outputs, with a `Chain` in the scores' place."""
        parameters, origins, others = self.all_but_the_run(None, *inputs)
        outputs = list(others)
        outputs[self.place] = Chain(self, parameters, origins, takes_any_batch)
        return outputs


def is_one(side: Any) -> bool:
    return type(side) is int and side == 1


def recipe_of(steps: Sequence[Node], parameters: Sequence[Node]) -> list[Any] | None:
    """Equal for graphs that make equal parameters from the same inputs. None if they may differ."""
    names = {node: f"%{k}" for k, node in enumerate(steps)}
    recipe: list[Any] = [names[parameter] for parameter in parameters]
    for node in steps:
        if node.op != "placeholder":
            call = call_of(node)
            if call is None or call.op.kind in (Kind.DROPOUT, Kind.OTHER):
                return None
            recipe.append((node.target, map_arg((node.args, node.kwargs), names.__getitem__)))
    return recipe


def only_path(start: Node, run: Node) -> list[Node]:
    """From `start` on, for as long as each node has one reader, which is `run` or a reshape."""
    path = [start]
    while len(path[-1].users) == 1:
        (reader,) = path[-1].users
        if not (run in (reader, path[-1]) or is_reshape_of(reader, path[-1])):
            break
        path.append(reader)
    return path


def find_chain(
    root: nn.Module, graph: Graph, effects: Effects, returned: int | None
) -> ChainForm | None:
    """In a rewritten graph. `returned` is the output that the call returns as it is, if any."""
    runs = [node for node in graph.nodes if node.target is run_plan]
    outputs: Any = graph.output_node().args[0]
    if returned is None or len(runs) != 1:
        return None
    (run,) = runs
    plan, x, parameters, *_ = list[Any](run.args)
    source = x
    while source.op != "placeholder" and isinstance(operand(source), Node):
        source = operand(source)
    path, scores = only_path(source, run), outputs[returned]
    if (
        source.op != "placeholder"
        or plan.op != "get_attr"
        or run not in path
        or path[-1] is not scores
        or len(scores.users) > 1
        or nodes_in(outputs).count(scores) > 1
        or not set(path).isdisjoint(parameters)
        or not example(source).ndim
    ):
        return None
    batch, (rows, *sample) = str(example(source).shape[0]), example(x).shape
    is_fixed = x is source or all(type(side) is int for side in sample)
    if not (is_fixed and batch == str(rows) == str(example(scores).numel()) != "0"):
        return None
    # The caller runs the chain in its own mode, after all else.
    if {effects.modes[node] for node in path if node is not run} != {effects.modes[source]}:
        return None
    after = list(graph.nodes)[list(graph.nodes).index(run) :]
    if any(node in effects.writes for node in after):
        return None
    return ChainForm(root, path, run, effects, returned)

"""Joins a graph's links into runs, each of which one fused Function can compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ...plan.steps import SOURCE
from .effects import Effects
from .links import Link, absorbs, as_link, other_term
from .nodes import activation_slope, call_of, example, is_reshape_of, is_tensor, operand, shape_of


@dataclass(eq=False)
class Run:
    """It executes in the place of its `last` node."""

    links: list[Link]
    source: Node
    activation: Node | None = None  # of the source, before the first link

    @property
    def last(self) -> Node:
        return self.links[-1].last

    @property
    def source_slope(self) -> float | None:
        return activation_slope(self.activation) if self.activation else None

    @property
    def adds_its_source(self) -> bool:
        return any(link.residual == SOURCE for link in self.links)

    def nodes(self) -> list[Node]:
        """Those that it replaces."""
        own = [node for link in self.links for node in link.nodes + link.late_nodes]
        return [self.activation, *own] if self.activation else own


def as_images(node: Node) -> list[Any]:
    """Its shape as the kernels see it."""
    batch, channels, *sides = shape_of(node)
    return [batch, channels, *[1] * (2 - len(sides)), *sides]


class RunFinder:
    """`region` holds the closed form's nodes. No run reaches across its edge."""

    def __init__(self, nodes: Sequence[Node], effects: Effects, region: frozenset[Node]) -> None:
        self.effects, self.region = effects, region
        links = [link for node in nodes if isinstance(link := as_link(node, effects), Link)]
        self.runs = [Run([link], operand(link.nodes[0])) for link in links]
        for run in self.runs:
            self.complete(run)
        for run in self.runs:
            if run.source in nodes and not self.is_absorbed(run.source):
                self.take_activation(run)
        # Residual blocks come first: a run cannot add a value from behind one of its activations.
        for past_other_readers in (False, True):
            for run in list(self.runs):
                while run in self.runs and (
                    self.take_sum(run) or self.take_next(run, past_other_readers)
                ):
                    pass

    def is_absorbed(self, node: Node) -> bool:
        return any(node in link.nodes + link.late_nodes for run in self.runs for link in run.links)

    def tail_of(self, run: Run) -> Node:
        return max([run.last, *run.links[-1].reshapes], key=self.effects.order.__getitem__)

    def may_wait(self, run: Run, place: Node) -> bool:
        """Whether `run` may execute at `place`, which it is about to take in or already holds."""
        effects, first = self.effects, run.nodes()[0]
        own = {*run.nodes(), *(node for link in run.links for node in link.reshapes), place}
        readers = (user for node in own for user in node.users if user not in own)
        return (
            len({node in self.region for node in own}) == 1
            and not any(map(effects.has_hidden_writes, own))
            and all(effects.order[reader] > effects.order[place] for reader in readers)
            and all(own.isdisjoint(link.operands()) for link in run.links)
            and effects.can_delay(first, place, [run.source])
            and all(effects.can_delay(link.nodes[0], place, link.operands()) for link in run.links)
        )

    def complete(self, run: Run) -> None:
        """Gives the last link what it can absorb."""
        link, tail = run.links[-1], self.tail_of(run)
        while len(tail.users) == 1 and self.may_wait(run, reader := next(iter(tail.users))):
            if is_reshape_of(reader, tail):
                link.reshapes.append(reader)
            elif self.is_absorbed(reader) or not absorbs(link, tail, reader, self.region):
                break
            for other in self.runs:
                if other.activation is reader:
                    other.source, other.activation = reader, None
            tail = reader

    def take_activation(self, run: Run) -> None:
        node = run.source
        if activation_slope(node) is not None and len(node.users) == 1:
            longer = Run(run.links, operand(node), node)
            if self.may_wait(longer, run.last):
                run.source, run.activation = longer.source, node

    def take_sum(self, run: Run) -> bool:
        """That of the run's result and its source."""
        link, tail = run.links[-1], run.last
        is_open = link.slope is None and link.residual is None and not link.reshapes
        if not is_open or link.ndim == 5 or run.adds_its_source or len(tail.users) != 1:
            return False
        (node,) = tail.users
        call, terms = call_of(node), (node, tail, run.source)
        if not (
            call
            and call.op.name == "add"
            and other_term(call, tail) is run.source
            and is_tensor(node)
            and len({(*shape_of(term), example(term).dtype) for term in terms}) == 1
            and self.may_wait(run, node)
        ):
            return False
        link.nodes.append(node)
        link.residual = SOURCE
        self.complete(run)
        return True

    def take_next(self, run: Run, past_other_readers: bool) -> bool:
        """The first run that reads its result. Other readers get that as an output."""
        link, tail = run.links[-1], self.tail_of(run)
        following = next((each for each in self.runs if each.source is tail), None)
        # The frames are folded anew for each 3-D conv.
        if following is None or 5 in (link.ndim, following.links[0].ndim):
            return False
        is_read_elsewhere = not set(tail.users) <= set(following.nodes())
        if (len(tail.users) > 1 and not past_other_readers) or (
            following.activation and is_read_elsewhere
        ):
            return False
        needs_the_sum = following.activation or following.adds_its_source
        if needs_the_sum and (link.slope is not None or link.reshapes):
            return False
        made, taken = as_images(link.nodes[0]), as_images(tail)
        flattens = taken[0] == made[0] and example(following.links[0].v).ndim == 2
        if made != taken and not (flattens and all(type(side) is int for side in made[1:])):
            return False

        link.nodes += [following.activation] if following.activation else []
        joined = Run(run.links + following.links, run.source, run.activation)
        if not self.may_wait(joined, following.last):
            link.nodes = [node for node in link.nodes if node is not following.activation]
            return False
        if following.activation:
            link.slope = following.source_slope
        if made != taken:
            following.links[0].covers = tuple(made[1:])
        for each in following.links:
            if each.residual is not None:
                each.residual += len(run.links)  # which makes the source the last link so far
        run.links += following.links
        self.runs.remove(following)
        return True

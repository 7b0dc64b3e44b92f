"""Joins a graph's links into runs, each of which one fused Function can compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ...plan.steps import SOURCE
from .effects import Effects
from .links import Link, absorbs, as_link, other_term
from .nodes import (
    activation_slope,
    call_of,
    example,
    is_in_place,
    is_reshape_of,
    is_tensor,
    may_be_watched,
    operand,
    shape_of,
)
from .pieces import Piece, run_filter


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

    @property
    def has_a_shortcut_from_its_source(self) -> bool:
        return any(link.shortcut == SOURCE for link in self.links)

    def nodes(self) -> list[Node]:
        """Those that it replaces."""
        own = [node for link in self.links for node in link.own_nodes()]
        return [self.activation, *own] if self.activation else own


def as_images(node: Node) -> list[Any]:
    """Its shape as the kernels see it."""
    batch, channels, *sides = shape_of(node)
    if len(sides) == 3:
        are_fixed = type(sides[0]) is type(sides[1]) is int
        sides[:2] = [sides[0] * sides[1] if are_fixed else f"{sides[0]} * {sides[1]}"]
    return [batch, channels, *[1] * (2 - len(sides)), *sides]


class RunFinder:
    """`region` holds the closed form's nodes. No run reaches across its edge."""

    def __init__(
        self,
        nodes: Sequence[Node],
        pieces: Sequence[Piece],
        effects: Effects,
        region: frozenset[Node],
    ) -> None:
        self.effects, self.region = effects, region
        self.blurs = {piece.nodes[-1]: piece for piece in pieces if piece.function is run_filter}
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
                    self.take_sum(run)
                    or self.take_shortcut(run)
                    or self.take_next(run, past_other_readers)
                ):
                    pass

    def is_absorbed(self, node: Node) -> bool:
        return any(node in link.nodes + link.late_nodes for run in self.runs for link in run.links)

    def tail_of(self, run: Run) -> Node:
        return max([run.last, *run.links[-1].reshapes], key=self.effects.order.__getitem__)

    def may_wait(self, run: Run, place: Node) -> bool:
        """Whether `run` may execute at `place`, which it is about to take in or already holds."""
        effects, first = self.effects, min(run.nodes(), key=self.effects.order.__getitem__)
        own = {*run.nodes(), *(node for link in run.links for node in link.reshapes), place}
        readers = (user for node in own for user in node.users if user not in own)
        return (
            len({node in self.region for node in own}) == 1
            and not any(map(effects.has_hidden_writes, own))
            and all(effects.order[reader] > effects.order[place] for reader in readers)
            and all(own.isdisjoint(link.operands()) for link in run.links)
            and effects.can_delay(first, place, [run.source])
            and all(
                effects.can_delay(link.own_nodes()[0], place, link.operands()) for link in run.links
            )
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
        if (slope := activation_slope(node)) is None or len(node.users) != 1:
            return
        x = operand(node)
        # A run saves its source, which eager's ReLU does not.
        may_change = x.op == "placeholder" or self.effects.overwritten_later(x)
        if slope == 0 and may_change and not is_in_place(node):
            return
        if self.may_wait(Run(run.links, x, node), run.last):
            run.source, run.activation = x, node

    def sum_after(self, run: Run) -> tuple[Node, Node] | None:
        """One that alone reads the run's result, and its other term, of the same shape."""
        link, tail = run.links[-1], run.last
        if link.reshapes or len(tail.users) != 1:
            return None
        (node,) = tail.users
        other = (
            other_term(call, tail) if (call := call_of(node)) and call.op.name == "add" else None
        )
        if not (isinstance(other, Node) and is_tensor(node) and is_tensor(other)):
            return None
        forms = {(*shape_of(term), example(term).dtype) for term in (node, tail, other)}
        return (node, other) if len(forms) == 1 else None

    def take_sum(self, run: Run) -> bool:
        """That of the run's result and its source."""
        link, (node, other) = run.links[-1], self.sum_after(run) or (run.last, None)
        if other is not run.source or not link.takes_a_sum or run.adds_its_source:
            return False
        if not self.may_wait(run, node):
            return False
        link.nodes.append(node)
        link.residual = SOURCE
        self.complete(run)
        return True

    def blur_before(self, run: Run) -> Piece | None:
        """One that only the run's first conv reads."""
        is_direct = run.activation is None and len(run.source.users) == 1
        return self.blurs.get(run.source) if is_direct else None

    def origin_of(self, run: Run) -> Node:
        origin: Node = blur.operands[0] if (blur := self.blur_before(run)) else run.source
        return origin

    def take_shortcut(self, run: Run) -> bool:
        """A lone conv on the run's source, whose result is added to the run's."""
        node, other = self.sum_after(run) or (run.last, None)
        side = next((each for each in self.runs if each.last is other), None)
        if side is None or run.activation or side.activation or run.has_a_shortcut_from_its_source:
            return False
        link, *more = side.links
        if more or not (link.takes_a_sum and self.sum_after(side)):
            return False
        if self.origin_of(side) is not run.source:
            return False
        link.blur = self.blur_before(side)
        if not self.may_wait(Run([*run.links, link], run.source), node):
            link.blur = None
            return False
        link.nodes.append(node)
        link.shortcut, link.adds = SOURCE, run.links[-1]
        run.links.append(link)
        self.runs.remove(side)
        self.complete(run)
        return True

    def take_next(self, run: Run, past_other_readers: bool) -> bool:
        """The first run that reads its result. Other readers get that as an output."""
        link, tail = run.links[-1], self.tail_of(run)
        following = next((each for each in self.runs if self.origin_of(each) is tail), None)
        if following is None:
            return False
        # A plan counts the frames from its own input on.
        if following.links[0].ndim == 5 and (link.ndim != 5 or link.reshapes):
            return False
        is_read_elsewhere = not set(tail.users) <= set(following.nodes())
        if (len(tail.users) > 1 and not past_other_readers) or (
            following.activation and is_read_elsewhere
        ):
            return False
        blur, needs_the_sum = (
            self.blur_before(following),
            following.activation or following.adds_its_source,
        )
        if needs_the_sum and (link.slope is not None or link.reshapes):
            return False
        needs_that_tensor = blur or following.has_a_shortcut_from_its_source or may_be_watched(tail)
        if link.reshapes and needs_that_tensor:
            return False
        made, taken = as_images(link.nodes[0]), as_images(tail)
        flattens = taken[0] == made[0] and example(following.links[0].v).ndim == 2
        if made != taken and not (flattens and all(type(side) is int for side in made[1:])):
            return False

        link.nodes += [following.activation] if following.activation else []
        following.links[0].blur = blur
        joined = Run(run.links + following.links, run.source, run.activation)
        if not self.may_wait(joined, following.last):
            link.nodes = [node for node in link.nodes if node is not following.activation]
            following.links[0].blur = None
            return False
        if following.activation:
            link.slope = following.source_slope
        if made != taken:
            following.links[0].covers = tuple(made[1:])
        for each in following.links:
            # This makes the source the last link so far.
            each.residual = None if each.residual is None else each.residual + len(run.links)
            each.shortcut = None if each.shortcut is None else each.shortcut + len(run.links)
        run.links += following.links
        self.runs.remove(following)
        return True

"""What a graph does beside computing values: writes in place, and changes of mode."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from ... import _torch
from .nodes import call_of, example, is_in_place, operand, spelled_name, storages
from .ops import Kind

# In place, these return the tensor that they wrote to, and change nothing but its values.
PLAIN_WRITES = (Kind.POINTWISE, Kind.DROPOUT, Kind.SUM, Kind.PRODUCT)
# How Dynamo spells `.T` and `.mT`.
TRANSPOSES = (torch.ops.aten.numpy_T, torch.ops.aten.mT)


def written_by(node: Node) -> list[Node]:
    if not node.op.startswith("call") or node.target in TRANSPOSES:
        return []
    if spelled_name(node) is None:
        return node.all_input_nodes  # a stranger may write to anything
    targets = [node.kwargs.get("out"), operand(node) if is_in_place(node) else None]
    return [target for target in _torch.tree_leaves(targets) if storages(target)]


def updated_by(node: Node) -> set[int]:
    """The storages that an op changes on the side, as BatchNorm does its running statistics."""
    call = call_of(node)
    if call is None or not call.given.get(call.op.updates_if):
        return set()
    return set().union(*(storages(call.given[name]) for name in call.op.updates))


class Effects:
    """Also points each later reader of a plain write at the write, as if it had made a new value.

    A write is hidden where the graph's edges still do not tell all: it shows through another
    view, or in the caller's tensor.
    """

    def __init__(self, graph: Graph) -> None:
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.writes: dict[Node, set[int]] = {}
        self.written_unseen: set[int] = set()  # the storages of hidden writes
        # Whether autograd records, and how often something else, such as autocast, has changed.
        self.modes: dict[Node, tuple[bool, int]] = {}
        recording, changes = torch.is_grad_enabled(), 0
        holders: dict[int, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.target is _torch.set_grad_enabled:
                recording = bool(node.args[0])
            elif spelled_name(node) is None and example(node) is None:
                changes += 1
            self.modes[node] = recording, changes
            if updated := updated_by(node):
                self.writes[node] = updated
            for target in written_by(node):
                self.note_write(node, target, holders)
            for place in storages(node):
                holders[place].append(node)
        self.has_one_mode = len({self.modes[n] for n in graph.nodes if n.op != "output"}) <= 1

    def note_write(self, node: Node, target: Node, holders: dict[int, list[Node]]) -> None:
        def is_later(user: Node) -> bool:
            return self.order[user] > self.order[node]

        call = call_of(node)
        plain = call is not None and call.op.kind in PLAIN_WRITES
        if plain:
            target.replace_all_uses_with(node, is_later)
        for place in storages(target):
            self.writes.setdefault(node, set()).add(place)
            if not plain or any(
                not holder.op.startswith("call") or any(map(is_later, holder.users))
                for holder in holders[place]
            ):
                self.written_unseen.add(place)

    def has_hidden_writes(self, node: Node) -> bool:
        return bool(self.written_unseen & (storages(node) | self.writes.get(node, set())))

    def is_written(self, node: Node) -> bool:
        return any(storages(node) & written for written in self.writes.values())

    def can_delay(self, start: Node, end: Node, operands: Iterable[object]) -> bool:
        """Whether an op on `operands` gives at `end` what it gave at `start`."""
        places = set().union(*map(storages, operands))
        first, last = self.order[start], self.order[end]
        return self.modes[start] == self.modes[end] and not any(
            first < self.order[writer] <= last and places & written
            for writer, written in self.writes.items()
        )

    def overwritten_later(self, node: Node) -> bool:
        """Whether `node`'s value may change after it is made, here or in the caller's hands."""
        outputs = node.graph.output_node().all_input_nodes
        later = [w for writer, w in self.writes.items() if self.order[writer] > self.order[node]]
        return bool(storages(node) & set().union(*later, *map(storages, outputs)))

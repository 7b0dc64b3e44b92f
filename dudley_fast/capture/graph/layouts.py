"""Keeps values channels-last between fused runs. Whatever could tell gets eager's format."""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from ...autograd.linearised import constant_term
from ...dispatch import run_plan
from ...layout import is_channels_last, laid_out, looks_planar
from . import calls
from .effects import Effects
from .nodes import call_of, example, is_tensor, may_be_watched, op_name
from .pieces import PIECES


def eager_planar(node: Node) -> bool | None:
    """Eager's format for this value, or None if it has neither."""
    value = example(node)
    if value.ndim == 4 and not looks_planar(value):
        return False if is_channels_last(value) else None
    if value.ndim == 5 and not looks_planar(value):
        return False if value.is_contiguous(memory_format=torch.channels_last_3d) else None
    return True if value.is_contiguous() else None


def is_indifferent(node: Node, effects: Effects) -> bool:
    if node.target in (run_plan, *PIECES) or op_name(node) == "size":
        return True
    if not is_tensor(node) or effects.has_hidden_writes(node) or eager_planar(node) is None:
        return False
    if (call := call_of(node)) is None:
        return node.target in (calls.rectified, calls.clamped, constant_term)
    return call.op.any_format


def counts_as_planar(node: Node) -> bool:
    return example(node).ndim not in (4, 5) or looks_planar(example(node))


def settle_layouts(graph: Graph, effects: Effects, results: Collection[Node]) -> set[Node]:
    """Returns those of the runs' `results` that are to be stored planar."""
    stored_planar: set[Node] = set()
    loose: set[Node] = set()  # values that may not have eager's format
    for node in list(graph.nodes):
        if not is_tensor(node) or example(node).ndim < 3:
            continue
        particular = [user for user in node.users if not is_indifferent(user, effects)]
        particular = list(node.users) if may_be_watched(node) else particular
        planar = counts_as_planar(node)
        if node in results:
            if effects.has_hidden_writes(node) or len(particular) == len(node.users):
                stored_planar.update([node] * planar)
                continue
        elif loose.isdisjoint(node.all_input_nodes):
            continue
        loose.add(node)
        if particular:
            with graph.inserting_after(node):
                restored = graph.call_function(laid_out, (node, planar))
            for user in particular:
                user.replace_input_with(node, restored)
    return stored_planar

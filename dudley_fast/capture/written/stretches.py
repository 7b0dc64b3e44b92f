"""Runs a Sequential or a single layer by its written graphs."""

from typing import Any

from torch import Tensor, nn

from .. import coverage
from ..graph import Chain
from ..request import findings_so_far
from .reading import Reading, Stretch, reading_of


def inputs_of(stretch: Stretch, x: Tensor, modules: list[Any], tensors: list[Tensor]) -> list[Any]:
    """Also tells whoever is asking that the stretch runs."""
    for prepare, module, place in stretch.preparations:
        prepare(modules[module], tensors, place)
    if (findings := findings_so_far()) is not None:
        findings.append((modules[0], stretch.program.finding))
    if (tally := coverage.current.get()) is not None:
        tally.add(*(stretch.scale * count for count in stretch.program.multiply_adds))
    return [x, *tensors[stretch.tensors]]


def written_chain(critic: object, x: Tensor) -> Chain | None:
    """The call of a Sequential, accelerated or not, that is one run with one score a sample."""
    if not isinstance(critic, nn.Sequential) or (found := reading_of(critic)) is None:
        return None
    reading, modules, tensors = found
    stretch = reading.stretch(0, x, modules) if reading.is_bare else None
    if stretch is None or stretch.end < len(reading.leaves) or not stretch.program.chain:
        return None
    inputs = inputs_of(stretch, x, modules, tensors)
    chain: Chain = stretch.program.chain.deferred(inputs, not reading.computes_weights)[0]
    return chain


def run_without_capture(module: nn.Module, x: Any) -> Any:
    """None, with nothing run, where a capture could fuse more."""
    if (found := reading_of(module)) is None:
        return None
    reading, modules, tensors = found
    stretch = reading.stretch(0, x, modules)
    if stretch is not None and stretch.end == len(reading.leaves):
        return stretch.program(*inputs_of(stretch, x, modules, tensors))[0]
    return walk(module, x, *found) if reading.is_stock_generator else None


def run_in_stretches(sequence: Any, x: Any) -> Any:
    found = reading_of(sequence)
    if found is None or not found[0].is_sequence:
        return nn.Sequential.forward(sequence, x)
    return walk(sequence, x, *found)


def walk(
    sequence: nn.Module, x: Any, reading: Reading, modules: list[Any], tensors: list[Tensor]
) -> Any:
    position, is_current = 0, True
    while position < len(reading.leaves):
        leaf = reading.leaves[position]
        if leaf.spelling and not is_current and (found := reading_of(sequence)):
            # The user's code has run, and may have changed the layers that are still to come.
            is_current = found[0] is reading
            tensors = found[2] if is_current else tensors
        if is_current and (stretch := reading.stretch(position, x, modules)):
            x, position = stretch.program(*inputs_of(stretch, x, modules, tensors))[0], stretch.end
        else:
            y = (module := modules[leaf.module])(x)
            if reading.is_stock_generator and coverage.is_counted_alone(module):
                coverage.note_call(module, x, y)  # in any other model, it has a route that does so
            x, position = y, position + 1
            is_current &= leaf.is_inert
    return x

"""Runs an `nn.Sequential` by reading its modules, which costs less than a captured graph's guards.

The stretches are found anew at each call, so later hooks, edits and mode changes all count.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ..autograd.engine import autocast_dtype
from ..autograd.linearised import linearised_call, selected
from ..dispatch import run_layers, upsample
from ..layout import looks_planar
from ..specs import Layer
from .recognise import INPUT_DIMENSIONS, leaves, original_class
from .request import Finding, fused_report, listener, wants_closed_form
from .runs import Run, gives_scores, longest_run
from .upsampling import blocks_of, longest_trunk, trunk_report


def needs_no_capture(sequence: Any, x: Any) -> Callable[[], Any] | None:
    """The forward pass of a generator, or of a chain that is one run from end to end."""
    modules = list(leaves(sequence))
    if any(type(module) is nn.ConvTranspose2d for module in modules):
        return lambda: run_sequence(sequence, x)
    run = longest_run(modules, x)
    if run is None or run.length < len(modules):
        return None
    return lambda: run_chain(sequence, run, x)


def run_chain(sequence: Any, run: Run, x: Tensor) -> Tensor:
    def network(unit: Tensor, x: Tensor, *parameters: Any) -> list[Tensor]:
        layers = [
            Layer(layer.geometry, layer.slope, *parameters[3 * k : 3 * k + 3])
            for k, layer in enumerate(run.layers)
        ]
        return [execute(run._replace(layers=layers), x, unit)]

    report_chain(sequence, run, x)
    if wants_closed_form() and x.requires_grad and gives_scores(run, x):
        scores: Tensor = linearised_call(
            network, [x, *(t for layer in run.layers for t in layer[2:])], 0
        )[0]
        return selected(scores) if run.layers[-1].slope == 0 else scores
    return execute(run, x)


def run_sequence(sequence: Any, x: Any) -> Any:
    modules = list(leaves(sequence))
    while modules:
        run = longest_run(modules, x)
        if run is not None and not is_lone_plain_layer(run):
            report(sequence, modules, run.layers, x)
            x, modules = execute(run, x), modules[run.length :]
        elif blocks := longest_trunk(blocks_of(modules), x):
            layers = [block.layer for block in blocks]
            report(sequence, modules, layers, x)
            x, modules = upsample(x, blocks, looks_planar(x)), modules[3 * len(blocks) - 2 :]
        else:
            x = modules.pop(0)(x)
    return x


def is_lone_plain_layer(run: Run) -> bool:
    """Such a layer has nothing to fuse."""
    first = run.layers[0]
    return len(run.layers) == 1 and first.g is None and first.slope is None


def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


def execute(run: Run, x: Tensor, unit: Tensor | None = None) -> Tensor:
    x = reshaped(x, run.input_images)
    planar = len(run.output_shape) != 4 or looks_planar(x)
    return reshaped(run_layers(x, run.layers, planar, unit=unit), run.output_shape)


def report_chain(sequence: Any, run: Run, x: Tensor) -> None:
    if listener() is not None:
        closed_form = gives_scores(run, x)
        reason = "the output is a map of logits, not one score a sample"
        if closed_form:
            reason = "it is a chain of piecewise linear layers with one score a sample"
        report(sequence, list(leaves(sequence)), run.layers, x, closed_form, reason)


def report(
    sequence: Any,
    modules: Sequence[nn.Module],
    layers: Sequence[Layer],
    x: Tensor,
    closed_form: bool = False,
    reason: str = "the Sequential is not one fused chain",
) -> None:
    """`layers` are the first few among `modules`."""
    if (heard := listener()) is None:
        return
    names = {module: name for name, module in sequence.named_modules()}
    kinds, reports = (*INPUT_DIMENSIONS, nn.ConvTranspose2d), []
    for module, layer in zip(
        (m for m in modules if original_class(m) in kinds), layers, strict=False
    ):
        describe = trunk_report if isinstance(module, nn.ConvTranspose2d) else fused_report
        reports.append(describe(names[module], layer, autocast_dtype(x) or x.dtype))
    heard.append((sequence, Finding(reports, closed_form, reason)))

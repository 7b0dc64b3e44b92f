"""The passes over a stack of layers, outside autograd. A delta is a pre-activation's gradient."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..backends import Backend
from ..layout import channels_last, image_size
from ..plan.geometry import Geometry, Size
from ..specs import Epilogue, Filters, Layer, LayerGrads, PartialGrads
from .engine import Grads, grad_nodes, will_use


class Plan(NamedTuple):
    """A stack without its tensors, which autograd wants as arguments of their own."""

    backend: Backend
    shapes: tuple[tuple[Geometry, float | None], ...]
    planar_input: bool
    planar_output: bool
    escapes: bool  # the output may be written to
    from_outside: bool = True  # the input's gradient may go further than the model's own parameters

    def layers(self, parameters: Sequence[Tensor | None]) -> list[Layer]:
        return [
            Layer._make((*shape, *parameters[3 * k : 3 * k + 3]))
            for k, shape in enumerate(self.shapes)
        ]


def flat_parameters(layers: Sequence[Layer]) -> list[Tensor | None]:
    return [tensor for layer in layers for tensor in (layer.v, layer.g, layer.bias)]


class Stage(NamedTuple):
    """A layer, and what the forward pass left of it."""

    layer: Layer
    filters: Filters
    input_size: Size
    mask: Tensor | None
    kept: Tensor | None  # the layer's input, or its delta: the factor that backward cannot remake


def forward_pass(
    plan: Plan,
    layers: Sequence[Layer],
    x: Tensor,
    keep_masks: bool,
    keep_inputs: bool,
    tangent_follows: bool = False,
) -> tuple[Tensor, list[Stage]]:
    stages: list[Stage] = []
    for layer, filters in zip(layers, plan.backend.prepare(layers, x.dtype), strict=True):
        last = len(stages) == len(layers) - 1
        epilogue = Epilogue(
            bias=layer.bias,
            slope=layer.slope,
            keep_mask=keep_masks,
            escapes=last and plan.escapes,
            planar=last and plan.planar_output,
        )
        if tangent_follows:
            filters = plan.backend.shared_filters(filters, layer.geometry, x)
        y, mask, _ = plan.backend.conv(x, filters, layer.geometry, epilogue)
        stages.append(Stage(layer, filters, image_size(x), mask, x if keep_inputs else None))
        x = y
    return x, stages


def deltas_downward(backend: Backend, stages: Sequence[Stage], dy: Tensor) -> Iterator[Tensor]:
    """Each stage's delta, last stage first. One is computed only when it is asked for."""
    top = stages[-1]
    if top.mask is None or top.layer.slope is None:
        delta = channels_last(dy)
    else:
        delta = backend.gate(dy, top.mask, top.layer.slope)
    for k, stage in reversed(list(enumerate(stages))):
        yield delta
        if k:
            below = stages[k - 1]
            delta = through(
                backend, stage, delta, Epilogue(slope=below.layer.slope, mask=below.mask)
            )


def with_deltas(backend: Backend, stages: Sequence[Stage], dy: Tensor) -> list[Stage]:
    deltas = reversed(list(deltas_downward(backend, stages, dy)))
    return [stage._replace(kept=delta) for stage, delta in zip(stages, deltas, strict=True)]


def tangent_pass(
    backend: Backend,
    stages: Sequence[Stage],
    u: Tensor,
    c: Tensor,
    wanted: Sequence[int],
    to_the_end: bool = False,
) -> tuple[Tensor, dict[int, PartialGrads]]:
    """Passes 3 and 4 of `r1.py`, on stages that have kept their deltas."""
    partials, u = {}, backend.arrange(u)
    end = len(stages) if to_the_end else max(wanted, default=0)
    for k, (layer, filters, _, mask, delta) in enumerate(stages):
        if k in wanted and delta is not None:
            partials[k] = backend.weight_grad(u, delta, layer.geometry, layer.bias is not None, c)
        if k < end:
            epilogue = Epilogue(bias=layer.bias, sample_scale=c, slope=layer.slope, mask=mask)
            u = backend.conv(u, filters, layer.geometry, epilogue).values
    return u, partials


def through(backend: Backend, stage: Stage, delta: Tensor, epilogue: Epilogue) -> Tensor:
    """A stage's input gradient."""
    geometry = stage.layer.geometry
    return backend.input_grad(delta, stage.filters, geometry, stage.input_size, epilogue).values


def wanted_work(ctx: Any, source: Tensor, stages: Sequence[Stage]) -> tuple[bool, list[int]]:
    """Whether the source's gradient will be used, and the stages of which any parameter's will."""
    parameters = flat_parameters([stage.layer for stage in stages])
    first, *nodes = grad_nodes(ctx, (source, *parameters))
    # Under `autograd.grad`, each yes costs a C++ exception, so one a stage must do.
    wanted = [k for k in range(len(stages)) if any(map(will_use, nodes[3 * k : 3 * k + 3]))]
    return will_use(first), wanted


def projected(
    backend: Backend, layers: Sequence[Layer], partials: dict[int, PartialGrads]
) -> Grads:
    """The flat parameters' gradients, from the partials of some of the layers."""
    by_layer = {}
    if partials:
        grads = backend.project([layers[k] for k in partials], list(partials.values()))
        by_layer = dict(zip(partials, grads, strict=True))
    return tuple(grad for k in range(len(layers)) for grad in by_layer.get(k, LayerGrads()))

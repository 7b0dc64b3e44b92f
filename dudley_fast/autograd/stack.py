"""A run of fused layers as one Function. A single layer is a run of one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import checks, reference
from ..backends import Backend, backend_for
from ..layout import image_size, looks_planar
from ..specs import Epilogue, Layer
from . import primitives
from .engine import Grads, backward_pass, differentiate_again, wanted_grads, without_autocast
from .primitives import Gate, PreparedWeight, Site
from .saved import Parameters, restored_stages, save_stages
from .schedule import (
    Plan,
    Stage,
    deltas_downward,
    flat_parameters,
    forward_pass,
    projected,
    through,
    wanted_work,
)
from .sharding import lasting_stages


def plan_for(
    x: Tensor,
    layers: Sequence[Layer],
    planar_output: bool,
    escapes: bool = True,
    from_outside: bool = True,
) -> Plan:
    checks.chain(x.shape[1], image_size(x), tuple(layer.geometry for layer in layers))
    shapes = tuple((layer.geometry, layer.slope) for layer in layers)
    return Plan(backend_for(x), shapes, looks_planar(x), planar_output, escapes, from_outside)


def stack(
    x: Tensor,
    layers: Sequence[Layer],
    planar_output: bool,
    escapes: bool = True,
    from_outside: bool = True,
) -> Tensor:
    plan = plan_for(x, layers, planar_output, escapes, from_outside)
    y: Tensor = Stack.apply(plan, torch.is_grad_enabled(), x, *flat_parameters(layers))
    return y


class Stack(Function):
    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, plan: Plan, recording: bool, x: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        keep_masks = recording and any(ctx.needs_input_grad)
        keep_inputs = recording and any(ctx.needs_input_grad[3:])
        y, stages = forward_pass(plan, plan.layers(parameters), x, keep_masks, keep_inputs)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        if keep_masks:
            save_stages(ctx, stages, x)
        return y

    @staticmethod
    @backward_pass
    def backward(ctx: Any, dy: Tensor | None) -> Grads:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        plan: Plan = ctx.plan
        stages, (x,) = lasting_stages(ctx) if torch.is_grad_enabled() else restored_stages(ctx)
        if not ctx.plain_grads:

            def stock(x: Tensor, *parameters: Tensor | None) -> list[Tensor]:
                return [reference.stack(x, plan.layers(parameters))]

            return None, None, *differentiate_stages(ctx, stock, x, stages, [dy])
        want_x, wanted = wanted_work(ctx, x, stages)
        if torch.is_grad_enabled():
            grads = recorded_backward(plan, stages, x, dy, want_x, wanted, ctx.parameters)
        else:
            ctx.parameters.require(norms=wanted)
            grads = fused_backward(plan, stages, dy, want_x, wanted)
        return None, None, *grads


def differentiate_stages(
    ctx: Any,
    function: Callable[..., Sequence[Tensor]],
    source: Tensor,
    stages: Sequence[Stage],
    grads: Sequence[Tensor | None],
) -> Grads:
    """`differentiate_again`, for a `function` of a source and the stages' flat parameters."""
    ctx.parameters.require(range(len(stages)), range(len(stages)))
    inputs = source, *flat_parameters([stage.layer for stage in stages])
    return differentiate_again(function, inputs, wanted_grads(ctx, inputs), grads)


def fused_backward(
    plan: Plan, stages: Sequence[Stage], dy: Tensor, want_x: bool, wanted: Sequence[int]
) -> Grads:
    backend, partials, dx = plan.backend, {}, None
    lowest = 0 if want_x else min(wanted, default=len(stages))
    downward = reversed(range(lowest, len(stages)))
    for k, delta in zip(downward, deltas_downward(backend, stages, dy), strict=False):
        layer, _, _, _, kept = stages[k]
        if k in wanted and kept is not None:
            partials[k] = backend.weight_grad(kept, delta, layer.geometry, layer.bias is not None)
        if k == 0 and want_x:
            dx = through(backend, stages[0], delta, Epilogue(planar=plan.planar_input))
    return dx, *projected(backend, [stage.layer for stage in stages], partials)


def gated(backend: Backend, stage: Stage, values: Tensor, *biases: Tensor) -> Tensor:
    if stage.mask is None:
        return values
    result: Tensor = Gate.apply(values, stage.mask.detach(), stage.layer.slope, backend, *biases)
    return result


def sites_and_weights(
    plan: Plan, stages: Sequence[Stage], originals: Parameters | None = None
) -> tuple[list[Site], list[Tensor]]:
    """What the differentiable primitives need of each stage. `originals` are still unchecked."""
    sites = [
        Site(plan.backend, stage.layer.geometry, stage.input_size, plan.planar_input and k == 0)
        for k, stage in enumerate(stages)
    ]
    weights = [
        PreparedWeight.apply(
            layer.v, layer.g, filters, sites[k], originals and partial(originals.require, [k])
        )
        for k, (layer, filters, *_) in enumerate(stages)
    ]
    return sites, weights


def recorded_backward(
    plan: Plan,
    stages: Sequence[Stage],
    x: Tensor,
    dy: Tensor,
    want_x: bool,
    wanted: Sequence[int],
    parameters: Parameters,
) -> Grads:
    """The backward pass under `create_graph`, made of differentiable primitives."""
    backend = plan.backend
    parameters.require(norms=wanted, biases=range(max(wanted, default=0)))
    sites, weights = sites_and_weights(plan, stages, parameters)

    # Weight gradients need the layers' inputs with their history. A penalty on dx needs none.
    inputs = [x]
    for k, stage in enumerate(stages[: max(wanted, default=0)]):
        z = primitives.conv(inputs[k], weights[k], sites[k], stage.filters)
        if stage.layer.bias is not None:
            z = z + stage.layer.bias.to(z.dtype).view(-1, 1, 1)
        inputs.append(gated(backend, stage, z))

    grads: list[Tensor | None] = [None] * (3 * len(stages))
    top_mask = max((k for k, stage in enumerate(stages) if stage.mask is not None), default=-1)
    biases = [s.layer.bias for s in stages[: top_mask + 1] if s.layer.bias is not None]
    lowest = 0 if want_x else min(wanted, default=len(stages))
    for k in reversed(range(lowest, len(stages))):
        _, _, v, g, bias = stages[k].layer
        dy = gated(backend, stages[k], dy, *(biases if k == top_mask else ()))
        if k in wanted:
            d_weight = primitives.weight_grad(inputs[k], dy, sites[k])
            d_bias = None if bias is None else dy.sum((0, 2, 3), dtype=bias.dtype)
            grads[3 * k : 3 * k + 3] = *primitives.parameter_grads(d_weight, v, g), d_bias
        if k > lowest or want_x:
            dy = primitives.input_grad(dy, weights[k], sites[k], stages[k].filters)
    return dy if want_x else None, *grads

"""A run of fused layers as one Function. A single layer is a run of one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..backends import Backend, backend_for
from ..layout import image_size, looks_planar
from ..specs import Epilogue, Layer
from . import primitives
from .engine import Grads, backward_pass, without_autocast
from .primitives import Gate, PreparedWeight, Site
from .schedule import (
    Plan,
    Stage,
    deltas_downward,
    flat_parameters,
    forward_pass,
    projected,
    restored_stages,
    stage_tensors,
    through,
    wanted_work,
)


def plan_for(x: Tensor, layers: Sequence[Layer], planar_output: bool, escapes: bool = True) -> Plan:
    shapes = tuple((layer.geometry, layer.slope) for layer in layers)
    return Plan(backend_for(x), shapes, looks_planar(x), planar_output, escapes)


def stack(x: Tensor, layers: Sequence[Layer], planar_output: bool, escapes: bool = True) -> Tensor:
    plan = plan_for(x, layers, planar_output, escapes)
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
        ctx.save_for_backward(x, *stage_tensors(stages))
        return y

    @staticmethod
    @backward_pass
    def backward(ctx: Any, dy: Tensor | None) -> Grads:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        x, *tensors = ctx.saved_tensors
        stages = restored_stages(ctx.plan, image_size(x), tensors)
        backward = recorded_backward if torch.is_grad_enabled() else fused_backward
        return None, None, *backward(ctx.plan, stages, x, dy, *wanted_work(ctx, x, stages))


def fused_backward(
    plan: Plan, stages: Sequence[Stage], x: Tensor, dy: Tensor, want_x: bool, wanted: Sequence[int]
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


def sites_and_weights(plan: Plan, stages: Sequence[Stage]) -> tuple[list[Site], list[Tensor]]:
    """What the differentiable primitives need of each stage."""
    sites = [
        Site(plan.backend, stage.layer.geometry, stage.input_size, plan.planar_input and k == 0)
        for k, stage in enumerate(stages)
    ]
    weights = [
        PreparedWeight.apply(stage.layer.v, stage.layer.g, stage.filters, site)
        for stage, site in zip(stages, sites, strict=True)
    ]
    return sites, weights


def recorded_backward(
    plan: Plan, stages: Sequence[Stage], x: Tensor, dy: Tensor, want_x: bool, wanted: Sequence[int]
) -> Grads:
    """The backward pass under `create_graph`, made of differentiable primitives."""
    backend = plan.backend
    sites, weights = sites_and_weights(plan, stages)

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

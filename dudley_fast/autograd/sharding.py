"""Double backward on sharded parameters.

FSDP and DeepSpeed's ZeRO-3 expect one backward pass. They release a layer's parameters after the
one that takes the input gradient, and may not gather them for the one through it.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .saved import is_alias, restored_stages
from .schedule import Stage, flat_parameters


def lasting_stages(ctx: Any) -> tuple[list[Stage], Sequence[Tensor]]:
    """`restored_stages`, for a pass under `create_graph`."""
    stages, others = restored_stages(ctx)
    if not (dist.is_available() and dist.is_initialized()):
        return stages, others
    for parameter in flat_parameters([stage.layer for stage in stages]):
        if hasattr(parameter, "ds_id"):  # ZeRO-3's mark
            gather_for_gradient(parameter)
    ctx.parameters.take_copies()
    return [with_copies(ctx, k, stage) for k, stage in enumerate(stages)], others


def with_copies(ctx: Any, k: int, stage: Stage) -> Stage:
    layer, filters = stage.layer, stage.filters
    v, g, bias = ctx.parameters.of_layer(k)
    if g is None:
        v = layer.v.clone()
    if is_alias(filters.weight, layer.v):
        filters = filters._replace(weight=filters.weight.clone())
    return stage._replace(layer=layer._replace(v=v, g=g, bias=bias), filters=filters)


def gather_for_gradient(parameter: Any) -> None:
    """Autograd cannot store a gradient in a parameter that ZeRO-3 has left with no elements."""

    def gather(grad: Tensor) -> None:
        parameter.all_gather()

    if parameter.requires_grad and not hasattr(parameter, "dudley_fast_gathering"):
        parameter.dudley_fast_gathering = parameter.register_hook(gather)

"""A modulated conv's scales, with noise, bias and activation, as one Function."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, checks, reference
from ..backends import backend_for, forced_name
from ..backends.aten.backend import AtenBackend
from ..binding import Binding, Bindings
from ..plan.steps import Modulation
from .engine import Grads, checked_grads, spread, will_use, without_autocast
from .primitives import Gate
from .saved import bound_backward, keep, opened, recalled

PASSES = Bindings(1024)
Shapes = tuple[torch.Size | None, ...]  # of x, the scale, the noise and the bias, where wanted


def forward(
    backend: Any, step: Modulation, given: Sequence[bool], learns: Sequence[bool], *tensors: Tensor
) -> tuple[Tensor, list[Any]]:
    x, scale, noise, bias = spread(tensors, given)
    if noise is not None:
        noise = noise.expand(len(x), 1, *x.shape[2:]).contiguous()
    small = scale.contiguous(), noise, None if bias is None else bias.contiguous()
    keeps_mask = any(learns) and step.slope is not None
    y, mask = backend.modulate(x, *small, step, keeps_mask)
    # As in eager, each factor is kept only for the other's gradient.
    return y, [(x if learns[1] else None, scale if learns[0] else None, mask)]


def summed(grads: Sequence[Any], shapes: Shapes) -> list[Tensor | None]:
    pairs = zip(grads, shapes, strict=True)
    return [None if shape is None else grad.sum_to_size(shape) for grad, shape in pairs]


def backward(
    backend: Any, step: Modulation, shapes: Shapes, grads: Sequence[Tensor], _: Any, saved: Any
) -> tuple[Any, list[Any]]:
    (x, scale, mask), dy = saved, grads[0]
    factors = shapes[1] and x, shapes[0] and scale.contiguous()
    wanted = shapes[2] is not None, shapes[3] is not None
    dx, d_scale, d_noise, d_bias = backend.modulate_backward(dy, mask, *factors, *wanted, step)
    if d_scale is not None and d_scale.shape[1] > 1:
        d_scale = d_scale.sum(1)
    if d_noise is not None and d_noise.numel() != (shapes[2] or torch.Size()).numel():
        d_noise = d_noise.sum(0)
    small: Any = d_scale, d_noise, None if d_bias is None else d_bias.sum((0, 1))
    pairs = zip(small, shapes[1:], strict=True)
    return (dx, *(shape and grad.to(dy.dtype).view(shape).detach() for grad, shape in pairs)), []


def stock_backward(ctx: Any, dy: Tensor, shapes: Shapes) -> list[Tensor | None]:
    """Autograd can differentiate it again, and it takes gradients with no address."""
    ((x, scale, mask),), (slope, gain) = opened(recalled(ctx)), ctx.options[1]
    (dz,), is_plain = checked_grads(ctx, [dy])
    assert dz is not None
    dz = dz if gain == 1 else dz * gain
    if slope is not None and is_plain:
        dz = Gate.apply(dz, mask, slope, AtenBackend(), *ctx.shifts)
    elif slope is not None:
        dz = reference.gated(dz, mask, slope)
    return summed([shapes[0] and dz * scale, shapes[1] and dz * x, dz, dz], shapes)


class Modulate(Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, binding: Binding, *tensors: Tensor) -> Any:
        y, saved = binding.run(*tensors)
        ctx.options, ctx.shifts = binding.work.args, tensors[2:]
        ctx.shapes = [tensor.shape for tensor in tensors]
        keep(ctx, saved)
        return y

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor | None) -> Grads:
        (backend, step, given, _), edges = ctx.options, ctx.next_functions
        if dy is None:
            return (None,) * (1 + len(edges))
        wanted = [s if will_use(edge) else None for s, edge in zip(ctx.shapes, edges, strict=True)]
        shapes, outcome = tuple(spread(wanted, given)), None
        if not torch.is_grad_enabled():
            outcome = bound_backward(ctx, backward, (backend, step, shapes), [dy], recalled(ctx))
        grads = outcome[0] if outcome else stock_backward(ctx, dy, shapes)
        return None, *[grad for grad, is_given in zip(grads, given, strict=True) if is_given]


apply_modulate = _torch.direct_apply(Modulate)


def modulate(
    x: Tensor, scale: Tensor, noise: Tensor | None, bias: Tensor | None, step: Modulation
) -> Tensor:
    """`reference.modulate`, on a back end that `has_image_kernels`. It is channels-last."""
    operands, records = (x, scale, noise, bias), torch.is_grad_enabled()
    given = tuple([each is not None for each in operands])
    tensors = [each for each in operands if each is not None]
    key = step, x.shape, given, records, forced_name.get()
    if (binding := PASSES.find(key, tensors)) is None:
        if not (checks.in_plain_memory(tensors) and fit(*operands)):
            return reference.modulate(*operands, step)
        learns = tuple(records and each is not None and each.requires_grad for each in operands)
        binding = PASSES.add(key, tensors, partial(forward, backend_for(x), step, given, learns))
    y: Tensor = apply_modulate(binding, *tensors)
    return y


def fit(x: Tensor, scale: Tensor, noise: Tensor | None, bias: Tensor | None) -> bool:
    """Whether the kernels take them. Misfits are left to PyTorch's ops and their errors."""
    batch, channels, *size = x.shape
    shapes: Any = (
        [(batch, channels, 1, 1)],
        [(batch, 1, *size), (1, 1, *size)],
        [(1, channels, 1, 1)],
    )
    return all(
        (1,) * (4 - each.ndim) + each.shape in allowed
        and (each.dtype, each.device) == (x.dtype, x.device)
        for each, allowed in zip((scale, noise, bias), shapes, strict=True)
        if each is not None
    )

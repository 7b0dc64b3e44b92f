"""A modulated conv's factors for its output, as one Function. See `reference.demodulation`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, checks, reference
from ..backends import backend_for, forced_name
from ..binding import Binding, Bindings
from .engine import Grads, checked_grads, differentiate_again, will_use, without_autocast
from .saved import bound_backward, keep, opened, recalled

PASSES = Bindings(1024)


def sizes_of(weight: Tensor, scale: Tensor) -> tuple[int, int, int, int]:
    """The numbers of samples, filters, channels and taps."""
    filters, channels, height, width = weight.shape[-4:]
    return scale.numel() // channels, filters, channels, height * width


def forward(
    backend: Any,
    sizes: tuple[int, ...],
    eps: float,
    keeps_weight: bool,
    copies_scale: bool,
    weight: Tensor,
    scale: Tensor,
) -> tuple[Tensor, list[Any]]:
    factors, energy = weight.new_empty(sizes[:2]), weight.new_empty(sizes[1:3])
    backend.demodulate(sizes, weight.contiguous(), scale.contiguous(), eps, energy, factors)
    # Eager may keep only the squares of an operand that does not learn, which can then change.
    kept = weight if keeps_weight else None, scale.clone() if copies_scale else scale
    return factors, [(*kept, energy, factors)]


def backward(
    backend: Any,
    sizes: tuple[int, ...],
    wanted: Sequence[bool],
    grads: Sequence[Tensor],
    _: Any,
    saved: Any,
) -> tuple[Any, list[Any]]:
    weight, scale, energy, factors = saved
    small = grads[0].contiguous(), factors.contiguous(), energy.contiguous()
    weight, scale = weight.contiguous() if wanted[0] else None, scale.contiguous()
    d_weight = None if weight is None else torch.empty_like(weight)
    d_scale = torch.empty_like(scale) if wanted[1] else None
    backend.demodulate_backward(sizes, *small, weight, scale, d_weight, d_scale)
    return (d_weight, d_scale), []


def stock_backward(ctx: Any, dy: Tensor, wanted: Sequence[bool]) -> Grads:
    """Autograd can differentiate it again, and it takes gradients with no address."""
    ((weight, scale, energy, _),), eps = opened(recalled(ctx)), ctx.options[2]

    def stock(weight: Tensor | None, scale: Tensor) -> list[Tensor]:
        own = energy if weight is None else reference.kernel_energy(weight)
        return [reference.demodulation(own, scale, eps)]

    return differentiate_again(stock, [weight, scale], wanted, checked_grads(ctx, [dy])[0])


class Demodulate(Function):
    @staticmethod
    def forward(ctx: Any, binding: Binding, weight: Tensor, scale: Tensor) -> Any:
        factors, saved = binding.run(weight, scale)
        ctx.options = binding.work.args
        keep(ctx, saved)
        return factors

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor | None) -> Grads:
        if dy is None:
            return None, None, None
        wanted, outcome = tuple(map(will_use, ctx.next_functions)), None
        if not torch.is_grad_enabled():
            outcome = bound_backward(ctx, backward, (*ctx.options[:2], wanted), [dy], recalled(ctx))
        return None, *(outcome[0] if outcome else stock_backward(ctx, dy, wanted))


apply_demodulate = _torch.direct_apply(Demodulate)


def demodulate(weight: Tensor, scale: Tensor, eps: float) -> Tensor:
    """(samples, filters), for a scale with a row of the weight's channels for each sample."""
    tensors, records = (weight, scale), torch.is_grad_enabled()
    key = eps, weight.shape, scale.shape, records, forced_name.get()
    if (binding := PASSES.find(key, tensors)) is None:
        backend = backend_for(weight)
        if not (backend.has_image_kernels and checks.in_plain_memory(tensors) and fit(*tensors)):
            with _torch.autocast_off():
                return reference.demodulation(reference.kernel_energy(weight), scale, eps)
        saving = records and weight.requires_grad, records and not scale.requires_grad
        work = partial(forward, backend, sizes_of(*tensors), eps, *saving)
        binding = PASSES.add(key, tensors, work)
    factors: Tensor = apply_demodulate(binding, *tensors)
    return factors


def fit(weight: Tensor, scale: Tensor) -> bool:
    """Whether the kernels take them. Misfits are left to PyTorch's ops and their errors."""
    are_alike = weight.dtype == scale.dtype == torch.float32 and weight.device == scale.device
    is_one_weight = weight.ndim >= 4 and weight.shape[:-4].numel() == 1 and weight.numel() > 0
    return are_alike and is_one_weight and scale.numel() % weight.shape[-3] == 0 < scale.numel()

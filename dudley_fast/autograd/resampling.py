"""Blur and resampling as one Function. Its backward pass is itself, so every order works."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, checks, reference
from ..backends import backend_for
from ..binding import Binding, Bindings
from ..layout import image_size, laid_out, looks_planar
from ..plan.resampling import FixedResampling, Resampling
from .engine import Grads, without_autocast

PASSES = Bindings(1024)


class Site(NamedTuple):
    """A step on images of one shape, and the format of its result."""

    backend: Any
    step: Resampling
    shape: torch.Size
    planar: bool


@lru_cache(1024)
def adjoint_of(site: Site, planar: bool) -> Site:
    backend, step, (batch, channels, height, width), _ = site
    shape = torch.Size((batch, channels, *step.output_size((height, width))))
    return Site(backend, step.adjoint((height, width)), shape, planar)


def forward(site: Site, x: Tensor, taps: Tensor) -> tuple[Tensor, list[Any]]:
    return site.backend.resample(x, taps, site.step, site.planar), []


def check_operands(site: Site, x: Tensor, taps: Tensor) -> None:
    kernel = 1, site.step.rows.taps, site.step.columns.taps
    if x.shape != site.shape:
        raise RuntimeError(
            f"a hook has changed a gradient of shape {list(site.shape)} to {list(x.shape)}"
        )
    if taps.shape not in ((1, *kernel), (x.shape[1], *kernel)):
        raise ValueError(f"a filter must have shape {(x.shape[1], *kernel)}, not {taps.shape}")
    if min(site.step.output_size(image_size(x))) < 1:
        raise ValueError(
            f"x is {x.shape[2]} x {x.shape[3]}: too small for a filter of {kernel[1:]}"
        )


@without_autocast
def resampled(site: Site, x: Tensor, taps: Tensor) -> Tensor:
    is_traced = _torch.transforms_are_active() or _torch.in_forward_mode()
    if is_traced or (binding := PASSES.find(site, (x, taps))) is None:
        check_operands(site, x, taps)
        is_plain = not is_traced and checks.in_plain_memory([x, taps]) and x.numel() > 0
        if not is_plain or (taps.dtype, taps.device) != (x.dtype, x.device):
            y = reference.resample(
                x if x.layout == torch.strided else x.to_dense(), taps.to(x), site.step
            )
            return laid_out(y, site.planar) if _torch.has_storage(y) else y
        binding = PASSES.add(site, (x, taps), partial(forward, site))
    result: Tensor = apply_resample(binding, x, taps)
    return result


class Resample(Function):
    """The filter gets no gradient."""

    @staticmethod
    def forward(ctx: Any, binding: Binding, x: Tensor, taps: Tensor) -> Any:
        ctx.adjoint = adjoint_of(binding.work.args[0], looks_planar(x))
        ctx.save_for_backward(taps)
        ctx.set_materialize_grads(False)
        return binding.run(x, taps)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Grads:
        dx = None if dy is None else resampled(ctx.adjoint, dy, *ctx.saved_tensors)
        return None, dx, None


apply_resample = _torch.direct_apply(Resample)


def resample(x: Tensor, taps: Tensor, step: Resampling, planar: bool) -> Tensor:
    """`taps` have the dtype of `x`, and need no gradient."""
    return resampled(Site(backend_for(x), step, x.shape, planar), x, taps)


@lru_cache(64)
def filter_of(fixed: FixedResampling, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        rows = [[a * b for b in fixed.taps] for a in fixed.taps]
        return torch.tensor([[rows]], dtype=dtype, device=device)

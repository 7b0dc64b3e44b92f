"""Looks for a steep place. Whatever it finds is a lower bound on the Lipschitz constant."""

from collections.abc import Callable

import torch
from torch import Tensor

from .conv_norm import ROUNDING_MARGIN


def slope_at(
    function: Callable[[Tensor], Tensor], x: Tensor, dice: torch.Generator
) -> tuple[float, Tensor]:
    """The Jacobian's norm from below, by power iteration, and the direction that has it."""
    x = x.detach().requires_grad_()
    y = function(x)
    if not y.requires_grad:
        return 0.0, torch.zeros_like(x)
    probe = torch.randn(y.shape, generator=dice).to(y).requires_grad_()
    (pulled,) = torch.autograd.grad(y, x, probe, create_graph=y.numel() > 1)
    direction, image = pulled.detach(), probe.detach()
    for _ in range(12 if y.numel() > 1 and direction.any() else 0):
        (image,) = torch.autograd.grad(
            pulled, probe, direction / direction.norm(), retain_graph=True
        )
        (direction,) = torch.autograd.grad(y, x, image := image / image.norm(), retain_graph=True)
    slope = float((direction.double().norm() / image.double().norm()).nan_to_num(0.0, 0.0))
    return slope / ROUNDING_MARGIN, direction / direction.norm().clamp_min(1e-30)


@torch.enable_grad()
def steepest_slope(
    function: Callable[[Tensor], Tensor], like: Tensor, samples: Tensor | None
) -> float:
    """Climbs by trial, because a piecewise linear function's slope has no useful gradient."""
    dice = torch.Generator().manual_seed(0)

    def noise() -> Tensor:
        return torch.randn(like.shape, generator=dice).to(like)

    starts = [scale * noise() for scale in (0.0, 0.3, 1.0, 3.0)]
    starts += [] if samples is None else list(samples.to(like).split(1))
    found = [(*slope_at(function, x, dice), x) for x in starts]
    best, direction, x = max(found, key=lambda each: each[0])
    for trial in range(24):
        step = 0.5 ** (trial // 3 % 4)
        along = direction * like.numel() ** 0.5
        moved = x + step * (along, -along, noise())[trial % 3]
        slope, new_direction = slope_at(function, moved, dice)
        if slope > best:
            best, direction, x = slope, new_direction, moved
    return best

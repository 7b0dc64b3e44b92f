"""The sum of each kernel's squares, for a demodulation. On a CPU, torch's short sums are slow."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from .. import _torch
from ..backends import backend_for


class Energy(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        kernels = weight.flatten(0, 1)[:, None]
        return backend_for(weight).squared_norms(kernels).view(weight.shape[:2]).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        weight: Tensor = ctx.saved_tensors[0]
        return weight * (2 * dy)[:, :, None, None]


apply_energy = _torch.direct_apply(Energy)

"""The critic's loss head of csrc/cpu/head.cpp, in the form of `kernels.head`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...checks import BOUNDS
from ...specs import CriticTerms, Objective
from ..gpu.native import address

# Past this many scores, PyTorch's vector ops are faster than one scalar loop.
MOST_SCORES = 2048


class CpuHead:
    extension: Any

    def fuses_head(self, real: Tensor, fake: Tensor, r1: Tensor | None) -> bool:
        tensors = (real, fake) if r1 is None else (real, fake, r1)
        readable = all(each.dtype == torch.float32 for each in tensors)
        return readable and real.numel() + fake.numel() <= MOST_SCORES

    def objective(self, objective: Objective) -> Any:
        bound, gamma, dv_weight, r1_weight, norm = objective
        kind = BOUNDS.index(bound)
        return self.extension.Objective(kind, norm == "l2", gamma, dv_weight, r1_weight)

    def values(self, dense: Tensor | None) -> Any:
        return self.extension.Values(address(dense), 0 if dense is None else dense.numel())

    def critic_head(
        self,
        real: Tensor,
        fake: Tensor,
        r1: Tensor | None,
        multiplier: Tensor | float,
        objective: Objective,
    ) -> tuple[CriticTerms, Tensor]:
        dense = real.contiguous(), fake.contiguous(), None if r1 is None else r1.contiguous()
        terms, kept = self.extension.critic_head(
            self.objective(objective), *map(self.values, dense), float(multiplier)
        )
        # Not views, which autograd would not let the caller write to.
        rounded = map(Tensor.clone, real.new_tensor(terms).unbind())
        return CriticTerms._make(rounded), real.new_tensor(kept, dtype=torch.float64)

    def critic_head_backward(
        self,
        real: Tensor,
        fake: Tensor,
        r1: Tensor | None,
        kept: Tensor,
        grads: Sequence[Tensor | None],
        objective: Objective,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        dense = real.contiguous(), fake.contiguous()
        d_r1 = None if r1 is None else r1.new_empty(r1.shape)
        results = real.new_empty(real.shape), fake.new_empty(fake.shape), d_r1
        self.extension.critic_head_backward(
            self.objective(objective),
            *map(self.values, dense),
            kept.tolist(),
            [0.0 if grad is None else float(grad) for grad in grads],
            *map(self.values, results),
        )
        return results

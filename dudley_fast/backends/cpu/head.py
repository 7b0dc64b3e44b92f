"""The critic's loss head of csrc/cpu/head.cpp, in the form of `kernels.head`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...binding import launch
from ...checks import BOUNDS
from ...specs import CriticTerms, Objective

# Past this many scores, PyTorch's vector ops are faster than one scalar loop.
MOST_SCORES = 2048


def values(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if tensor is None else (tensor.contiguous(), tensor.numel())


class CpuHead:
    extension: Any

    def fuses_critic_head(self, real: Tensor, fake: Tensor, r1: Tensor | None) -> bool:
        tensors = (real, fake) if r1 is None else (real, fake, r1)
        readable = all(each.dtype == torch.float32 for each in tensors)
        return readable and real.numel() + fake.numel() <= MOST_SCORES

    def objective(self, objective: Objective) -> Any:
        bound, gamma, dv_weight, r1_weight, norm = objective
        kind = BOUNDS.index(bound)
        return self.extension.Objective(kind, norm == "l2", gamma, dv_weight, r1_weight)

    def critic_head(
        self,
        real: Tensor,
        fake: Tensor,
        r1: Tensor | None,
        multiplier: Tensor | float,
        objective: Objective,
    ) -> tuple[CriticTerms, Tensor]:
        terms = CriticTerms._make(real.new_empty(()) for _ in CriticTerms._fields)
        kept = real.new_empty(4, dtype=torch.float64)
        given: tuple[Tensor | None, Any] = None, multiplier
        if isinstance(multiplier, Tensor):
            given = multiplier.to(torch.float64), 0.0
        operands = self.objective(objective), *map(values, (real, fake, r1))
        launch(self.extension.critic_head, *operands, *given, terms, kept)
        return terms, kept

    def critic_head_backward(
        self,
        real: Tensor,
        fake: Tensor,
        r1: Tensor | None,
        kept: Tensor,
        grads: Sequence[Tensor | None],
        objective: Objective,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        d_r1 = None if r1 is None else r1.new_empty(r1.shape)
        results = real.new_empty(real.shape), fake.new_empty(fake.shape), d_r1
        operands = self.objective(objective), values(real), values(fake), kept, tuple(grads)
        launch(self.extension.critic_head_backward, *operands, *map(values, results))
        return results

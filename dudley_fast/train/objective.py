"""A recipe's losses: `DudleyLoss`, with the baselines' logistic loss and gradient penalty."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import CriticTerms, DudleyLoss, functional, scores_and_r1
from .recipes import Recipe


class StepTerms(NamedTuple):
    loss: Tensor
    gap: Tensor
    bound_penalty: Tensor
    variance: Tensor
    r1: Tensor
    gradient_penalty: Tensor | None
    generator_loss: Tensor


class Objective(DudleyLoss):
    def __init__(self, recipe: Recipe) -> None:
        weights = recipe.dv_weight, recipe.r1_weight, recipe.multiplier_lr
        super().__init__(recipe.bound, recipe.gamma, recipe.multiplier, *weights, recipe.norm)
        self.logistic, self.gp_weight = recipe.loss == "logistic", recipe.gp_weight

    def of_critic(
        self, critic: nn.Module, real: Tensor, fake: Tensor
    ) -> tuple[CriticTerms, Tensor | None]:
        """The terms, and WGAN-GP's penalty, which their loss includes."""
        terms = (self.logistic_terms if self.logistic else self.critic)(critic, real, fake)
        if not self.gp_weight:
            return terms, None
        shares = torch.rand(len(real), *[1] * (real.ndim - 1), device=real.device, dtype=real.dtype)
        _, squares = scores_and_r1(critic, real.lerp(fake.to(real.dtype), shares))
        penalty = ((squares + 1e-12).sqrt() - 1).square().mean()
        return terms._replace(loss=terms.loss + self.gp_weight * penalty), penalty

    def logistic_terms(self, critic: nn.Module, real: Tensor, fake: Tensor) -> CriticTerms:
        real_scores, r1 = scores_and_r1(critic, real) if self.r1_weight else (critic(real), None)
        fake_scores = critic(fake)
        terms = functional.critic_loss(
            real_scores,
            fake_scores,
            r1,
            bound=None,
            dv_weight=self.dv_weight,
            r1_weight=self.r1_weight,
        )
        logistic = F.softplus(-real_scores.float()).mean() + F.softplus(fake_scores.float()).mean()
        return terms._replace(loss=terms.loss + terms.gap + logistic)

    def of_generator(self, critic: nn.Module, fake: Tensor) -> Tensor:
        if self.logistic:  # the non-saturating loss, which is -mean(log sigmoid h)
            return functional.generator_loss(critic(fake), bound="softplus")
        return self.generator(critic, fake)

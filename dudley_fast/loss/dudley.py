"""The objective of Dudley GANs, with the variance and R1 penalties."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import checks, functional
from ..specs import Bound, CriticTerms, Norm
from .distributed import global_critic_loss, group_of
from .r1 import Critic, real_and_fake_scores, scores_only


class DudleyLoss(nn.Module):
    """Both networks' losses. The state_dict holds the bound penalty's multiplier.

    `multiplier` is its starting value: by default 10 for "tanh" and 1 otherwise.
    """

    multiplier: Tensor

    def __init__(
        self,
        bound: Bound = "linear",
        gamma: float = 0.5,
        multiplier: float | None = None,
        dv_weight: float = 1.0,
        r1_weight: float = 1.0,
        multiplier_lr: float = 0.01,
        norm: Norm = "rms",
    ) -> None:
        super().__init__()
        settings = checks.objective(bound, gamma, dv_weight, r1_weight, norm)
        self.bound, self.gamma, self.dv_weight, self.r1_weight, self.norm = settings
        self.multiplier_lr = checks.non_negative("multiplier_lr", multiplier_lr)
        # In float64, because late updates are far below a float32 multiplier's last digit.
        start = torch.tensor(checks.multiplier(multiplier, bound), dtype=torch.float64)
        self.register_buffer("multiplier", start)

    def critic(
        self, critic: Critic, real: Tensor, fake: Tensor, process_group: Any = None
    ) -> CriticTerms:
        """The critic's loss and its terms. `fake` is detached: this loss trains no generator.

        The terms cover the batches of all ranks in `process_group`, which by default is that of
        a DistributedDataParallel critic.
        """
        for name, images in (("real", real), ("fake", fake)):
            checks.batch(name, images)
            checks.scores(name, images)
        checks.same_device("fake", fake, "real", real)
        real_scores, fake_scores, r1 = real_and_fake_scores(
            critic, real, fake.detach(), with_r1=self.r1_weight != 0
        )
        checks.scores("critic's output", real_scores)
        if self.multiplier.device != real_scores.device:
            with torch.inference_mode(False):
                self.multiplier = self.multiplier.to(real_scores.device)
        group = group_of(critic) if process_group is None else process_group
        if group is not None:
            settings = self.bound, self.gamma, self.dv_weight, self.r1_weight, self.norm
            objective = checks.objective(*settings)
            return global_critic_loss(
                real_scores, fake_scores, r1, self.multiplier, objective, group
            )
        return functional.critic_loss(
            real_scores,
            fake_scores,
            r1,
            bound=self.bound,
            gamma=self.gamma,
            multiplier=self.multiplier,
            dv_weight=self.dv_weight,
            r1_weight=self.r1_weight,
            norm=self.norm,
        )

    def generator(self, critic: Critic, fake: Tensor) -> Tensor:
        """The generator's loss.

        `loss.backward(inputs=list(generator.parameters()))` skips the critic's weight gradients.
        """
        checks.batch("fake", fake)
        checks.scores("fake", fake)
        return functional.generator_loss(scores_only(critic, fake), bound=self.bound)

    def update_multiplier(self, terms: CriticTerms) -> None:
        """Raise the multiplier by the bound penalty, on the device. An overflowed step adds 0."""
        if not isinstance(terms, CriticTerms):
            raise TypeError(f"terms must be what `critic` returned, not {type(terms).__name__}")
        penalty = terms.bound_penalty.detach().nan_to_num(nan=0.0, posinf=0.0)
        self.multiplier.add_(penalty.to(self.multiplier.device), alpha=self.multiplier_lr)

    def extra_repr(self) -> str:
        return (
            f"bound={self.bound!r}, gamma={self.gamma}, dv_weight={self.dv_weight}, "
            f"r1_weight={self.r1_weight}, multiplier_lr={self.multiplier_lr}, norm={self.norm!r}"
        )

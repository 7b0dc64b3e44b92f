"""The papers' objective in a LightningModule. Its checkpoints hold the multiplier too."""

import lightning
import torch
from common import ResidualCritic, adam, batches, make_generator, noise
from torch import Tensor

import dudley_fast as df


class Gan(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = make_generator(), df.accelerate(ResidualCritic())
        self.objective = df.DudleyLoss()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [adam(self.critic), adam(self.generator)]

    def training_step(self, real: Tensor, step: int) -> None:
        critic_optimiser, generator_optimiser = self.optimizers()
        fake = self.generator(noise(len(real)))

        terms = self.objective.critic(self.critic, real, fake)
        critic_optimiser.zero_grad()
        self.manual_backward(terms.loss)
        critic_optimiser.step()
        self.objective.update_multiplier(terms)

        loss = self.objective.generator(self.critic, fake)
        generator_optimiser.zero_grad()
        self.manual_backward(loss, inputs=list(self.generator.parameters()))
        generator_optimiser.step()
        print(f"step {step}: loss {terms.loss.item():.4f}")


torch.manual_seed(0)
quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
lightning.Trainer(max_epochs=1, devices=1, **quiet).fit(Gan(), (real for _, real in batches()))

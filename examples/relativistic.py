"""A residual critic with the relativistic loss, and R1 + R2 on every step, as in R3GAN."""

import torch
import torch.nn.functional as F
from common import DEVICE, ResidualCritic, adam, batches, descend, make_generator, noise

import dudley_fast as df

torch.manual_seed(0)
generator, critic = make_generator(), df.accelerate(ResidualCritic().to(DEVICE))
generator_optimiser, critic_optimiser = adam(generator), adam(critic)
print(df.explain(critic, torch.zeros(2, 3, 32, 32, device=DEVICE)))

for step, real in batches():
    fake = generator(noise(len(real)))
    real_scores, r1 = df.scores_and_r1(critic, real)
    fake_scores, r2 = df.scores_and_r1(critic, fake.detach())
    loss = (F.softplus(fake_scores - real_scores) + 0.5 * (r1 + r2)).mean()
    descend(critic_optimiser, loss)
    descend(generator_optimiser, F.softplus(critic(real).detach() - critic(fake)).mean())
    print(f"step {step}: loss {loss.item():.4f}")

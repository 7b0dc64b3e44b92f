"""WGAN-GP: its penalty is a function of the same squared gradient, on interpolated images."""

import torch
from common import DEVICE, ResidualCritic, adam, batches, descend, make_generator, noise

import dudley_fast as df

torch.manual_seed(0)
generator, critic = make_generator(), df.accelerate(ResidualCritic().to(DEVICE))
generator_optimiser, critic_optimiser = adam(generator), adam(critic)

for step, real in batches():
    fake = generator(noise(len(real)))
    between = real.lerp(fake.detach(), torch.rand(len(real), 1, 1, 1, device=DEVICE))
    _, squares = df.scores_and_r1(critic, between)
    penalty = ((squares + 1e-12).sqrt() - 1).square().mean()  # the root has no slope at 0
    loss = critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty
    descend(critic_optimiser, loss)
    descend(generator_optimiser, -critic(fake).mean())
    print(f"step {step}: loss {loss.item():.4f}")

"""Lazy R1, as in StyleGAN2: a step of its own, now and then. It needs no trick under DDP."""

import torch
import torch.nn.functional as F
from common import DEVICE, ResidualCritic, adam, batches, descend, make_generator, noise

import dudley_fast as df

INTERVAL = 16

torch.manual_seed(0)
generator, critic = make_generator(), df.accelerate(ResidualCritic().to(DEVICE))
generator_optimiser, critic_optimiser = adam(generator), adam(critic)

for step, real in batches():
    fake = generator(noise(len(real)))
    loss = (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean()
    descend(critic_optimiser, loss)
    if step % INTERVAL == 0:
        _, r1 = df.scores_and_r1(critic, real)
        descend(critic_optimiser, INTERVAL * r1.mean())
    descend(generator_optimiser, F.softplus(-critic(fake)).mean())
    print(f"step {step}: loss {loss.item():.4f}")

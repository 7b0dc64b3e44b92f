"""A DCGAN with R1. `dcgan_before.py` is stock PyTorch, and `dcgan_after.py` changes two lines."""

import torch
import torch.nn.functional as F
from common import DEVICE, adam, batches, descend, make_generator, noise
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm


class Discriminator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = (3, 32), (32, 64), (64, 128)
        self.convs = nn.ModuleList(weight_norm(nn.Conv2d(a, b, 4, 2, 1)) for a, b in widths)
        self.last = weight_norm(nn.Conv2d(128, 1, 4))

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = F.leaky_relu(conv(x), 0.2, inplace=True)
        return self.last(x).view(-1)


torch.manual_seed(0)
generator = make_generator()
critic = Discriminator().to(DEVICE)
generator_optimiser, critic_optimiser = adam(generator), adam(critic)

for step, real in batches():
    fake = generator(noise(len(real)))
    scores = critic(real.requires_grad_())
    r1 = torch.autograd.grad(scores.sum(), real, create_graph=True)[0].square().sum((1, 2, 3))
    loss = (F.softplus(-scores) + F.softplus(critic(fake.detach())) + r1).mean()
    descend(critic_optimiser, loss)
    descend(generator_optimiser, F.softplus(-critic(fake)).mean())
    print(f"step {step}: loss {loss.item():.4f}")

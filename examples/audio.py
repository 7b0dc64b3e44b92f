"""An audio critic in HiFi-GAN's style, with feature matching. Only `accelerate` is new."""

import torch
import torch.nn.functional as F
from common import DEVICE, adam, descend, steps
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

import dudley_fast as df


class PeriodCritic(nn.Module):
    def __init__(self, period: int) -> None:
        super().__init__()
        widths = (1, 16), (16, 64), (64, 128)
        convs = (nn.Conv2d(a, b, (5, 1), (3, 1), (2, 0)) for a, b in widths)
        self.period, self.convs = period, nn.ModuleList(map(weight_norm, convs))
        self.last = weight_norm(nn.Conv2d(128, 1, (3, 1), padding=(1, 0)))

    def forward(self, audio: Tensor) -> tuple[Tensor, list[Tensor]]:
        if spare := audio.shape[-1] % self.period:
            audio = F.pad(audio, (0, self.period - spare), "reflect")
        x, features = audio.view(len(audio), 1, -1, self.period), []
        for conv in self.convs:
            x = F.leaky_relu(conv(x), 0.1)
            features.append(x)
        return self.last(x).flatten(1), features


torch.manual_seed(0)
denoiser = nn.Conv1d(1, 1, 31, padding=15).to(DEVICE)
critics = df.accelerate(nn.ModuleList(map(PeriodCritic, (2, 3))).to(DEVICE))
denoiser_optimiser, critic_optimiser = adam(denoiser), adam(critics)

for step in steps():
    tones = (torch.arange(2048, device=DEVICE) * torch.rand(8, 1, 1, device=DEVICE) / 4).sin()
    fake = denoiser(tones + 0.3 * torch.randn_like(tones))
    errors = [
        (1 - d(tones)[0]).square().mean() + d(fake.detach())[0].square().mean() for d in critics
    ]
    loss = torch.stack(errors).sum()
    descend(critic_optimiser, loss)

    terms = []
    for critic in critics:
        (logits, features), (_, targets) = critic(fake), critic(tones)
        terms.append((1 - logits).square().mean())
        terms += [2 * F.l1_loss(a, b.detach()) for a, b in zip(features, targets, strict=True)]
    descend(denoiser_optimiser, torch.stack(terms).sum())
    print(f"step {step}: loss {loss.item():.4f}")

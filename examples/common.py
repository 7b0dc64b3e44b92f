"""What the examples share: stand-ins for your data and your networks, in stock PyTorch."""

import argparse
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def steps() -> range:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    return range(parser.parse_args().steps)


def batches(size: int = 32) -> Iterator[tuple[int, Tensor]]:
    """Coloured spots, 3 x 32 x 32, in [-1, 1]."""
    axis = torch.linspace(-1, 1, 32, device=DEVICE)
    for step in steps():
        x, y = torch.rand(2, size, 1, 1, 1, device=DEVICE) - 0.5
        spots = (-8 * ((axis - x) ** 2 + (axis[:, None] - y) ** 2)).exp()
        yield step, 2 * spots * torch.rand(size, 3, 1, 1, device=DEVICE) - 1


def noise(count: int) -> Tensor:
    return torch.randn(count, 64, 1, 1, device=DEVICE)


def make_generator() -> nn.Module:
    layers: list[nn.Module] = [nn.ConvTranspose2d(64, 128, 4, bias=False)]
    for a, b in ((128, 64), (64, 32), (32, 3)):
        layers += [nn.BatchNorm2d(a), nn.ReLU(), nn.ConvTranspose2d(a, b, 4, 2, 1, bias=False)]
    return nn.Sequential(*layers, nn.Tanh()).to(DEVICE)


class ResidualCritic(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.first, self.head = nn.Conv2d(3, width, 1), nn.Linear(16 * width, 1)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for conv in self.convs:
            x = F.avg_pool2d(x + F.leaky_relu(conv(x), 0.2), 2)
        return self.head(x.view(len(x), -1)).squeeze(1)


def adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), 5e-4, (0.0, 0.99))


def descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward(inputs=optimiser.param_groups[0]["params"])  # spares the other network's
    optimiser.step()

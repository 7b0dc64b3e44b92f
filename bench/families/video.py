"""Networks for clips."""

from itertools import pairwise

from torch import Tensor, nn


class VideoCritic(nn.Module):
    """A PatchGAN over space and time. Only its first two convs halve the number of frames."""

    def __init__(self, shrink: int = 1) -> None:
        super().__init__()
        widths = [width // shrink for width in (64, 128, 256)]
        layers = [nn.Conv3d(3, widths[0], 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
        for a, b in pairwise(widths):
            conv = nn.Conv3d(a, b, 4, 1 if b == widths[-1] else 2, 1, bias=False)
            layers += [conv, nn.BatchNorm3d(b), nn.LeakyReLU(0.2, inplace=True)]
        self.main = nn.Sequential(*layers, nn.Conv3d(widths[-1], 1, 4, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x).flatten(1)

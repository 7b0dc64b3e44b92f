"""Networks for audio."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrizations

LogitsAndFeatures = tuple[Tensor, list[Tensor]]


class AudioCritic(nn.Module):
    """A row of convs that returns a map of logits, and every layer's features."""

    def __init__(self, convs: list[nn.Module], slope: float) -> None:
        super().__init__()
        self.convs, self.last, self.slope = nn.ModuleList(convs[:-1]), convs[-1], slope

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        features = []
        for conv in self.convs:
            x = F.leaky_relu(conv(x), self.slope)
            features.append(x)
        x = self.last(x)
        return torch.flatten(x, 1, -1), [*features, x]


class PeriodCritic(AudioCritic):
    """One of HiFi-GAN's multi-period critics."""

    def __init__(self, period: int, shrink: int = 1) -> None:
        widths = [1, *(width // shrink for width in (32, 128, 512, 1024))]
        convs = [nn.Conv2d(a, b, (5, 1), (3, 1), (2, 0)) for a, b in pairwise(widths)]
        convs.append(nn.Conv2d(widths[-1], widths[-1], (5, 1), 1, (2, 0)))
        convs.append(nn.Conv2d(widths[-1], 1, (3, 1), 1, (1, 0)))
        super().__init__([nn.utils.weight_norm(conv) for conv in convs], 0.1)
        self.period = period

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        batch, channels, length = x.shape
        if length % self.period:
            x = F.pad(x, (0, self.period - length % self.period), "reflect")
        return super().forward(x.view(batch, channels, -1, self.period))


class ScaleCritic(AudioCritic):
    """One of HiFi-GAN's multi-scale critics, on audio that is halved `scale` times."""

    def __init__(self, scale: int, shrink: int = 1) -> None:
        a, b, c, d = (max(16, width // shrink) for width in (128, 256, 512, 1024))
        grouped = (a, a, 2, 4), (a, b, 2, 16), (b, c, 4, 16), (c, d, 4, 16), (d, d, 1, 16)
        convs = [
            nn.Conv1d(1, a, 15, 1, 7),
            *(nn.Conv1d(i, o, 41, stride, 20, groups=groups) for i, o, stride, groups in grouped),
            nn.Conv1d(d, d, 5, 1, 2),
            nn.Conv1d(d, 1, 3, 1, 1),
        ]
        normalise = nn.utils.weight_norm if scale else nn.utils.spectral_norm
        super().__init__([normalise(conv) for conv in convs], 0.1)
        self.pool = nn.Sequential(*(nn.AvgPool1d(4, 2, 2) for _ in range(scale)))

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        return super().forward(self.pool(x))


class SpectrogramCritic(AudioCritic):
    """One of EnCodec's STFT critics."""

    def __init__(self, window: int = 512, shrink: int = 1) -> None:
        width = 32 // shrink
        convs = [nn.Conv2d(width, width, (3, 9), (1, 2), (d, 4), (d, 1)) for d in (1, 2, 4)]
        convs += [nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, 1, 3, padding=1)]
        first = nn.Conv2d(2, width, (3, 9), padding=(1, 4))
        super().__init__([first, *map(parametrizations.weight_norm, convs)], 0.2)
        self.register_buffer("window", torch.hann_window(window))

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        size = len(self.window)
        options = {"center": False, "normalized": True, "return_complex": True}
        z = torch.stft(x.squeeze(1), size, size // 4, window=self.window, **options)
        return super().forward(torch.stack([z.real, z.imag], 1).transpose(2, 3))


class Committee(nn.ModuleList):
    """Several audio critics on the same input."""

    def forward(self, x: Tensor) -> LogitsAndFeatures:
        logits, features = zip(*[critic(x) for critic in self], strict=True)
        return torch.cat(logits, 1), [value for group in features for value in group]


class DilatedBlock(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()

        def conv(dilation: int) -> nn.Module:
            padding = dilation * (kernel - 1) // 2
            return nn.utils.weight_norm(nn.Conv1d(width, width, kernel, 1, padding, dilation))

        self.dilated = nn.ModuleList(map(conv, (1, 3, 5)))
        self.plain = nn.ModuleList(map(conv, (1, 1, 1)))

    def forward(self, x: Tensor) -> Tensor:
        for dilated, plain in zip(self.dilated, self.plain, strict=True):
            x = x + plain(F.leaky_relu(dilated(F.leaky_relu(x, 0.1)), 0.1))
        return x


class Vocoder(nn.Module):
    """From mel spectrograms to sound. The defaults are the sizes of HiFi-GAN's V1 generator."""

    def __init__(
        self,
        width: int = 512,
        rates: tuple[int, ...] = (8, 8, 2, 2),
        kernels: tuple[int, ...] = (3, 7, 11),
    ) -> None:
        super().__init__()
        self.first = nn.utils.weight_norm(nn.Conv1d(80, width, 7, padding=3))
        self.upsamplers, self.stages = nn.ModuleList(), nn.ModuleList()
        for rate in rates:
            width //= 2
            upsampler = nn.ConvTranspose1d(2 * width, width, 2 * rate, rate, rate // 2)
            self.upsamplers.append(nn.utils.weight_norm(upsampler))
            self.stages.append(nn.ModuleList(DilatedBlock(width, kernel) for kernel in kernels))
        self.last = nn.utils.weight_norm(nn.Conv1d(width, 1, 7, padding=3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for upsampler, blocks in zip(self.upsamplers, self.stages, strict=True):
            x = upsampler(F.leaky_relu(x, 0.1))
            total = blocks[0](x)
            for block in blocks[1:]:
                total += block(x)
            x = total / len(blocks)
        return torch.tanh(self.last(F.leaky_relu(x)))

"""Distributions of layers that resemble those of image and audio GANs."""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

Ints = tuple[int, ...]

# The forward pass's multiply-adds.
SIZES = {"tiny": (1e5, 3e6), "small": (3e6, 3e7), "medium": (3e7, 3e8), "large": (3e8, 2e9)}
MOST_VALUES = 2**23  # in the input, the output or the weight
WIDTHS = 16, 24, 32, 32, 48, 64, 64, 96, 128, 128, 192, 256, 256, 384, 512, 512, 768, 1024
SIDES = 4, 7, 8, 14, 16, 16, 28, 31, 32, 32, 48, 64, 64, 96, 128, 256


class Layer(NamedTuple):
    """A linear layer has no axes."""

    inputs: int
    outputs: int
    sides: Ints = ()
    kernel: Ints = ()
    stride: Ints = ()
    dilation: Ints = ()
    groups: int = 1
    transposed: bool = False
    batch: int = 1
    bias: bool = True
    slope: float | None = None
    channels_last: bool = False

    @property
    def padding(self) -> Ints:
        """What keeps the size, but for the stride."""
        if self.transposed:
            return tuple((k - s) // 2 for k, s in zip(self.kernel, self.stride, strict=True))
        return tuple(d * (k - 1) // 2 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def input_shape(self) -> Ints:
        return self.batch, self.inputs, *self.sides

    @property
    def output_shape(self) -> Ints:
        axes = zip(self.sides, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        sides = (
            (n - 1) * s - 2 * p + k if self.transposed else (n + 2 * p - d * (k - 1) - 1) // s + 1
            for n, k, s, p, d in axes
        )
        return self.batch, self.outputs, *sides

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs // self.groups * math.prod(self.kernel)

    @property
    def multiply_adds(self) -> int:
        positions = self.sides if self.transposed else self.output_shape[2:]
        return self.batch * math.prod(positions) * self.weights

    @property
    def crashes_torch_in_bf16(self) -> bool:
        """In oneDNN's channels-last weight gradient, which the peers take."""
        return len(self.sides) == 2 and self.dilation[0] > 1 and self.inputs % 16 > 0

    def __str__(self) -> str:
        def joined(sizes: Ints) -> str:
            return "x".join(map(str, sizes))

        options = {"k": self.kernel, "s": self.stride, "d": self.dilation, "g": (self.groups,)}
        words = [
            *["transposed"] * self.transposed,
            f"{self.inputs}-{self.outputs}",
            *(
                letter + joined(sizes if len(set(sizes)) > 1 else sizes[:1])
                for letter, sizes in options.items()
                if sizes and (letter == "k" or max(sizes) > 1)
            ),
            *["no bias"] * (not self.bias),
            *[f"slope {self.slope}"] * (self.slope is not None),
            f"on {joined(self.input_shape)}",
            *["channels-last"] * self.channels_last,
        ]
        return " ".join(words)


def between(random: Random, least: int, most: int) -> int:
    """Uniform on a logarithmic scale."""
    return round(least * (most / least) ** random.random())


def channels(random: Random) -> tuple[int, int]:
    """Mostly an inner layer's, and sometimes a network's first or last."""
    width, place = random.choice(WIDTHS), random.random()
    if place < 0.12:
        return random.choice((1, 2, 3, 3)), min(width, 128)
    if place < 0.22:
        return width, random.choice((1, 1, 3))
    return width, min(1024, int(width * random.choice((0.5, 1, 1, 2, 2))))


def on_sound(random: Random, widths: Ints, kernel: int, stride: int, dilation: int = 1) -> Layer:
    return Layer(*widths, (between(random, 32, 32768),), (kernel,), (stride,), (dilation,))


def on_images(random: Random, widths: Ints, kernel: int, stride: int, dilation: int = 1) -> Layer:
    return Layer(
        *widths, *((each, each) for each in (random.choice(SIDES), kernel, stride, dilation))
    )


def on_spectrograms(random: Random, widths: Ints, dilation: int = 1) -> Layer:
    sides = between(random, 16, 200), random.choice((33, 65, 129, 257, 513))
    return Layer(*widths, sides, (3, 9), (1, random.choice((1, 2, 2))), (dilation, 1))


def plain_2d(random: Random) -> Layer:
    use, widths = random.random(), channels(random)
    if use < 0.12:  # a multi-period critic
        sides = between(random, 16, 4096), random.choice((2, 3, 5, 7, 11))
        return Layer(*widths, sides, (5, 1), (random.choice((1, 3, 3)), 1), (1, 1))
    if use < 0.2:
        return on_spectrograms(random, widths)
    filters = {(4, 2): 4, (3, 1): 4, (3, 2): 2, (1, 1): 2, (4, 1): 1, (5, 2): 1, (7, 1): 0.5}
    return on_images(random, widths, *random.choices(list(filters), list(filters.values()))[0])


def plain_1d(random: Random) -> Layer:
    filters = (1, 1), (3, 1), (3, 1), (5, 1), (7, 1), (7, 1), (15, 1), (4, 2), (8, 4), (16, 8)
    return on_sound(random, channels(random), *random.choice(filters))


def grouped(random: Random) -> Layer:
    use, width = random.random(), random.choice((64, 128, 256, 384, 512, 1024))
    if use < 0.45:  # a multi-scale critic
        widths = width, min(1024, width * random.choice((1, 2, 4)))
        layer = on_sound(random, widths, 41, random.choice((1, 2, 4, 4)))
        return layer._replace(groups=random.choice((4, 16, 16, width // 4)))
    if use < 0.85:  # a residual bottleneck
        layer = on_images(random, (width, width), 3, 1)
        return layer._replace(groups=width // random.choice((8, 16, 16, 32)))
    on_what, kernel, stride = random.choice(
        ((on_sound, 7, 1), (on_images, 3, 1), (on_images, 4, 2))
    )
    return on_what(random, (width, width), kernel, stride)._replace(groups=width)


def dilated(random: Random) -> Layer:
    use, widths = random.random(), (random.choice(WIDTHS[:-2]),) * 2
    if use < 0.6:  # a vocoder's residual block
        return on_sound(random, widths, random.choice((3, 7, 11)), 1, random.choice((3, 5, 9)))
    if use < 0.8:
        return on_spectrograms(random, widths, random.choice((2, 4)))
    return on_images(random, widths, 3, 1, random.choice((2, 4)))


def transposed(random: Random) -> Layer:
    width = random.choice(WIDTHS)
    if random.random() < 0.4:
        stride = random.choice((2, 2, 4, 8))
        layer = on_sound(random, (width, width // 2), 2 * stride, stride)
    else:
        outputs = random.choice((3, width // 2, width // 2, width // 2, width))
        layer = on_images(random, (width, outputs), random.choice((4, 4, 4, 3)), 2)
    return layer._replace(transposed=True)


def linear(random: Random) -> Layer:
    features = 100, 128, 256, 512, 512, 784, 1000, 1024, 2048, 4096, 8192
    return Layer(random.choice(features), random.choice((1, 1, *features)))


def on_clips(random: Random) -> Layer:
    side = random.choice((4, 8, 16, 16, 32, 32, 64))
    filters = (
        ((4, 4, 4), (2, 2, 2)),
        ((4, 4, 4), (1, 2, 2)),
        ((3, 3, 3), (1, 1, 1)),
        ((3, 3, 3), (1, 1, 1)),
        ((3, 3, 3), (1, 2, 2)),
        ((1, 3, 3), (1, 1, 1)),
        ((3, 1, 1), (1, 1, 1)),
    )
    sides = random.choice((4, 8, 16)), side, side
    return Layer(*channels(random), sides, *random.choice(filters), (1, 1, 1))


KINDS: dict[str, Callable[[Random], Layer]] = {
    "2d": plain_2d,
    "1d": plain_1d,
    "grouped": grouped,
    "dilated": dilated,
    "transposed": transposed,
    "linear": linear,
    "3d": on_clips,
}


def draw_layer(random: Random, kind: str, size: str) -> Layer:
    least, most = SIZES[size]
    while True:
        layer = KINDS[kind](random)
        batches = (1, 2, 4, 8, 16, 32, 64) if layer.sides else (8, 16, 32, 64, 128, 256, 512)
        layer = layer._replace(
            batch=random.choice(batches),
            bias=random.random() < 0.8,
            slope=random.choice((0.2, 0.2, 0.1, 0.0, None)) if layer.outputs > 3 else None,
            channels_last=len(layer.sides) > 1 and random.random() < 0.4,
        )
        values = math.prod(layer.input_shape), math.prod(layer.output_shape), layer.weights
        fits = max(values) <= MOST_VALUES and layer.outputs % layer.groups == 0
        if fits and least <= layer.multiply_adds < most:
            return layer

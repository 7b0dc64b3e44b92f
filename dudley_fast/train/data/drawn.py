"""Small pictures that the trainer draws itself, so that a first run needs no download."""

import math
import random

import numpy as np
from PIL import Image, ImageDraw

OVERSAMPLING = 4


def draw_shape(dice: random.Random, size: int) -> Image.Image:
    """A ring, a square, a triangle or a cross, in white on black."""
    side = size * OVERSAMPLING
    x, y = (side * dice.uniform(0.46, 0.54) for _ in range(2))
    radius, turn = side * dice.uniform(0.3, 0.4), dice.uniform(-0.15, 0.15)
    stroke = round(side * dice.uniform(0.08, 0.11))

    def corners(count: int, start: float, reach: float) -> list[tuple[float, float]]:
        angles = [turn + start + 2 * math.pi * corner / count for corner in range(count)]
        return [(x + reach * math.sin(angle), y - reach * math.cos(angle)) for angle in angles]

    picture = Image.new("L", (side, side))
    pen = ImageDraw.Draw(picture)
    match dice.randrange(4):
        case 0:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), outline=255, width=stroke)
        case 1:
            pen.polygon(corners(4, math.pi / 4, 1.25 * radius), outline=255, width=stroke)
        case 2:
            pen.polygon(corners(3, 0, 1.15 * radius), fill=255)
        case _:
            ends = corners(4, 0, radius)
            pen.line(ends[::2], fill=255, width=stroke)
            pen.line(ends[1::2], fill=255, width=stroke)
    return picture.reduce(OVERSAMPLING)


def draw_shapes(count: int, seed: int, size: int) -> np.ndarray:
    """uint8, (count, 1, size, size)."""
    dice = random.Random(seed)
    return np.stack([np.asarray(draw_shape(dice, size))[None] for _ in range(count)])

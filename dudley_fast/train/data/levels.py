"""Which stored numbers are black and white, judged by all of a data set's values of one type."""

import math
from collections import Counter

import numpy as np

from ..errors import RunError

BIT_DEPTHS = (8, 10, 12, 14, 16)


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Rounds in the precision of `values`, which are floats."""
    scaled: np.ndarray = (values - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)


class Levels:
    def __init__(self) -> None:
        self.low, self.high, self.place, self.dtype = math.inf, -math.inf, "", np.dtype(np.uint8)
        self.peak_bits: Counter[int] = Counter()  # images, by the bits of their brightest value

    def see(self, place: str, images: np.ndarray) -> None:
        peaks = images.max(tuple(range(1, images.ndim))).astype(np.float64)
        low, high = float(images.min()), float(peaks.max())
        if not math.isfinite(high - low):
            raise RunError(f"{place} has values from {low:g} to {high:g}, which are not finite")
        if high > self.high or low < min(self.low, 0):
            self.place = place
        self.low, self.high, self.dtype = min(self.low, low), max(self.high, high), images.dtype
        self.peak_bits.update(np.ceil(np.log2(peaks[peaks > 0])).astype(int).tolist())

    def black_and_white(self) -> tuple[int, int]:
        """The narrowest usual range that holds the values."""
        ranges = [(0, 1), (-1, 1)]
        depths, slack = ((8,), 0.01) if self.dtype.kind == "f" else (BIT_DEPTHS, 0)
        # Bytes end at 255. Wider numbers that end far below that have some other scale.
        if self.dtype.itemsize == 1 or self.high >= 64:
            ranges += [(0, 2**bits - 1) for bits in depths]
        for black, white in ranges:
            if black - slack <= self.low and self.high <= white + slack:
                self.check_brightness(white)
                return black, white
        raise RunError(
            f"{self.place} has values from {self.low:g} to {self.high:g}, so white is unknown; "
            "scale them to 0..255, 0..1 or -1..1"
        )

    def check_brightness(self, white: int) -> None:
        dark = sum(n for bits, n in self.peak_bits.items() if bits <= white.bit_length() - 4)
        is_inferred = white > (1 if self.dtype.kind == "f" else 255)
        if is_inferred and 4 * dark > self.peak_bits.total():
            raise RunError(
                f"{self.place} has values up to {self.high:g}, but {dark:,} of the images stay "
                "below a sixteenth of that depth and would be nearly black; "
                "scale them all to 0..255"
            )

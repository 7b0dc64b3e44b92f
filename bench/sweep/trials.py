"""A trial is a drawn layer and one way to use it. A seed's layer number n is always the same."""

from collections.abc import Collection, Iterator
from itertools import islice
from random import Random
from typing import NamedTuple

from .layers import KINDS, SIZES, Layer, draw_layer

# Seven kinds and four sizes, so that every 28 layers hold each pair of them.
KINDS_IN_TURN = "2d", "1d", "grouped", "dilated", "transposed", "linear", "2d"
APART = "3d"  # a series of its own, for when it alone is named
AXES = {
    "kind": tuple(KINDS),
    "size": tuple(SIZES),
    "format": ("contiguous", "channels-last"),
    "interface": ("layer", "functional", "accelerate"),
    "order": ("first", "second", "no_grad"),
    "precision": ("fp32", "bf16"),
}
# The draw of a plain run.
DROP_IN = {"count": 56, "seed": 0, "words": ("layer", "first", "fp32")}
SEARCHED_LAYERS = 10_000


class Trial(NamedTuple):
    number: int
    layer: Layer
    weight_norm: str | None  # of the stock layer: "hook" or "parametrization"
    kind: str
    size: str
    format: str
    interface: str
    order: str
    precision: str

    @property
    def tags(self) -> list[str]:
        return [getattr(self, axis) for axis in AXES]

    @property
    def name(self) -> str:
        return "-".join([str(self.number), *self.tags])

    def __str__(self) -> str:
        return f"{self.layer}, no weight norm" if self.weight_norm is None else str(self.layer)


def allowed_by(words: Collection[str]) -> dict[str, list[str]]:
    """On each axis, the values that are named, or else all."""
    known = [value for values in AXES.values() for value in values]
    if unknown := [word for word in words if word not in known and not word.isdecimal()]:
        raise ValueError(
            f"{unknown[0]!r} is neither a layer's number nor one of {', '.join(known)}"
        )
    return {
        axis: [value for value in values if value in words] or list(values)
        for axis, values in AXES.items()
    }


def matching(seed: int, numbers: Collection[int], allowed: dict[str, list[str]]) -> Iterator[Trial]:
    for number in numbers:
        kind = APART if allowed["kind"] == [APART] else KINDS_IN_TURN[number % len(KINDS_IN_TURN)]
        size = AXES["size"][number % len(SIZES)]
        if kind not in allowed["kind"] or size not in allowed["size"]:
            continue
        random = Random(f"{seed} {number}")
        layer = draw_layer(random, kind, size)
        norm = random.choice(("hook", "parametrization", None, None))
        ways = [random.choice(allowed[axis]) for axis in ("interface", "order", "precision")]
        if ways[2] == "bf16" and layer.crashes_torch_in_bf16:
            continue
        if (layout := AXES["format"][layer.channels_last]) in allowed["format"]:
            # Of torch's two weight norms, the hook takes the host less time.
            norm = norm if ways[0] == "accelerate" else "hook"
            yield Trial(number, layer, norm, kind, size, layout, *ways)


def draw_trials(count: int, seed: int, words: Collection[str] = ()) -> list[Trial]:
    numbers = [int(word) for word in words if word.isdecimal()] or range(SEARCHED_LAYERS)
    if trials := list(islice(matching(seed, numbers, allowed_by(words)), count)):
        return trials
    raise ValueError(f"no layer is {' and '.join(words)}")

"""A plan: the steps that one Function runs, and which of their results it returns."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .geometry import Geometry, Size
from .steps import SOURCE, ConvStep


class Output(NamedTuple):
    step: int
    ndim: int = 4
    planar: bool | None = None  # None: as the input is
    written: bool = True  # the caller may write to it
    any_format: bool = False  # nothing can tell, so `planar` is only a preference
    summed: bool = False  # a BatchNorm follows the last step, and can use its sums by channel


class Sizes(NamedTuple):
    """A plan's work on one input."""

    geometries: tuple[Geometry, ...]
    conv_inputs: tuple[tuple[int, ...], ...]  # their shapes. A transposed conv's is its output
    planar_outputs: bool  # whether every output may be
    planar_input: bool = True

    @property
    def activations(self) -> int:
        return sum(map(math.prod, self.conv_inputs))

    @property
    def weights(self) -> int:
        return sum(math.prod(geometry.weight_shape) for geometry in self.geometries)


class Plan:
    """Made by `plan_of`, and compared by identity, which costs a warm call nothing."""

    def __init__(
        self,
        steps: tuple[ConvStep, ...],
        outputs: tuple[Output, ...],
        from_outside: bool,
        source_slope: float | None,
    ) -> None:
        self.steps, self.outputs, self.from_outside = steps, outputs, from_outside
        self.slopes = *(step.slope for step in steps), source_slope  # so `SOURCE` indexes it too
        self.starts_with_linear = steps[0].geometry.is_linear
        self.residual_readers = {
            step.residual: k for k, step in enumerate(steps) if step.residual is not None
        }
        self.shortcut_readers = {
            step.shortcut: k for k, step in enumerate(steps) if step.shortcut is not None
        }
        self.sources = tuple(
            k - 1 if step.shortcut is None else step.shortcut for k, step in enumerate(steps)
        )
        self.source_readers = [k for k, s in enumerate(steps) if k == 0 or s.reaches_back_past(0)]
        blurred = [k for k, step in enumerate(steps) if step.blur]
        # From the end of the flat parameters, of the plain weights and of the prepared filters.
        self.taps_places = {k: n - len(blurred) for n, k in enumerate(blurred)}
        counts = [1 + step.normed + step.biased for step in steps]
        ends = list(itertools.accumulate(counts, initial=0))
        self.operand_count = ends[-1] + len(blurred)
        # Where each step's operands lie among the flat parameters.
        self.places = tuple(itertools.starmap(slice, itertools.pairwise(ends)))
        starts = list(zip(steps, ends, strict=False))
        self.norm_places = tuple((at, at + 1) if step.normed else () for step, at in starts)
        self.plain_weight_places = (
            *(at for step, at in starts if not step.computes_its_weight),
            *range(ends[-1], self.operand_count),
        )
        self.source_places = tuple(  # those of what a step computes its weight from
            norms or (at,) * step.computes_its_weight
            for (step, at), norms in zip(starts, self.norm_places, strict=True)
        )

    def for_input(self, shape: Sequence[int]) -> "Plan":
        """Itself, or for clips a plan whose steps know their numbers of frames."""
        if len(shape) < 5:
            return self
        counts, steps = {SOURCE: shape[2]}, list(self.steps)
        for k, step in enumerate(self.steps):
            if (frames := step.geometry.frames) is not None:
                frames = frames._replace(inputs=counts[self.sources[k]])
                if min(frames.inputs, frames.outputs) < 1:
                    raise ValueError(
                        f"x has {frames.inputs} frames: too few for a kernel "
                        f"that spans {frames.reach}"
                    )
                counts[k] = frames.outputs
                steps[k] = step._replace(geometry=step.geometry._replace(frames=frames))
        return plan_of(tuple(steps), self.outputs, self.from_outside, self.slopes[SOURCE])

    def output_form(self, output: Output) -> tuple[int, int]:
        """Its numbers of dimensions and of frames."""
        return output.ndim, self.steps[output.step].geometry.frame_counts[1]

    def sizes(self, size: Size) -> list[tuple[Size, Size]]:
        """Those of what each step's conv reads and makes, for an input of this `size`."""
        results, pairs = {SOURCE: size}, []
        for k, step in enumerate(self.steps):
            size = results[self.sources[k]]
            size = step.blur.output_size(size) if step.blur else size
            results[k] = step.output_size(size)
            pairs.append((size, results[k]))
        return pairs


@lru_cache(4096)
def plan_of(
    steps: tuple[ConvStep, ...],
    outputs: tuple[Output, ...],
    from_outside: bool = True,
    source_slope: float | None = None,
) -> Plan:
    """`from_outside`: the input's gradient may go further than the model's own parameters.

    `source_slope` is that of an activation before the first step.
    """
    returned = [output.step for output in outputs]
    if returned != sorted(set(returned)) or returned[-1] != len(steps) - 1:
        raise ValueError(f"outputs must ascend to the last step, but are those of {returned}")
    residuals = [(step.residual, k) for k, step in enumerate(steps) if step.residual is not None]
    if len(dict(residuals)) < len(residuals) or not all(SOURCE <= j < k for j, k in residuals):
        raise ValueError(f"each residual must be another earlier step's, but they are {residuals}")
    shortcuts = [(step.shortcut, k) for k, step in enumerate(steps) if step.shortcut is not None]
    are_earlier = all(SOURCE <= j < k - 1 and steps[k].residual is None for j, k in shortcuts)
    if len(dict(shortcuts)) < len(shortcuts) or not are_earlier:
        raise ValueError(f"each shortcut must pass another step by, but they are {shortcuts}")
    if steps[0].blur:
        raise ValueError("a blur before the first step is no part of a plan")
    return Plan(steps, outputs, from_outside, source_slope)

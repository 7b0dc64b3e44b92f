"""A plan's forward pass by ops that autograd follows."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from .. import reference
from ..plan.plans import Plan
from ..plan.steps import SOURCE
from .operands import layers_of, taps_of

Op = Callable[[int, Tensor], Tensor]  # for the step of that number


def walked(
    plan: Plan, x: Tensor, read: Op, affine: Op, activated: Op, steps: int | None = None
) -> list[Tensor]:
    """The activated source, and the first `steps`' results. `read` applies a step's blur."""
    sums, results = {SOURCE: x}, [activated(SOURCE, x)]
    for k, step in enumerate(plan.steps[:steps]):
        z = affine(k, read(k, results[plan.sources[k] + 1]))
        z = z if step.shortcut is None else z + results[k]
        sums[k] = z if step.residual is None else z + sums[step.residual]
        results.append(activated(k, sums[k]))
    return results


def stock_blur(plan: Plan, parameters: Sequence[Tensor], k: int, x: Tensor) -> Tensor:
    blur = plan.steps[k].blur
    return reference.resample(x, taps_of(plan, k, parameters, x.dtype), blur) if blur else x


def stock_results(plan: Plan, images: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    layers = layers_of(plan, parameters)

    def affine(k: int, x: Tensor) -> Tensor:
        return reference.step(x, layers[k]._replace(slope=None), plan.steps[k].output_padding)

    read = partial(stock_blur, plan, parameters)
    return walked(plan, images, read, affine, lambda k, z: reference.activated(z, plan.slopes[k]))

"""A plan's forward pass by ops that autograd follows."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .. import reference
from ..plan.plans import Plan
from ..plan.steps import SOURCE
from .passes import layers_of

Op = Callable[[int, Tensor], Tensor]  # for the step of that number


def walked(
    plan: Plan, x: Tensor, affine: Op, activated: Op, steps: int | None = None
) -> list[Tensor]:
    """The first `steps`' inputs, and the last one's result."""
    sums, results = {SOURCE: x}, [activated(SOURCE, x)]
    for k, step in enumerate(plan.steps[:steps]):
        z = affine(k, results[k])
        sums[k] = z if step.residual is None else z + sums[step.residual]
        results.append(activated(k, sums[k]))
    return results


def stock_results(plan: Plan, images: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    layers = layers_of(plan, parameters)

    def affine(k: int, x: Tensor) -> Tensor:
        return reference.step(x, layers[k]._replace(slope=None), plan.steps[k].output_padding)

    return walked(plan, images, affine, lambda k, z: reference.activated(z, plan.slopes[k]))

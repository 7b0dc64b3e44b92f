"""From the steps' partial weight gradients to the gradients of a plan's parameters."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from .. import reference
from ..specs import Layer
from .passes import Partials, Passes, Tensors
from .saved import changed_parameter


def zero_the_biases(
    passes: Passes, grads: list[Tensor | None], steps: Iterable[int], masks: Tensors, like: Tensor
) -> None:
    """For `steps` that only a penalty reaches, through these `masks`.

    A mask depends on the biases below it with zero derivative. Eager gives those zeros rather
    than None, and optimisers and DDP tell the two apart.
    """
    top_mask = max((k for k, mask in enumerate(masks) if mask is not None), default=-1)
    for k in steps:
        if passes.plan.steps[k].biased and k <= top_mask:
            shape, dtype, _ = passes.marks[place := passes.plan.places[k].stop - 1]
            grads[place] = like.new_zeros(shape, dtype=dtype)


def parameter_grads(
    passes: Passes,
    wanted: Sequence[int],
    partials: dict[int, Partials],
    sources: Sequence[Tensor],
    plain_weights: Sequence[Tensor],
) -> list[Tensor | None]:
    """In the order of the flat parameters. `sources` are as `Parameters` gives them."""
    plan = passes.plan
    places = [place for k in wanted for place in plan.source_places[k]]
    if not passes.have_their_forms(places, sources):
        raise changed_parameter()
    known = dict(zip((*places, *plan.plain_weight_places), (*sources, *plain_weights), strict=True))
    layers = []
    for k in partials:
        step, start = plan.steps[k], plan.places[k].start
        g = known[start + 1] if step.normed else None
        layers.append(Layer(step.geometry, None, known[start], g, gains=step.gains))
    grads: list[Tensor | None] = [None] * plan.operand_count
    projected = (
        passes.backend.project(layers, [each for each, _ in partials.values()]) if layers else []
    )
    for k, (d_v, d_g, d_bias) in zip(partials, projected, strict=True):
        step, (_, apart) = plan.steps[k], partials[k]
        if apart is not None:
            dtype = passes.marks[plan.places[k].start][1]
            d_bias = reference.scaled(apart, step.gains.bias).to(dtype).detach()
        grads[plan.places[k]] = [d_v, *[d_g] * step.normed, *[d_bias] * step.biased]
    return grads

"""Backward passes that autograd can differentiate again, or that take gradients with no address.

They serve weight gradients under `create_graph`, orders past the second, and vectorised Jacobians.
None is bound.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from .. import reference
from ..binding import Saved, in_plain_copy
from ..layout import as_images, from_images
from ..plan.steps import SOURCE
from ..specs import Layer
from . import primitives, resampling
from .engine import Grads, checked_grads, differentiate_again, wanted_grads
from .features import Features
from .operands import layers_of
from .passes import Passes, Tensors
from .primitives import Gate, PreparedWeight, Site, WithHistory
from .saved import Parameters, changed_parameter, opened
from .walking import stock_results, walked


def check_parameters(passes: Passes, parameters: Parameters, places: Sequence[int]) -> None:
    """Raises unless these parameters are as the forward pass saw them."""
    tensors = parameters.unchanged(places)
    if not passes.have_their_forms(places, list(map(in_plain_copy, tensors))):
        raise changed_parameter()


def differentiate_plan(
    ctx: Any,
    function: Callable[..., Sequence[Tensor]],
    sources: Sequence[Tensor],
    plain_weights: Sequence[Tensor],
    grads: Tensors,
) -> Grads:
    """`differentiate_again`, for a `function` of `sources` and the flat parameters."""
    plan = ctx.passes.plan
    others = sorted(set(range(plan.operand_count)) - set(plan.plain_weight_places))
    check_parameters(ctx.passes, ctx.parameters, others)
    inputs = *sources, *ctx.parameters.with_plain(plain_weights)
    grads, _ = checked_grads(ctx, grads)
    return differentiate_again(function, inputs, wanted_grads(ctx, inputs), grads)


def stock_backward(ctx: Any, saved: Saved, dys: Tensors) -> Grads:
    """That of `Stack`, by PyTorch's own ops."""
    plan, (_, plain_weights, _, (x, _)) = ctx.passes.plan, opened(saved)

    def stock(x: Tensor, *parameters: Tensor) -> list[Tensor]:
        results = stock_results(plan, as_images(x), parameters)
        return [from_images(results[o.step + 1], *plan.output_form(o)) for o in plan.outputs]

    return differentiate_plan(ctx, stock, [x], plain_weights, dys)


class Primitives:
    """A plan's steps as differentiable primitives, on the weights and masks of its forward pass."""

    def __init__(self, ctx: Any, layers: Sequence[Layer], filters: Any, masks: Tensors) -> None:
        passes = self.passes = ctx.passes
        self.layers = list(map(reference.with_gains_applied, layers))
        self.filters, self.masks, self.sites, self.weights = filters, masks, [], []
        for k, (geometry, _, v, g, *_) in enumerate(self.layers):
            transposed = passes.plan.steps[k].transposed
            size, planar = passes.input_size(k), passes.planar_input and k == 0
            self.sites.append(Site(passes.backend, geometry, size, planar and not transposed))
            check = partial(check_parameters, passes, ctx.parameters, passes.plan.norm_places[k])
            values = partial(passes.backend.weight_of, filters[k])
            self.weights.append(PreparedWeight.apply(v, g, values, check))

    def gated(self, k: int, values: Tensor, *biases: Tensor) -> Tensor:
        if (mask := self.masks[k]) is None:
            return values
        slope, backend = self.passes.plan.slopes[k], self.passes.backend
        result: Tensor = Gate.apply(values, mask.detach(), slope, backend, *biases)
        return result

    def blurred(self, k: int, x: Tensor, backwards: bool = False) -> Tensor:
        passes, backend = self.passes, self.passes.backend
        if (blur := passes.plan.steps[k].blur) is None:
            return x
        blur = passes.adjoint_blur(k) if backwards else blur
        site = resampling.Site(backend, blur, x.shape, backend.planar)
        return resampling.resampled(site, x, self.filters[passes.plan.taps_places[k]].detach())

    def affine(self, k: int, x: Tensor) -> Tensor:
        z, bias = self.product(k, x, self.passes.plan.steps[k].transposed), self.layers[k].bias
        return z if bias is None else z + bias.to(z.dtype).view(-1, 1, 1)

    def deltas(
        self, entering: dict[int, Tensor], lowest: int, features: Features | None = None
    ) -> dict[int, Tensor]:
        top = max(entering)
        top_mask = max((k for k in range(top + 1) if self.masks[k] is not None), default=-1)
        biases = [layer.bias for layer in self.layers[: top_mask + 1] if layer.bias is not None]
        deltas: dict[int, Tensor] = {}
        watched = features.watched() if features else {}
        for k in reversed(range(lowest, top + 1)):
            dy = entering[k] if k == top else self.result_grad(k, deltas)
            dy = dy + entering[k] if k < top and k in entering else dy
            if features and k in watched:
                dy = features.shown(watched[k], dy, entering.get(k))
            deltas[k] = self.with_residual(
                k, self.gated(k, dy, *(biases if k == top_mask else ())), deltas
            )
        return deltas

    def result_grad(self, k: int, deltas: dict[int, Tensor]) -> Tensor:
        """From the steps that read or add step `k`'s result."""
        plan, dy = self.passes.plan, deltas[k + 1]
        dy = self.input_grad(k + 1, dy) if plan.steps[k + 1].shortcut is None else dy
        reader = plan.shortcut_readers.get(k)
        return dy + self.input_grad(reader, deltas[reader]) if reader in deltas else dy

    def with_residual(self, k: int, delta: Tensor, deltas: dict[int, Tensor]) -> Tensor:
        reader = self.passes.plan.residual_readers.get(k)
        return delta + deltas[reader] if reader in deltas else delta

    def source_grad(self, deltas: dict[int, Tensor]) -> Tensor:
        dx = self.with_residual(
            SOURCE, self.gated(SOURCE, self.result_grad(SOURCE, deltas)), deltas
        )
        return dx.reshape(self.passes.source_shape)

    def input_grad(self, k: int, delta: Tensor) -> Tensor:
        dx = self.product(k, delta, not self.passes.plan.steps[k].transposed)
        return self.blurred(k, dx, backwards=True)

    def product(self, k: int, images: Tensor, transposed: bool) -> Tensor:
        conv = primitives.input_grad if transposed else primitives.conv
        return conv(images, self.weights[k], self.sites[k])

    def weight_grad(self, k: int, x: Tensor, delta: Tensor) -> Tensor:
        operands = (delta, x) if self.passes.plan.steps[k].transposed else (x, delta)
        return primitives.weight_grad(*operands, self.sites[k])


def recorded_backward(
    ctx: Any, saved: Saved, dys: Tensors, want_x: bool, wanted: Sequence[int]
) -> Grads:
    """That of `Stack` under `create_graph`, or with a watched feature."""
    dys, is_plain = checked_grads(ctx, dys)
    if not is_plain:
        return stock_backward(ctx, saved, dys)
    passes, plan, highest = ctx.passes, ctx.passes.plan, max(wanted, default=0)
    (filters, _), plain_weights, masks, (x, seen) = opened(saved)
    layers = layers_of(plan, ctx.parameters.with_plain(plain_weights))
    biases = [plan.places[k].stop - 1 for k in range(highest) if plan.steps[k].biased]
    norms = [place for k in wanted for place in plan.norm_places[k]]
    check_parameters(passes, ctx.parameters, norms + biases)
    steps = Primitives(ctx, layers, filters, masks)

    inputs: dict[int, Tensor] = {}

    def as_it_was(k: int, source: Tensor) -> Tensor:
        """Weight gradients need each layer's input with its old values, and with its history."""
        y, values = steps.blurred(k, source), seen[k]
        inputs[k] = y if values is None else WithHistory.apply(values.detach(), y)
        return inputs[k]

    results = walked(plan, as_images(x), as_it_was, steps.affine, steps.gated, highest)
    as_it_was(highest, results[plan.sources[highest] + 1])
    grads: list[Tensor | None] = [None] * plan.operand_count
    lowest = 0 if want_x else min([*wanted, *(ctx.features.watched() if ctx.features else ())])
    deltas = steps.deltas(passes.entering(dys), lowest, ctx.features)
    for k in set(wanted) & set(deltas):
        (_, _, v, g, bias, gains), delta = layers[k], deltas[k]
        d_v, d_g = primitives.parameter_grads(steps.weight_grad(k, inputs[k], delta), v, g)
        found = [reference.scaled(d_v, gains.weight), d_g]
        if bias is not None:
            found.append(reference.scaled(delta.sum((0, 2, 3), dtype=bias.dtype), gains.bias))
        grads[plan.places[k]] = [grad for grad in found if grad is not None]
    return steps.source_grad(deltas) if want_x else None, *grads


def differentiate_input_gradient(
    ctx: Any, saved: Saved, dys: Sequence[Tensor], grads: Tensors
) -> Grads:
    """The backward pass of `InputGradient`."""
    passes, ((filters, _), plain_weights, masks, _) = ctx.passes, opened(saved)

    def input_gradient(*operands: Tensor) -> Sequence[Tensor]:
        layers = layers_of(passes.plan, operands[len(dys) :])
        steps = Primitives(ctx, layers, filters, masks)
        pairs = zip(ctx.steps, operands, strict=False)
        deltas = steps.deltas({k: dy.reshape(passes.shapes[k + 1]) for k, dy in pairs}, 0)
        dx = steps.source_grad(deltas)
        s = reference.widened(dx.new_zeros(len(dx)))
        for k, delta in deltas.items() if grads[1:] else ():
            if (bias := steps.layers[k].bias) is not None:
                s = s + (reference.widened(delta).sum((2, 3)) * bias).sum(1)
        return (dx, s)[: len(grads)]

    dys = list(map(in_plain_copy, dys))
    return differentiate_plan(ctx, input_gradient, dys, plain_weights, grads)

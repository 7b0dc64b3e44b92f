"""The passes over a plan's steps, outside autograd. A delta is a pre-activation's gradient.

    forward           a_l = m_l z_l, where z_l = W_l a_(l-1) + b_l + any residual z_j; the masks m
    deltas            delta_l = m_l (W_(l+1)^T delta_(l+1) + the gradient of a_l as an output)
                                + the delta of any step that takes z_l as its residual
    tangent           u_l = m_l (W_l u_(l-1) + c b_l), the derivative of the deltas' pass
    weight gradients  wgrad(a_(l-1), delta_l) for a loss, wgrad(u_(l-1), delta_l) for a penalty

Every Function is made of these, and so is every way to take R1.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import checks, reference
from ..backends import Backend
from ..backends.interface import Filters
from ..layout import as_images, from_images, looks_planar
from ..plan.geometry import Size
from ..plan.plans import Output, Plan, Sizes
from ..plan.steps import SOURCE
from ..specs import Epilogue, Layer, Pair, PartialGrads, Result
from .engine import will_use
from .saved import changed_parameter

Tensors = Sequence[Tensor | None]  # one for each step, or for each output
Partials = tuple[PartialGrads, Tensor | None]  # and the bias's gradient, if it is not among them


def layers_of(plan: Plan, parameters: Sequence[Tensor]) -> list[Layer]:
    layers = []
    for step, place in zip(plan.steps, plan.places, strict=True):
        v, *others = parameters[place]
        g, bias = others[0] if step.normed else None, others[-1] if step.biased else None
        layers.append(Layer(step.geometry, step.slope, v, g, bias, step.gains))
    return layers


def mark_of(parameter: Tensor) -> tuple[Any, ...]:
    return parameter.shape, parameter.dtype, parameter.device


class Passes:
    """A plan on one back end, for operands whose shapes have been checked. It holds no tensor."""

    def __init__(
        self, plan: Plan, backend: Backend, x: Tensor, parameters: Sequence[Tensor]
    ) -> None:
        images = as_images(x)
        self.plan, self.dtype = plan, x.dtype
        self.source_shape, self.planar_input = x.shape, looks_planar(images)
        self.marks = list(map(mark_of, parameters))
        learns = (any(each.requires_grad for each in parameters[at]) for at in plan.places)
        self.learning_steps = tuple(k for k, it_does in enumerate(learns) if it_does)
        self.is_frozen = [not parameters[at.start].requires_grad for at in plan.places]
        self.shapes: list[tuple[int, ...]] = [tuple(images.shape)]  # each step's input, and more
        for k, step in enumerate(plan.steps):
            checks.conv_input(self.shapes[k][1], self.input_size(k), step)
            self.shapes.append((len(x), step.out_channels, *step.output_size(self.input_size(k))))
            if step.residual is not None and self.shapes[step.residual + 1] != self.shapes[-1]:
                shapes = self.shapes[step.residual + 1], self.shapes[-1]
                raise RuntimeError(f"a residual sum's terms must have one shape, not {shapes}")
        sizes = Sizes(
            tuple(step.geometry for step in plan.steps),
            tuple(self.shapes[k + step.transposed] for k, step in enumerate(plan.steps)),
            all(each.any_format or self.is_planar(each) for each in plan.outputs),
            self.planar_input,
        )
        self.backend = backend.for_plan(sizes)
        self.gives_sums = plan.outputs[-1].summed and self.backend.waits_on_launches

    def wanted_steps(self, edges: Sequence[Any]) -> tuple[int, ...]:
        """Those of which any parameter's gradient will be used. `edges` lead to the parameters."""
        places, steps = self.plan.places, self.learning_steps
        # Under `autograd.grad`, each yes costs a C++ exception, so the two ends answer for all.
        for k in steps[:: len(steps) - 1 or 1]:
            if not any(map(will_use, edges[places[k]])):
                return tuple([k for k in steps if any(map(will_use, edges[places[k]]))])
        return steps

    def input_size(self, k: int) -> Size:
        return self.shapes[k][2], self.shapes[k][3]

    def is_planar(self, output: Output) -> bool:
        planar = self.planar_input if output.planar is None else output.planar
        return planar or output.ndim < 3

    def have_their_forms(self, places: Sequence[int], parameters: Sequence[Tensor]) -> bool:
        return list(map(mark_of, parameters)) == [self.marks[place] for place in places]

    def filters(self, layers: Sequence[Layer], source_learns: bool | None) -> list[Filters]:
        """`source_learns` is None where no backward pass will follow."""
        # A back end takes a bias to have one value a filter.
        pairs = zip(self.plan.steps, layers, strict=True)
        layers = [layer._replace(bias=None) if step.transposed else layer for step, layer in pairs]
        filters = self.backend.prepare(layers, self.dtype)
        for k, layer in enumerate(layers if source_learns is not None else ()):
            # After a change to a normalised `v`, only an input's gradient is still possible.
            outlives_v = (source_learns and self.plan.from_outside) or self.is_frozen[k]
            if layer.gains.weight != 1 or (outlives_v and layer.g is not None):
                filters[k] = self.backend.lasting_filters(filters[k], layer)
        return filters

    def for_tangent(
        self, layers: Sequence[Layer], filters: Sequence[Filters]
    ) -> tuple[list[Filters], Tensors]:
        """Filters for two forward passes, and the biases, which eager's backward never reads."""
        shared = list(filters)
        for k, step in enumerate(self.plan.steps):
            if not step.transposed:
                shared[k] = self.backend.shared_filters(filters[k], step.geometry, self.shapes[k])
        return shared, [self.computed_bias(k, layer, shared) for k, layer in enumerate(layers)]

    def computed_bias(self, k: int, layer: Layer, filters: Sequence[Filters]) -> Tensor | None:
        """A copy, with its gain."""
        if layer.bias is None:
            return None
        if self.plan.steps[k].transposed:
            return layer.bias * layer.gains.bias
        return self.backend.computed_bias(filters[k], layer.bias, layer.gains.bias)

    def applied(
        self,
        k: int,
        filters: Sequence[Filters],
        x: Tensor,
        epilogue: Epilogue,
        sums: dict[int, Tensor],
    ) -> Result:
        """Step `k`. It takes its residual out of `sums`, and leaves its own sum if that is one."""
        step, is_residual = self.plan.steps[k], k in self.plan.residual_readers
        addend = None if step.residual is None else sums.pop(step.residual)
        epilogue = epilogue._replace(addend=addend, keep_sum=is_residual and step.slope is not None)
        if step.transposed:
            size = self.input_size(k + 1)
            result = self.backend.input_grad(x, filters[k], step.geometry, size, epilogue)
        else:
            result = self.backend.conv(x, filters[k], step.geometry, epilogue)
        if is_residual:
            sums[k] = result.values if result.kept_sum is None else result.kept_sum
        return result

    def entered(self, x: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """The input, and the `sums` for `applied`."""
        if SOURCE not in self.plan.residual_readers:
            return x, {}
        x = self.backend.arrange(x)
        return x, {SOURCE: x}

    def forward(
        self,
        layers: Sequence[Layer],
        filters: Sequence[Filters],
        x: Tensor,
        keeps_masks: bool,
        keeps_inputs: bool,
    ) -> tuple[tuple[Tensor, ...], Tensors, Tensors]:
        """The outputs, the masks with the input's last, and the inputs of the steps that learn.

        If it `gives_sums`, they follow the outputs.
        """
        returned = {output.step: output for output in self.plan.outputs}
        outputs, masks, inputs, source_mask = [], [], [], None
        x, sums = self.entered(x)
        if (slope := self.plan.slopes[SOURCE]) is not None:
            x, source_mask, *_ = self.backend.activate(x, slope, keeps_masks)
        for k, layer in enumerate(layers):
            inputs.append(x if keeps_inputs and k in self.learning_steps else None)
            output, is_last = returned.get(k), k == len(layers) - 1
            planar = output is not None and self.is_planar(output)
            epilogue = Epilogue(
                bias=layer.bias if layer.gains.bias == 1 else self.computed_bias(k, layer, filters),
                slope=layer.slope,
                keep_mask=keeps_masks,
                written=is_last and output is not None and output.written,
                moments=is_last and self.gives_sums,
                planar=planar and is_last,
                planar_copy=planar and not is_last,
            )
            x, mask, moments, copy, _ = self.applied(k, filters, x, epilogue, sums)
            if output is not None:
                y = x if copy is None else copy
                # Detached, because autograd forbids writing to a view that a Function made.
                outputs.append(y if output.ndim == 4 else from_images(y, output.ndim).detach())
            outputs += [] if moments is None else [moments]
            masks.append(mask)
        return tuple(outputs), [*masks, source_mask], inputs

    def entering(self, dys: Tensors) -> dict[int, Tensor]:
        """The outputs' gradients that are given, as images, by step."""
        steps = (output.step for output in self.plan.outputs)
        pairs = zip(steps, dys, strict=True)
        return {k: dy.reshape(self.shapes[k + 1]) for k, dy in pairs if dy is not None}

    def deltas(
        self, filters: Sequence[Filters], masks: Tensors, dys: Tensors, lowest: int = 0
    ) -> Iterator[tuple[int, Tensor]]:
        """Each step's, from the highest that a gradient reaches down to the `lowest`."""
        entering, steps = self.entering(dys), self.plan.steps
        top = max(entering)
        delta, mask, slope = entering.pop(top), masks[top], steps[top].slope
        if mask is None or slope is None:
            delta = self.backend.arrange(delta)
        else:
            delta = self.backend.gate(delta, mask, slope)
        residual_deltas = {steps[top].residual: delta}
        yield top, delta
        for k in reversed(range(lowest, top)):
            gating = Epilogue(addend=entering.get(k), slope=steps[k].slope, mask=masks[k])
            gating = gating._replace(late_addend=residual_deltas.pop(k, None))
            delta = residual_deltas[steps[k].residual] = self.input_grad(
                k + 1, filters, delta, gating
            )
            residual_deltas.pop(None, None)
            yield k, delta

    def all_deltas(self, filters: Sequence[Filters], masks: Tensors, dys: Tensors) -> list[Tensor]:
        return [delta for _, delta in self.deltas(filters, masks, dys)][::-1]

    def input_grad(
        self, k: int, filters: Sequence[Filters], delta: Tensor, epilogue: Epilogue
    ) -> Tensor:
        step, size = self.plan.steps[k], self.input_size(k)
        if step.transposed:
            return self.backend.conv(delta, filters[k], step.geometry, epilogue).values
        return self.backend.input_grad(delta, filters[k], step.geometry, size, epilogue).values

    def source_images_grad(
        self,
        filters: Sequence[Filters],
        masks: Tensors,
        deltas: Mapping[int, Tensor],
        planar: bool,
        samples: int | None = None,
    ) -> Tensor:
        """For the first `samples`. `deltas` has the first step's, and the residual reader's."""
        late = deltas.get(self.plan.residual_readers.get(SOURCE, SOURCE))
        mask, late = (None if each is None else each[:samples] for each in (masks[SOURCE], late))
        gating = Epilogue(
            slope=self.plan.slopes[SOURCE], mask=mask, late_addend=late, planar=planar
        )
        return self.input_grad(0, filters, deltas[0][:samples], gating)

    def source_grad(
        self, filters: Sequence[Filters], masks: Tensors, deltas: Mapping[int, Tensor]
    ) -> Tensor:
        dx = self.source_images_grad(filters, masks, deltas, self.planar_input)
        return dx if len(self.source_shape) == 4 else dx.view(self.source_shape).detach()

    def weight_grad(
        self,
        k: int,
        pair: Pair,
        with_bias: bool,
        c: Tensor | None = None,
        also: Pair | None = None,
    ) -> Partials:
        """Each pair is the step's input and its delta. `also` adds nothing for the bias."""
        step, (x, delta) = self.plan.steps[k], pair
        with_bias &= step.biased
        if not step.transposed:
            return self.backend.weight_grad(x, delta, step.geometry, with_bias, c, also), None
        d_bias = self.backend.bias_grad(delta, c) if with_bias else None
        also = also and (also[1], also[0])
        return self.backend.weight_grad(delta, x, step.geometry, False, None, also), d_bias

    def tangents(
        self,
        prepared: tuple[Sequence[Filters], Tensors],
        masks: Tensors,
        u: Tensor,
        c: Tensor | None,
        highest: int,
    ) -> Iterator[tuple[int, Tensor]]:
        """Those of the steps' inputs, up to the `highest`. Biases need `c`."""
        filters, biases = prepared
        u, sums = self.entered(self.backend.arrange(u))
        if (mask := masks[SOURCE]) is not None:
            u = self.backend.gate(u, mask, self.plan.slopes[SOURCE] or 0.0)
        yield 0, u
        for k, step in enumerate(self.plan.steps[:highest]):
            bias = None if c is None else biases[k]
            epilogue = Epilogue(bias, c, slope=step.slope, mask=masks[k])
            u = self.applied(k, filters, u, epilogue, sums).values
            yield k + 1, u

    def zero_the_biases(
        self, grads: list[Tensor | None], steps: Iterable[int], masks: Tensors, like: Tensor
    ) -> None:
        """For `steps` that only a penalty reaches, through these `masks`.

        A mask depends on the biases below it with zero derivative. Eager gives those zeros rather
        than None, and optimisers and DDP tell the two apart.
        """
        top_mask = max((k for k, mask in enumerate(masks) if mask is not None), default=-1)
        for k in steps:
            if self.plan.steps[k].biased and k <= top_mask:
                shape, dtype, _ = self.marks[place := self.plan.places[k].stop - 1]
                grads[place] = like.new_zeros(shape, dtype=dtype)

    def parameter_grads(
        self,
        wanted: Sequence[int],
        partials: dict[int, Partials],
        sources: Sequence[Tensor],
        plain_weights: Sequence[Tensor],
    ) -> list[Tensor | None]:
        """In the order of the flat parameters. `sources` are as `Parameters` gives them."""
        plan = self.plan
        places = [place for k in wanted for place in plan.source_places[k]]
        if not self.have_their_forms(places, sources):
            raise changed_parameter()
        known = dict(
            zip((*places, *plan.plain_weight_places), (*sources, *plain_weights), strict=True)
        )
        layers = []
        for k in partials:
            step, start = plan.steps[k], plan.places[k].start
            g = known[start + 1] if step.normed else None
            layers.append(Layer(step.geometry, None, known[start], g, gains=step.gains))
        grads: list[Tensor | None] = [None] * plan.operand_count
        projected = (
            self.backend.project(layers, [each for each, _ in partials.values()]) if layers else []
        )
        for k, (d_v, d_g, d_bias) in zip(partials, projected, strict=True):
            step, (_, apart) = plan.steps[k], partials[k]
            if apart is not None:
                dtype = self.marks[plan.places[k].start][1]
                d_bias = reference.scaled(apart, step.gains.bias).to(dtype).detach()
            grads[plan.places[k]] = [d_v, *[d_g] * step.normed, *[d_bias] * step.biased]
        return grads

"""The passes over a plan's steps, outside autograd. A delta is a pre-activation's gradient.

    forward           a_l = m_l z_l, where z_l = W_l a_(l-1) + b_l + any residual z_j; the masks m
    deltas            delta_l = m_l (W_(l+1)^T delta_(l+1) + the gradient of a_l as an output)
                                + the delta of any step that takes z_l as its residual
    tangent           u_l = m_l (W_l u_(l-1) + c b_l), the derivative of the deltas' pass
    weight gradients  wgrad(a_(l-1), delta_l) for a loss, wgrad(u_(l-1), delta_l) for a penalty

A step may blur what it reads. A shortcut reads an earlier a_j, and adds a_(l-1) to its sum.
Every Function is made of these, and so is every way to take R1.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

from torch import Tensor

from .. import checks
from ..backends import Backend
from ..backends.interface import Filters
from ..layout import as_images, from_images, image_size, looks_planar
from ..plan.geometry import Size
from ..plan.plans import Output, Plan, Sizes
from ..plan.resampling import Resampling
from ..plan.steps import SOURCE
from ..specs import Epilogue, Layer, Pair, PartialGrads, Result
from .engine import used_among
from .norm_sums import summing
from .operands import copied_taps, to_prepare

Tensors = Sequence[Tensor | None]  # one for each step, or for each output
Partials = tuple[PartialGrads, Tensor | None]  # and the bias's gradient, if it is not among them
Held = dict[int, Tensor]  # earlier values, by the step that will read or add each

FEWEST_JOINT_WEIGHTS = 2**16  # which repay the host's time
FEWEST_JOINT_GRADIENTS = 4


@lru_cache(4096)
def token_for(*_: object) -> object:
    """One for equal arguments, and quicker to hash."""
    return object()


def mark_of(parameter: Tensor) -> tuple[Any, ...]:
    return parameter.shape, parameter.dtype, parameter.device


class Passes:
    """A plan on one back end, for operands whose shapes have been checked. It holds no tensor."""

    def __init__(
        self, plan: Plan, backend: Backend, x: Tensor, parameters: Sequence[Tensor]
    ) -> None:
        images, plan = as_images(x), plan.for_input(x.shape)
        self.plan, self.dtype = plan, x.dtype
        self.source_shape, self.planar_input = x.shape, looks_planar(images)
        self.marks = list(map(mark_of, parameters))
        learns = (any(each.requires_grad for each in parameters[at]) for at in plan.places)
        self.learning_steps = tuple(k for k, it_does in enumerate(learns) if it_does)
        self.is_frozen = [not parameters[at.start].requires_grad for at in plan.places]
        # The images of the source and of each step's result, and those that each conv reads.
        self.shapes: list[tuple[int, ...]] = [tuple(images.shape)]
        self.read_shapes: list[tuple[int, ...]] = []
        for k, (read, made) in enumerate(plan.sizes(image_size(images))):
            self.read_shapes.append((*self.shapes[plan.sources[k] + 1][:2], *read))
            self.shapes.append((len(x), plan.steps[k].out_channels, *made))
            self.check_step(k, x, parameters)
        sizes = Sizes(
            tuple(step.geometry for step in plan.steps),
            tuple(map(self.conv_input, range(len(plan.steps)))),
            all(each.any_format or self.is_planar(each) for each in plan.outputs),
            self.planar_input,
        )
        self.backend = backend.for_plan(sizes)
        self.gives_sums = plan.outputs[-1].summed and self.backend.waits_on_launches
        # For `siblings.py`. Calls of one `kin` may answer for each other.
        self.joint_steps = tuple(filter(self.outweighs_its_pair, self.learning_steps))
        count = sum(each.requires_grad for each in parameters)
        self.sums_calls = self.backend.waits_on_launches and count >= FEWEST_JOINT_GRADIENTS
        kin = plan.steps, x.shape, x.dtype, type(self.backend), self.joint_steps
        self.kin = token_for(*kin) if self.joint_steps or self.sums_calls else None

    def outweighs_its_pair(self, k: int) -> bool:
        step, shape = self.plan.steps[k], self.read_shapes[k]
        pair = max(FEWEST_JOINT_WEIGHTS, math.prod(shape) + math.prod(self.shapes[k + 1]))
        is_heavy = math.prod(step.geometry.weight_shape) >= pair and not step.transposed
        return is_heavy and self.backend.joins_pairs(step.geometry, shape)

    def check_step(self, k: int, x: Tensor, parameters: Sequence[Tensor]) -> None:
        step, (_, channels, height, width) = self.plan.steps[k], self.read_shapes[k]
        checks.conv_input(channels, (height, width), step)
        if step.blur:
            checks.taps(parameters[self.plan.taps_places[k]], step.blur, channels, x)
        added = step.residual if step.shortcut is None else k - 1
        if added is not None and self.shapes[added + 1] != self.shapes[k + 1]:
            shapes = self.shapes[added + 1], self.shapes[k + 1]
            raise RuntimeError(f"a residual sum's terms must have one shape, not {shapes}")

    def wanted_steps(self, edges: Sequence[Any]) -> tuple[int, ...]:
        """Those of which any parameter's gradient will be used. `edges` lead to the parameters."""
        places, steps = self.plan.places, self.learning_steps
        return tuple(compress(steps, used_among([edges[places[k]] for k in steps])))

    def conv_input(self, k: int) -> tuple[int, ...]:
        """Its shape. A transposed conv's is the step's result."""
        return self.shapes[k + 1] if self.plan.steps[k].transposed else self.read_shapes[k]

    def input_size(self, k: int) -> Size:
        _, _, height, width = self.conv_input(k)
        return height, width

    def adjoint_blur(self, k: int) -> Resampling:
        blur: Any = self.plan.steps[k].blur
        adjoint: Resampling = blur.adjoint(self.shapes[self.plan.sources[k] + 1][2:])
        return adjoint

    def is_planar(self, output: Output) -> bool:
        planar = self.planar_input if output.planar is None else output.planar
        return planar or output.ndim < 3

    def saves_result(self, k: int) -> bool:
        """As it is, for a later step's weight gradient."""
        plan = self.plan
        return any(plan.sources[j] == k and not plan.steps[j].blur for j in self.learning_steps)

    def eager_saves_result(self, k: int) -> bool:
        """For the next step, so that the caller cannot write to it."""
        if k + 1 == len(self.plan.steps) or not self.plan.steps[k + 1].reads_the_last_result:
            return False
        return not (self.plan.steps[k + 1].geometry.is_linear and self.is_frozen[k + 1])

    def have_their_forms(self, places: Sequence[int], parameters: Sequence[Tensor]) -> bool:
        return list(map(mark_of, parameters)) == [self.marks[place] for place in places]

    def filters(self, parameters: Sequence[Tensor], source_learns: bool | None) -> list[Filters]:
        """Each step's, and then any taps. `source_learns` is None if no backward pass follows."""
        layers = to_prepare(self.plan, parameters)
        filters = self.backend.prepare(layers, self.dtype)
        for k, layer in enumerate(layers if source_learns is not None else ()):
            # After a change to a normalised `v`, only an input's gradient is still possible.
            outlives_v = (source_learns and self.plan.from_outside) or self.is_frozen[k]
            if layer.gains.weight != 1 or (outlives_v and layer.g is not None):
                filters[k] = self.backend.lasting_filters(filters[k], layer)
        return [*filters, *copied_taps(self.plan, parameters, self.dtype)]

    def plain_weights(self, parameters: Sequence[Tensor], filters: Sequence[Filters]) -> Tensors:
        """To be saved, with the copies in the place of the taps."""
        places, taps = self.plan.plain_weight_places, filters[len(self.plan.steps) :]
        return [*(parameters[at] for at in places[: len(places) - len(taps)]), *taps]

    def for_tangent(
        self, layers: Sequence[Layer], filters: Sequence[Filters]
    ) -> tuple[list[Filters], Tensors]:
        """Filters for two forward passes, and the biases, which eager's backward never reads."""
        shared = list(filters)
        for k, step in enumerate(self.plan.steps):
            if not step.transposed:
                shared[k] = self.backend.shared_filters(
                    filters[k], step.geometry, self.read_shapes[k]
                )
        return shared, [self.computed_bias(k, layer, shared) for k, layer in enumerate(layers)]

    def computed_bias(self, k: int, layer: Layer, filters: Sequence[Filters]) -> Tensor | None:
        """A copy, with its gain."""
        if layer.bias is None:
            return None
        if self.plan.steps[k].transposed:
            return layer.bias * layer.gains.bias
        return self.backend.computed_bias(filters[k], layer.bias, layer.gains.bias)

    def entered(self, x: Tensor) -> tuple[Tensor, Held]:
        if (reader := self.plan.residual_readers.get(SOURCE)) is None:
            return x, {}
        x = self.backend.arrange(x)
        return x, {reader: x}

    def read(self, k: int, filters: Sequence[Filters], x: Tensor, held: Held) -> Tensor:
        """What step `k`'s conv reads, where `x` is the result of the step before it."""
        step = self.plan.steps[k]
        if (reader := self.plan.shortcut_readers.get(k - 1)) is not None:
            held[reader] = x
        if step.shortcut is not None:
            x, held[k] = held[k], x
        if step.blur is None:
            return x
        taps = filters[self.plan.taps_places[k]]
        return self.backend.resample(x, taps, step.blur, self.backend.planar)

    def applied(
        self, k: int, filters: Sequence[Filters], x: Tensor, epilogue: Epilogue, held: Held
    ) -> Result:
        """Step `k`, on what it has `read`."""
        step, reader = self.plan.steps[k], self.plan.residual_readers.get(k)
        keep_sum = reader is not None and step.slope is not None
        epilogue = epilogue._replace(addend=held.pop(k, None), keep_sum=keep_sum)
        if step.transposed:
            size = self.input_size(k)
            result = self.backend.input_grad(x, filters[k], step.geometry, size, epilogue)
        else:
            result = self.backend.conv(x, filters[k], step.geometry, epilogue)
        if reader is not None:
            held[reader] = result.values if result.kept_sum is None else result.kept_sum
        return result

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
        x, held = self.entered(x)
        if (slope := self.plan.slopes[SOURCE]) is not None:
            x, source_mask, *_ = self.backend.activate(x, slope, keeps_masks)
        for k, layer in enumerate(layers):
            x = self.read(k, filters, x, held)
            inputs.append(x if keeps_inputs and k in self.learning_steps else None)
            output, is_last = returned.get(k), k == len(layers) - 1
            planar = output is not None and self.is_planar(output)
            written = output is not None and output.written and not self.eager_saves_result(k)
            epilogue = Epilogue(
                bias=layer.bias if layer.gains.bias == 1 else self.computed_bias(k, layer, filters),
                slope=layer.slope,
                keep_mask=keeps_masks,
                written=written,
                moments=is_last and self.gives_sums,
                planar=planar and is_last,
                planar_copy=planar and not is_last,
            )
            x, mask, moments, copy, _ = self.applied(k, filters, x, epilogue, held)
            if output is not None:
                y = x if copy is None else copy
                if written and keeps_inputs and y is x and self.saves_result(k):
                    y = y.clone()
                # Detached, because autograd forbids writing to a view that a Function made.
                form = self.plan.output_form(output)
                outputs.append(y if output.ndim == 4 else from_images(y, *form).detach())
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
        entering, steps, later = self.entering(dys), self.plan.steps, dict[int, Tensor]()
        for k in reversed(range(lowest, max(entering) + 1)):
            ending = Epilogue(addend=entering.pop(k, None), slope=steps[k].slope, mask=masks[k])
            delta = self.delta(k, filters, later, ending).values
            later = {j: each for j, each in later.items() if steps[j].reaches_back_past(k)}
            later[k] = delta
            yield k, delta

    def delta(
        self,
        k: int,
        filters: Sequence[Filters],
        later: Mapping[int, Tensor],
        ending: Epilogue,
    ) -> Result:
        """That of step `k` or the source, from the `later` steps'. Its `ending` has the mask."""
        plan, entering = self.plan, ending.addend
        if (reader := plan.shortcut_readers.get(k, k)) in later:
            entering = self.input_grad(reader, filters, later[reader], Epilogue(addend=entering))[0]
        late = later.get(plan.residual_readers.get(k, k))
        ending = ending._replace(addend=entering, late_addend=late)
        if k + 1 not in later:
            assert entering is not None
            return self.ended(entering, ending._replace(addend=None))
        if plan.steps[k + 1].shortcut is not None:
            return self.ended(later[k + 1], ending)
        return self.input_grad(k + 1, filters, later[k + 1], ending)

    def ended(self, dy: Tensor, ending: Epilogue) -> Result:
        """A backward pass's epilogue, where no conv comes just before it."""
        dy = dy if ending.addend is None else dy + ending.addend
        if ending.mask is not None and ending.slope is not None:
            dy = self.backend.gate(dy, ending.mask, ending.slope)
        dy = dy if ending.late_addend is None else dy + ending.late_addend
        return Result(self.backend.arrange(dy))

    def all_deltas(self, filters: Sequence[Filters], masks: Tensors, dys: Tensors) -> list[Tensor]:
        return [delta for _, delta in self.deltas(filters, masks, dys)][::-1]

    def input_grad(
        self, k: int, filters: Sequence[Filters], delta: Tensor, epilogue: Epilogue
    ) -> Result:
        step, size = self.plan.steps[k], self.input_size(k)
        fused = Epilogue() if step.blur else epilogue
        if step.transposed:
            dx = self.backend.conv(delta, filters[k], step.geometry, fused)
        else:
            dx = self.backend.input_grad(delta, filters[k], step.geometry, size, fused)
        if step.blur is None:
            return dx
        return self.back_through_blur(k, filters[self.plan.taps_places[k]], dx.values, epilogue)

    def back_through_blur(self, k: int, taps: Tensor, dy: Tensor, ending: Epilogue) -> Result:
        blur, mask, slope = self.adjoint_blur(k), ending.mask, ending.slope
        if mask is None or slope is None or ending.addend is not None:
            return self.ended(self.backend.resample(dy, taps, blur, self.backend.planar), ending)
        dx = self.backend.gated_resample(dy, taps, blur, mask, slope)
        return self.ended(dx, ending._replace(mask=None))

    def source_images_grad(
        self,
        filters: Sequence[Filters],
        masks: Tensors,
        deltas: Mapping[int, Tensor],
        ending: Epilogue,
        samples: int | None = None,
    ) -> Result:
        """For the first `samples`. `deltas` has those of the steps that read the source."""
        later = {k: deltas[k][:samples] for k in self.plan.source_readers if k in deltas}
        if (mask := masks[SOURCE]) is not None:
            ending = ending._replace(slope=self.plan.slopes[SOURCE], mask=mask[:samples])
        return self.delta(SOURCE, filters, later, ending)

    def source_grad(
        self, filters: Sequence[Filters], masks: Tensors, deltas: Mapping[int, Tensor], norm: Any
    ) -> tuple[Tensor, Any]:
        """With the sums for the `norm` before the plan, if there is one, which saved that."""
        ending = (summing(*norm) if norm else Epilogue())._replace(planar=self.planar_input)
        dx, _, sums, *_ = self.source_images_grad(filters, masks, deltas, ending)
        return dx if len(self.source_shape) == 4 else dx.view(self.source_shape).detach(), sums

    def weight_grad(
        self,
        k: int,
        pair: Pair,
        with_bias: bool,
        c: Tensor | None = None,
        also: Pair | None = None,
        sibling: Pair | None = None,
    ) -> Partials:
        """Each pair is the step's input and its delta. `also` adds nothing for the bias."""
        step, (x, delta) = self.plan.steps[k], pair
        with_bias &= step.biased
        if sibling is not None:
            backend: Any = self.backend
            pairs = [pair, sibling] if also is None else [pair, sibling, also]
            return backend.joint_weight_grad(pairs, step.geometry, 2 * with_bias, c), None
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
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Up to the `highest` step: those of the result before each, and of what its conv reads.

        Biases need `c`.
        """
        (filters, biases), steps = prepared, self.plan.steps
        u, held = self.entered(self.backend.arrange(u))
        if (mask := masks[SOURCE]) is not None:
            u = self.backend.gate(u, mask, self.plan.slopes[SOURCE] or 0.0)
        for k in range(highest + 1):
            read = self.read(k, filters, u, held) if k < len(steps) else u
            yield k, u, read
            if k < highest:
                bias = None if c is None else biases[k]
                epilogue = Epilogue(bias, c, slope=steps[k].slope, mask=masks[k])
                u = self.applied(k, filters, read, epilogue, held).values

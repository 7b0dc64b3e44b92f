"""A generator's trunk as one Function: transposed convs, with BatchNorm and an activation between.

A transposed conv is a conv's input gradient, so this runs the critic's kernels in other roles.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import _torch, reference
from ..backends import Backend
from ..binding import Binding
from ..layout import looks_planar
from ..plan.normalisation import NormStep
from ..plan.plans import Output, Plan, plan_of
from ..plan.steps import ConvStep, UpsamplingStep
from ..specs import Epilogue, Layer, Normalisation, Upsampler
from .engine import (
    Grads,
    checked_grads,
    differentiate_again,
    spread,
    used_among,
    will_use,
    without_autocast,
)
from .norm_sums import summing
from .saved import bound_backward, keep, opened, recalled

STATISTICS = 3  # a BatchNorm's running mean, running variance and count

# On aten, a trunk with more values than this between its layers is better run layer by layer.
MOST_VALUES_AS_ONE = 2**18


class Trunk:
    """The forward pass, on x, the weights, each BatchNorm's weight and bias, and its statistics.

    Every step but the last has a BatchNorm.
    """

    def __init__(
        self, steps: Sequence[UpsamplingStep], backend: Backend, planar: bool, records: bool
    ) -> None:
        self.steps, self.backend, self.planar, self.records = steps, backend, planar, records
        self.learning = 3 * len(steps) - 1  # operands that can have a gradient

    def blocks(self, x: Tensor, *operands: Any) -> list[Upsampler]:
        count, size, blocks = len(self.steps), (x.shape[2], x.shape[3]), []
        affines, statistics = operands[count : self.learning - 1], operands[self.learning - 1 :]
        for k, (geometry, output_padding, slope, momentum, eps) in enumerate(self.steps):
            size, norm = geometry.transposed_size(size, output_padding), None
            if k < count - 1:
                step = NormStep("batch", eps, momentum, slope)
                own = statistics[STATISTICS * k : STATISTICS * (k + 1)]
                norm = Normalisation(step, *affines[2 * k : 2 * k + 2], *own)
            blocks.append(Upsampler(Layer(geometry, None, operands[k]), size, norm))
        return blocks

    def is_worth_it(self, batch: int, blocks: Sequence[Upsampler]) -> bool:
        values = sum(layer.geometry.in_channels * math.prod(size) for layer, size, _ in blocks[:-1])
        return self.backend.has_image_kernels or batch * values <= MOST_VALUES_AS_ONE

    def plans(self) -> list[Plan]:
        """One for each conv, to run it layer by layer."""
        inner, last = Output(0, planar=False, any_format=True), Output(0, planar=self.planar)
        outputs = [inner] * (len(self.steps) - 1) + [last]
        return [
            plan_of((ConvStep(geometry, None, False, False, extra),), (output,), from_outside=False)
            for (geometry, extra, *_), output in zip(self.steps, outputs, strict=True)
        ]

    def __call__(self, *operands: Tensor) -> tuple[Any, list[Any]]:
        backend, blocks, y, stages = self.backend, self.blocks(*operands), operands[0], []
        all_filters = backend.prepare([block.layer for block in blocks], y.dtype)
        for (layer, size, norm), filters in zip(blocks, all_filters, strict=True):
            source, kept = y, None
            epilogue = Epilogue(moments=True) if norm else Epilogue(planar=self.planar)
            z = backend.input_grad(source, filters, layer.geometry, size, epilogue)
            y = z.values
            if norm:
                activation = Epilogue(slope=norm.step.slope, keep_mask=self.records)
                y, kept = backend.normalise(z, norm, activation)
            if self.records:
                stages.append((source, filters, kept))
        return y, [(operands[: self.learning], stages)] if self.records else []

    def backward(
        self, wanted: Sequence[bool], grads: Sequence[Tensor], _: Any, saved: Any
    ) -> tuple[Any, list[Any]]:
        backend, (operands, stages) = self.backend, saved
        blocks, partials, dx = self.blocks(*operands), {}, None
        d_affines: list[Tensor] = []
        dz = backend.arrange(grads[0])
        for k in reversed(range(len(blocks))):
            (source, filters, *_), geometry = stages[k], blocks[k].layer.geometry
            if wanted[1 + k]:
                partials[k] = backend.weight_grad(dz, source, geometry, with_bias=False)
            if k > 0 and (norm := blocks[k - 1].norm):
                kept, step = stages[k - 1][2], norm.step
                ending = summing(kept, step.slope) if backend.waits_on_launches else Epilogue()
                dy = backend.conv(dz, filters, geometry, ending)
                dz, *d_affine = backend.normalise_backward(
                    dy, kept, step, operands[len(blocks) + 2 * k - 2].dtype
                )
                d_affines[:0] = d_affine
            elif wanted[0]:
                dx = backend.conv(
                    dz, filters, geometry, Epilogue(planar=looks_planar(source))
                ).values
        layers = [blocks[k].layer for k in partials]
        projected = backend.project(layers, list(partials.values())) if layers else []
        d_weights = {k: grads.v for k, grads in zip(partials, projected, strict=True)}
        return (dx, *map(d_weights.get, range(len(blocks))), *d_affines), []


class Upsampling(Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, binding: Binding, statistics: Sequence[Tensor], *operands: Tensor) -> Any:
        y, saved = binding.run(*operands, *statistics)
        ctx.trunk = binding.work
        keep(ctx, saved)
        ctx.set_materialize_grads(True)
        return y

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        trunk, held, (source, *edges) = ctx.trunk, [recalled(ctx)], ctx.next_functions
        learn = [node is not None for node, _ in edges]
        used = used_among([[edge] for edge in compress(edges, learn)])
        wanted = will_use(source), *map(bool, spread(used, learn))
        if not torch.is_grad_enabled() and (
            outcome := bound_backward(ctx, Trunk.backward, (trunk, wanted), grads, held)
        ):
            return None, None, *outcome[0]

        def plain(*operands: Tensor) -> list[Tensor]:
            return [reference.upsample(operands[0], trunk.blocks(*operands))]

        ((operands, _),) = opened(held[0])
        return (
            None,
            None,
            *differentiate_again(plain, operands, wanted, checked_grads(ctx, grads)[0]),
        )


apply_upsampling = _torch.direct_apply(Upsampling)

"""A generator's trunk as one Function: transposed convs, with BatchNorm and an activation between.

A transposed conv is a conv's input gradient, so this runs the critic's kernels in other roles.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import reference
from ..backends import Backend, backend_for
from ..layout import looks_planar
from ..specs import Epilogue, Filters, Upsampler
from .engine import (
    Grads,
    backward_pass,
    differentiate_again,
    fuses_backward,
    wanted_grads,
    without_autocast,
)
from .saved import restored, save
from .schedule import projected


def upsample(x: Tensor, blocks: Sequence[Upsampler], planar_output: bool) -> Tensor:
    """Every block but the last has a `norm`."""
    weights = [block.layer.v for block in blocks]
    affines = [t for block in blocks if block.norm for t in (block.norm.weight, block.norm.bias)]
    options = backend_for(x), blocks, planar_output, torch.is_grad_enabled()
    y: Tensor = Upsampling.apply(*options, x, *weights, *affines)
    return y


def with_parameters(blocks: Sequence[Upsampler], parameters: Sequence[Tensor]) -> list[Upsampler]:
    affines = iter(parameters[len(blocks) :])
    return [
        Upsampler(
            layer._replace(v=weight),
            size,
            norm and norm._replace(weight=next(affines), bias=next(affines)),
        )
        for (layer, size, norm), weight in zip(blocks, parameters, strict=False)
    ]


class Upsampling(Function):
    @staticmethod
    @without_autocast
    def forward(
        ctx: Any,
        backend: Backend,
        blocks: Sequence[Upsampler],
        planar_output: bool,
        recording: bool,
        x: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        kept: list[Tensor | None] = []
        y = x
        all_filters = backend.prepare([block.layer for block in blocks], x.dtype)
        for (layer, size, norm), filters in zip(blocks, all_filters, strict=True):
            source, mask, statistics = y, None, None
            epilogue = Epilogue(moments=True) if norm else Epilogue(planar=planar_output)
            z = backend.input_grad(source, filters, layer.geometry, size, epilogue)
            y = z.values
            if norm:
                activation = Epilogue(slope=layer.slope, keep_mask=recording)
                (y, mask, _), statistics = backend.batch_norm(z, norm, activation)
            if recording:
                kept += [source, z.values if norm else None, mask, statistics, *filters]
        ctx.backend, ctx.blocks = backend, blocks
        save(ctx, x, *parameters, *kept)
        return y

    @staticmethod
    @backward_pass
    def backward(ctx: Any, dy: Tensor) -> Grads:
        backend: Backend = ctx.backend
        count, each, saved = len(ctx.blocks), 4 + len(Filters._fields), restored(ctx)
        inputs, rest = saved[: -each * count], saved[-each * count :]
        wanted = wanted_grads(ctx, inputs)
        if not fuses_backward(ctx):

            def plain(x: Tensor, *parameters: Tensor) -> list[Tensor]:
                return [reference.upsample(x, with_parameters(ctx.blocks, parameters))]

            return None, None, None, None, *differentiate_again(plain, inputs, wanted, [dy])

        blocks = with_parameters(ctx.blocks, inputs[1:])
        kept = [rest[each * k : each * (k + 1)] for k in range(count)]
        partials, dx = {}, None
        d_affines: list[Tensor] = []
        dz = backend.arrange(dy)
        for k in reversed(range(count)):
            source, geometry, filters = kept[k][0], blocks[k].layer.geometry, Filters(*kept[k][4:])
            if wanted[1 + k]:
                partials[k] = backend.weight_grad(dz, source, geometry, with_bias=False)
            if k > 0 and (norm := blocks[k - 1].norm):
                z, mask, statistics = kept[k - 1][1:4]
                gating = Epilogue(
                    slope=blocks[k - 1].layer.slope, mask=mask, moments=True, partner=z
                )
                gated = backend.conv(dz, filters, geometry, gating)
                dz, *d_affine = backend.batch_norm_backward(gated, z, statistics, norm.weight)
                d_affines[:0] = d_affine
            elif wanted[0]:
                dx = backend.conv(
                    dz, filters, geometry, Epilogue(planar=looks_planar(inputs[0]))
                ).values
        d_weights = projected(backend, [block.layer for block in blocks], partials)[::3]
        return None, None, None, None, dx, *d_weights, *d_affines

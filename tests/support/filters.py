"""Checks a back end's `prepare` and `project` against float64."""

import torch

from dudley_fast import reference
from dudley_fast.plan.geometry import Geometry
from dudley_fast.plan.steps import Gains
from dudley_fast.specs import Layer, PartialGrads

from . import plain


def layer(shape, dtype, device, groups=1, normalised=True):
    count, width, *kernel = shape
    v, g, bias = (torch.randn(each).to(device, dtype) for each in (shape, (count, 1, 1, 1), count))
    geometry = Geometry(width * groups, count, *kernel, groups=groups)
    return Layer(geometry, None, v, g if normalised else None, bias)


def awkward_layers(dtype, device):
    short, last = layer((4, 3, 4, 4), dtype, device, groups=2), layer((2, 70, 2, 2), dtype, device)
    short.v[1] = 0
    strided = layer((2, 3, 1, 2), dtype, device)
    return [
        short,
        last._replace(v=last.v.contiguous(memory_format=torch.channels_last), bias=None),
        layer((1, 461, 3, 3), dtype, device),  # longer than the extension's shared memory
        layer((2, 5, 1, 3), dtype, device, normalised=False),
        layer((3, 2, 2, 3), dtype, device, normalised=False)._replace(gains=Gains(-0.3, 1.7)),
        strided._replace(
            v=strided.v.repeat(1, 1, 1, 2)[..., ::2], g=strided.g.repeat(2, 1, 1, 1)[::2]
        ),
    ]


def partials_for(index, layer, computed):
    geometry = layer.geometry
    splits, dtype = ((70, torch.float32), (1, computed), (2, torch.float32))[index % 3]
    weight = torch.randn(splits, geometry.out_channels, *geometry.kernel, geometry.group_inputs)
    bias = (
        None if layer.bias is None else torch.randn(1 + 4 * splits, len(layer.v)).to(layer.v.device)
    )
    return PartialGrads(weight.to(layer.v.device, dtype).movedim(4, 2), bias)


def check(backend, layers, computed):
    prepared = backend.prepare(layers, computed)
    partials = [partials_for(index, layer, computed) for index, layer in enumerate(layers)]
    projected = backend.project(layers, partials)
    for (geometry, _, v, g, bias, gains), filters, parts, grads in zip(
        layers, prepared, partials, projected, strict=True
    ):
        limit = max(torch.finfo(v.dtype).eps, 2e-6)
        v, g = (None if each is None else each.double().requires_grad_() for each in (v, g))
        truth = v * gains.weight if g is None else reference.weight_norm(v, g)
        if bias is not None:
            assert plain.error(filters.bias, bias.double() * gains.bias) < limit
        if filters.transposed is None:
            assert plain.error(filters.weight, truth) < max(torch.finfo(computed).eps, 2e-6)
        else:
            assert plain.error(filters.weight, truth) < 2**-11
            assert not (filters.weight.view(torch.int32) & 0x1FFF).any()
            by_group = filters.weight.permute(0, 2, 3, 1).reshape(
                geometry.groups, -1, geometry.filter_length
            )
            assert torch.equal(filters.transposed, by_group.mT)

        inputs = [v] if g is None else [v, g]
        truths = plain.grads(truth, inputs, parts.weight.double().sum(0))
        plain.assert_close(grads[: len(inputs)], truths, limit)
        if parts.bias is not None:
            assert plain.error(grads.bias, parts.bias.double().sum(0) * gains.bias) < limit

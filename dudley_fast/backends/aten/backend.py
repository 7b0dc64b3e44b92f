"""The library's schedule on PyTorch's own ops. It serves every device and dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import reference
from ...layout import channels_last, laid_out
from ...plan.geometry import Geometry, Size
from ...specs import Epilogue, Layer, LayerGrads, Normalisation, PartialGrads, Result
from ..interface import Filters
from . import convs


def by_sample(factors: Tensor) -> Tensor:
    return factors.view(-1, 1, 1, 1)


def gate_into(out: Tensor, values: Tensor, mask: Tensor, slope: float) -> Tensor:
    signs = mask.to(values.dtype)
    if slope:
        torch.ops.aten.leaky_relu_backward.grad_input(values, signs, slope, False, grad_input=out)
    else:
        torch.ops.aten.threshold_backward.grad_input(values, signs, 0, grad_input=out)
    return out


def finish(values: Tensor, epilogue: Epilogue) -> Result:
    """Activate or gate a fresh conv result, in place."""
    if epilogue.addend is not None:
        values.add_(epilogue.addend)
    if epilogue.slope is not None and epilogue.mask is not None:
        gate_into(values, values, epilogue.mask, epilogue.slope)
    elif epilogue.slope is not None:
        reference.activated(values, epilogue.slope, in_place=True)
    # Detached, because autograd forbids writing to a view that a Function made.
    out = laid_out(values, epilogue.planar).detach()
    # An activation is its own mask, for free.
    mask = out if epilogue.keep_mask and epilogue.slope is not None else None
    return Result(out, mask, planar_copy=planar_copy(out) if epilogue.planar_copy else None)


def planar_copy(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format)


def filter_norms(v: Tensor) -> Tensor:
    """`reference.filter_norms` in one pass over a 4-D `v`, where no derivative is needed."""
    norms: Tensor = torch.linalg.vector_norm(reference.widened(v), dim=(1, 2, 3), keepdim=True)
    return norms.masked_fill_(norms < torch.finfo(norms.dtype).tiny ** 0.5, 1)


def prepared_weight(layer: Layer, dtype: torch.dtype) -> Tensor:
    v = layer.v.detach().reshape(layer.geometry.weight_shape)
    if layer.g is None:
        return channels_last(v.to(dtype))
    weight = torch.empty_like(v, dtype=dtype, memory_format=torch.channels_last)
    return torch.mul(v, layer.g.reshape(-1, 1, 1, 1) / filter_norms(v), out=weight)


def layer_grads(layer: Layer, partials: PartialGrads) -> LayerGrads:
    geometry, _, v, g, _ = layer
    d_bias = None if partials.bias is None else partials.bias[0].to(v.dtype)
    filters = v.reshape(geometry.weight_shape)
    wide = v.dtype if g is None else torch.promote_types(v.dtype, torch.float32)
    d_v = torch.empty_like(filters, dtype=wide).copy_(partials.weight[0])
    d_g = None
    if g is not None:
        norms = filter_norms(filters)
        along = (d_v * filters).sum((1, 2, 3), keepdim=True) / norms
        d_v.addcmul_(filters, along / norms, value=-1).mul_(g.reshape(-1, 1, 1, 1) / norms)
        d_g = along.view(g.shape).to(g.dtype)
    return LayerGrads(d_v.reshape(v.shape).to(v.dtype), d_g, d_bias)


def bias_grad(dy: Tensor, sample_scale: Tensor | None) -> Tensor:
    sums = dy.sum((2, 3), dtype=torch.promote_types(dy.dtype, torch.float32))
    if sample_scale is not None:
        sums *= sample_scale[:, None]
    return sums.sum(0, keepdim=True)


class AtenBackend:
    waits_on_launches = False

    def fuses_critic_head(self, real: Tensor, fake: Tensor, r1: Tensor | None) -> bool:
        return False

    def fuses_generator_head(self, fake: Tensor) -> bool:
        return False

    def prepare(self, layers: Sequence[Layer], dtype: torch.dtype) -> list[Filters]:
        return [prepared_weight(layer, dtype) for layer in layers]

    def project(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads]
    ) -> list[LayerGrads]:
        return [layer_grads(*pair) for pair in zip(layers, partials, strict=True)]

    def arrange(self, x: Tensor) -> Tensor:
        return channels_last(x)

    def lasting_filters(self, filters: Filters, layer: Layer) -> Filters:
        return filters

    def shared_filters(self, filters: Filters, geometry: Geometry, shape: Sequence[int]) -> Filters:
        return filters

    def lasting_bias(self, filters: Filters, bias: Tensor) -> Tensor:
        return bias.clone()

    def weight_of(self, filters: Filters) -> Tensor:
        weight: Tensor = filters
        return weight

    def conv(self, x: Tensor, filters: Filters, geometry: Geometry, epilogue: Epilogue) -> Result:
        bias, scale = epilogue.bias, epilogue.sample_scale
        if bias is None or scale is None:
            bias = None if bias is None else bias.to(x.dtype)
            return finish(convs.conv(x, filters, bias, geometry), epilogue)
        values = convs.conv(x, filters, None, geometry)
        values += (by_sample(scale) * bias.view(1, -1, 1, 1)).to(x.dtype)
        return finish(values, epilogue)

    def input_grad(
        self, dy: Tensor, filters: Filters, geometry: Geometry, size: Size, epilogue: Epilogue
    ) -> Result:
        values = convs.input_grad(dy, filters, geometry, size, epilogue.mask)
        return finish(values, epilogue)

    def weight_grad(
        self,
        x: Tensor,
        dy: Tensor,
        geometry: Geometry,
        with_bias: bool,
        sample_scale: Tensor | None = None,
    ) -> PartialGrads:
        weight = convs.weight_grad(x, dy, geometry)[None]
        return PartialGrads(weight, bias_grad(dy, sample_scale) if with_bias else None)

    def gate(self, dy: Tensor, mask: Tensor, slope: float) -> Tensor:
        return gate_into(torch.empty_like(dy, memory_format=torch.channels_last), dy, mask, slope)

    def batch_norm(
        self, z: Result, norm: Normalisation, epilogue: Epilogue
    ) -> tuple[Result, Tensor]:
        weight, bias, mean, variance, batches, momentum, eps = norm
        batches.add_(1)
        y, *statistics = torch.native_batch_norm(
            z.values, weight, bias, mean, variance, True, momentum, eps
        )
        return finish(y, epilogue), torch.stack(statistics)

    def batch_norm_backward(
        self, dy: Result, z: Tensor, statistics: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        dz, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward(
            dy.values, z, weight, None, None, *statistics, True, 0.0, (True, True, True)
        )
        return dz, d_weight, d_bias

    def squared_norms(self, g: Tensor) -> Tensor:
        return reference.widened(g).square().sum((1, 2, 3))

    def tangent_seed(self, x: Tensor, g: Tensor, c: Tensor, e: Tensor) -> Tensor:
        u = x * by_sample(reference.widened(c))
        u[: len(g)].addcmul_(g, by_sample(e), value=2)
        return u.to(x.dtype)

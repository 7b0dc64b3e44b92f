"""The library's schedule on PyTorch's own ops. It serves every device and dtype."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import reference
from ...layout import laid_out, memory_format
from ...plan.geometry import Geometry, Size
from ...plan.normalisation import NormStep
from ...plan.plans import Sizes
from ...plan.resampling import Resampling
from ...specs import (
    Epilogue,
    Layer,
    LayerGrads,
    Normalisation,
    Normalised,
    Pair,
    PartialGrads,
    Result,
)
from ..interface import Backend, Filters
from . import convs, normalisation, resampling
from .weights import ScaledLater, layer_grads, prepared_weight, scaled_later


def by_sample(factors: Tensor) -> Tensor:
    return factors.view(-1, 1, 1, 1)


def gate_into(out: Tensor, values: Tensor, mask: Tensor, slope: float) -> Tensor:
    signs = mask.to(values.dtype)
    if slope:
        torch.ops.aten.leaky_relu_backward.grad_input(values, signs, slope, False, grad_input=out)
    else:
        torch.ops.aten.threshold_backward.grad_input(values, signs, 0, grad_input=out)
    return out


def finish(values: Tensor, epilogue: Epilogue, planar: bool = False) -> Result:
    """The whole epilogue on a fresh conv result, in place where it can be."""
    slope, mask = epilogue.slope, None
    if epilogue.bias is not None:
        bias = epilogue.bias.view(1, -1, 1, 1)
        scale = epilogue.sample_scale
        values.add_((bias if scale is None else by_sample(scale) * bias).to(values.dtype))
    if epilogue.addend is not None:
        values.add_(epilogue.addend)
    kept_sum = values if epilogue.keep_sum else None
    if slope is not None and epilogue.mask is not None:
        out = torch.empty_like(values) if epilogue.keep_sum else values
        values = gate_into(out, values, epilogue.mask, slope)
    elif slope is not None:
        # The values are their own mask, for free, from before the activation or from after it.
        mask = values if epilogue.keep_mask else None
        are_needed = epilogue.keep_sum or (epilogue.keep_mask and epilogue.written)
        values = reference.activated(values, slope, in_place=not are_needed)
        mask = values if epilogue.keep_mask and epilogue.keep_sum else mask
    if epilogue.late_addend is not None:
        values.add_(epilogue.late_addend)
    # Detached, because autograd forbids writing to a view that a Function made.
    out = laid_out(values, epilogue.planar or planar).detach()
    copy = planar_copy(out) if epilogue.planar_copy and not planar else None
    return Result(out, mask, planar_copy=copy, kept_sum=kept_sum)


def without_plain_bias(epilogue: Epilogue, dtype: torch.dtype) -> tuple[Tensor | None, Epilogue]:
    """A bias that torch's conv can add, and the rest."""
    if epilogue.bias is None or epilogue.sample_scale is not None:
        return None, epilogue
    return epilogue.bias.to(dtype), epilogue._replace(bias=None)


def planar_copy(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format)


def bias_grad(dy: Tensor, sample_scale: Tensor | None) -> Tensor:
    wide = torch.promote_types(dy.dtype, torch.float32)
    if sample_scale is None:
        return dy.sum((0, 2, 3), dtype=wide)[None]
    return (dy.sum((2, 3), dtype=wide) * sample_scale[:, None]).sum(0, keepdim=True)


def runs_planar(sizes: Sizes) -> bool:
    """Channels-last kernels win on maps, if by enough to pay for repacking weights and images."""
    has_maps = any(min(shape[2:]) > 1 for shape in sizes.conv_inputs)
    converting_pays = has_maps and len(sizes.geometries) > 2
    is_heavy = sizes.weights > sizes.activations
    return sizes.planar_outputs and (is_heavy or (sizes.planar_input and not converting_pays))


def outweighs_its_output(geometry: Geometry, shape: Sequence[int]) -> bool:
    pixels = shape[0] * math.prod(geometry.output_size((shape[2], shape[3])))
    return geometry.filter_length > 4 * pixels and math.prod(geometry.weight_shape) >= 2**16


class AtenBackend:
    """With `planar`, a layer runs as eager's would on NCHW tensors: nothing is repacked."""

    waits_on_launches = False
    has_image_kernels = has_curves = False

    def __init__(self, planar: bool = False, heavy: Collection[Geometry] = ()) -> None:
        self.planar, self.heavy = planar, heavy

    def for_plan(self, sizes: Sizes) -> Backend:
        if not runs_planar(sizes):
            return self
        pairs = zip(sizes.geometries, sizes.conv_inputs, strict=True)
        return AtenBackend(
            True, {each for each, shape in pairs if outweighs_its_output(each, shape)}
        )

    def fuses_critic_head(self, real: Tensor, fake: Tensor, r1: Tensor | None) -> bool:
        return False

    def fuses_generator_head(self, fake: Tensor) -> bool:
        return False

    def joins_pairs(self, geometry: Geometry, shape: Sequence[int]) -> bool:
        return False

    def prepare(self, layers: Sequence[Layer], dtype: torch.dtype) -> list[Filters]:
        return [
            (layer.geometry in self.heavy and scaled_later(layer, dtype))
            or prepared_weight(layer, dtype, self.planar)
            for layer in layers
        ]

    def project(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads]
    ) -> list[LayerGrads]:
        return [layer_grads(*pair) for pair in zip(layers, partials, strict=True)]

    def arrange(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=memory_format(self.planar))

    def lasting_filters(self, filters: Filters, layer: Layer) -> Filters:
        return self.weight_of(filters)

    def shared_filters(self, filters: Filters, geometry: Geometry, shape: Sequence[int]) -> Filters:
        return filters

    def computed_bias(self, filters: Filters, bias: Tensor, gain: float) -> Tensor:
        return bias * gain

    def weight_of(self, filters: Filters) -> Tensor:
        if isinstance(filters, ScaledLater):
            return filters.v * filters.scales.view(-1, 1, 1, 1)
        weight: Tensor = filters
        return weight

    def conv(self, x: Tensor, filters: Filters, geometry: Geometry, epilogue: Epilogue) -> Result:
        if isinstance(filters, ScaledLater):
            values = convs.conv(x, filters.v, None, geometry, self.planar).mul_(filters.scales)
            return finish(values, epilogue, self.planar)
        bias, epilogue = without_plain_bias(epilogue, x.dtype)
        return finish(convs.conv(x, filters, bias, geometry, self.planar), epilogue, self.planar)

    def input_grad(
        self, dy: Tensor, filters: Filters, geometry: Geometry, size: Size, epilogue: Epilogue
    ) -> Result:
        if isinstance(filters, ScaledLater):
            dy, filters = dy * filters.scales, filters.v
        bias, epilogue = without_plain_bias(epilogue, dy.dtype)
        if bias is not None:
            values = convs.transposed_conv(dy, filters, bias, geometry, size, self.planar)
        else:
            values = convs.input_grad(dy, filters, geometry, size, self.planar)
        return finish(values, epilogue, self.planar)

    def weight_grad(
        self,
        x: Tensor,
        dy: Tensor,
        geometry: Geometry,
        with_bias: bool,
        sample_scale: Tensor | None = None,
        also: Pair | None = None,
    ) -> PartialGrads:
        along = with_bias and sample_scale is None
        weight, bias = convs.weight_grad(x, dy, geometry, along, self.planar, also)
        if with_bias and bias is None:
            return PartialGrads(weight[None], bias_grad(dy, sample_scale))
        return PartialGrads(weight[None], None if bias is None else bias[None])

    def bias_grad(self, dy: Tensor, sample_scale: Tensor | None) -> Tensor:
        return bias_grad(dy, sample_scale)[0]

    def activate(self, x: Tensor, slope: float, keep_mask: bool) -> Result:
        y = reference.activated(self.arrange(x), slope)
        return Result(y, y if keep_mask else None)

    def gate(self, dy: Tensor, mask: Tensor, slope: float) -> Tensor:
        layout = memory_format(self.planar)
        return gate_into(torch.empty_like(dy, memory_format=layout), dy, mask, slope)

    def normalise(
        self, source: Result, norm: Normalisation, epilogue: Epilogue
    ) -> tuple[Tensor, Normalised]:
        y, statistics = normalisation.normalise(source.values, norm, epilogue.keep_mask)
        y, mask, *_ = finish(y, epilogue)
        return y, Normalised(source.values, mask, statistics)

    def normalise_backward(
        self, dy: Result, kept: Normalised, step: NormStep, dtype: torch.dtype | None
    ) -> tuple[Tensor, Any, Any]:
        return normalisation.backward(dy.values, kept, step, dtype)

    def normalise_tangent(
        self, u: Tensor, dy: Tensor, kept: Normalised, step: NormStep, dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensor, Any, Any]:
        d_dy, d_x, d_weight = normalisation.tangent(u, dy, kept, step)
        if dtype is None:
            return d_dy.to(dy.dtype), d_x.to(dy.dtype), None, None
        d_weight = d_weight.to(dtype)
        return d_dy.to(dy.dtype), d_x.to(dy.dtype), d_weight, torch.zeros_like(d_weight)

    def resample(self, x: Tensor, taps: Tensor, step: Resampling, planar: bool) -> Tensor:
        return resampling.resample(x, taps, step, planar)

    def gated_resample(
        self, x: Tensor, taps: Tensor, step: Resampling, mask: Tensor, slope: float
    ) -> Tensor:
        return self.gate(self.resample(x, taps, step, self.planar), mask, slope)

    def squared_norms(self, g: Tensor) -> Tensor:
        return reference.widened(g).square().sum((1, 2, 3))

    def tangent_seed(self, x: Tensor, g: Tensor, c: Tensor, e: Tensor) -> Tensor:
        u = x * by_sample(reference.widened(c))
        u[: len(g)].addcmul_(g, by_sample(e), value=2)
        return u.to(x.dtype)

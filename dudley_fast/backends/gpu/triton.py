"""The Triton kernels as a back end, with tiles chosen by rule. 3-D convs are cuDNN's."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...layout import blank_images, is_channels_last
from ...plan.geometry import Geometry, Size
from ...plan.plans import Sizes
from ...plan.resampling import Resampling
from ...specs import Epilogue, Layer, LayerGrads, Pair, PartialGrads, Result
from ..aten.convs import as_rows, from_rows
from . import cudnn
from .kernels import demodulation, head, modulation, normalisation, penalty, resampling
from .kernels.conv_forward import conv_forward, forward_product
from .kernels.conv_input_grad import conv_input_grad, input_grad_product
from .kernels.conv_weight_grad import bias_grad, conv_weight_grad, weight_grad_product
from .kernels.epilogue import apply_epilogue
from .kernels.filters import Filters
from .kernels.launch import arithmetic, blank, readable
from .kernels.tiles import Product, Tile, conv_tile, weight_grad_tile


class WeightNormKernels(Protocol):
    """Triton's, with a launch a layer, or the extension's, with one for all."""

    def fill_filters(self, layers: Sequence[Layer], filters: Sequence[Filters]) -> None:
        """Write `filters`. Where they have a transposed copy, both are rounded to TF32."""

    def fill_grads(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads], grads: Sequence[LayerGrads]
    ) -> None:
        """Write `grads`, each `v` in its parameter's layout."""


def input_grad_work(
    dy: Tensor, geometry: Geometry, size: Size, epilogue: Epilogue
) -> tuple[Geometry, Size, Product]:
    """The input gradient as the kernel runs it."""
    flags = epilogue.planar, epilogue.keep_mask, epilogue.planar_copy, epilogue.keep_sum
    if geometry.taps > 1 and geometry.covers(size) and epilogue.bias is None and not any(flags):
        # Each pixel meets one tap of a covering conv: the others would multiply zeros.
        geometry, size = geometry.flattened(), (1, 1)
    return geometry, size, input_grad_product(dy, geometry, size)


def dense(layer: Layer) -> Layer:
    """`layer` with parameters that a kernel can walk: `v` planar or channels-last."""
    geometry, _, v, g, bias, _ = layer
    if not v.is_contiguous() and not (v.shape == geometry.weight_shape and is_channels_last(v)):
        v = v.contiguous()
    g, bias = (each if each is None else each.contiguous() for each in (g, bias))
    return layer._replace(v=v, g=g, bias=bias)


class TritonBackend:
    waits_on_launches = True
    planar = False
    has_image_kernels = True
    has_curves = False

    normalise = staticmethod(normalisation.normalise)
    normalise_backward = staticmethod(normalisation.normalise_backward)
    normalise_tangent = staticmethod(normalisation.normalise_tangent)
    critic_head = staticmethod(head.critic_head)
    critic_head_backward = staticmethod(head.critic_head_backward)
    generator_head = staticmethod(head.generator_head)
    generator_head_backward = staticmethod(head.generator_head_backward)
    modulate = staticmethod(modulation.modulate)
    modulate_backward = staticmethod(modulation.modulate_backward)
    demodulate = staticmethod(demodulation.demodulate)
    demodulate_backward = staticmethod(demodulation.demodulate_backward)
    resample = staticmethod(resampling.resample)
    squared_norms = staticmethod(penalty.squared_norms)
    tangent_seed = staticmethod(penalty.tangent_seed)

    def __init__(self, weight_norm: WeightNormKernels) -> None:
        self.weight_norm = weight_norm

    def for_plan(self, sizes: Sizes) -> "TritonBackend":
        return self

    def fuses_critic_head(self, real: Tensor, fake: Tensor, r1: Tensor | None) -> bool:
        return True

    def fuses_generator_head(self, fake: Tensor) -> bool:
        return True

    def joins_pairs(self, geometry: Geometry, shape: Sequence[int]) -> bool:
        return False

    def prepare(self, layers: Sequence[Layer], dtype: torch.dtype) -> list[Filters]:
        filters = []
        for geometry, _, v, _, bias, _ in layers:
            transposed = None
            if arithmetic(dtype, geometry) == "tf32" and geometry.frames is None:
                # Hopper reads TF32 operands only along the reduction, which differs by pass.
                shape = geometry.groups, geometry.filter_length, geometry.group_outputs
                transposed = blank(v, shape, dtype)
            weight = blank_images(v, geometry.weight_shape, planar=False, dtype=dtype)
            bias_copy = None if bias is None else blank(bias, bias.shape)
            filters.append(Filters(weight, transposed, bias=bias_copy))
        self.weight_norm.fill_filters([dense(layer) for layer in layers], filters)
        return filters

    def project(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads]
    ) -> list[LayerGrads]:
        layers = [dense(layer) for layer in layers]
        grads = [
            LayerGrads(
                torch.empty_like(v),
                None if g is None else blank(g, g.shape),
                None if partial.bias is None else blank(v, (len(v),)),
            )
            for (_, _, v, g, *_), partial in zip(layers, partials, strict=True)
        ]
        self.weight_norm.fill_grads(layers, partials, grads)
        return grads

    def arrange(self, x: Tensor) -> Tensor:
        return readable(x)

    def lasting_filters(self, filters: Filters, layer: Layer) -> Filters:
        return filters

    def shared_filters(self, filters: Filters, geometry: Geometry, shape: Sequence[int]) -> Filters:
        return filters

    def computed_bias(self, filters: Filters, bias: Tensor, gain: float) -> Tensor:
        assert filters.bias is not None
        return filters.bias

    def weight_of(self, filters: Filters) -> Tensor:
        return filters.weight

    def conv(
        self,
        x: Tensor,
        filters: Filters,
        geometry: Geometry,
        epilogue: Epilogue,
        tile: Tile | None = None,
    ) -> Result:
        if geometry.frames:
            return cudnn.conv(x, filters, geometry, epilogue)
        tile = tile or conv_tile(forward_product(x, geometry))
        return conv_forward(x, filters, geometry, epilogue, tile)

    def input_grad(
        self,
        dy: Tensor,
        filters: Filters,
        geometry: Geometry,
        size: Size,
        epilogue: Epilogue,
        tile: Tile | None = None,
    ) -> Result:
        if geometry.frames:
            return cudnn.input_grad(dy, filters, geometry, size, epilogue)
        as_run, run_size, product = input_grad_work(dy, geometry, size, epilogue)
        if as_run is not geometry and epilogue.addend is not None:
            epilogue = epilogue._replace(addend=as_rows(epilogue.addend)[:, :, None, None])
        result = conv_input_grad(
            dy, filters, as_run, run_size, epilogue, tile or conv_tile(product)
        )
        if as_run is geometry:
            return result
        values, moments = result.values, result.moments
        if moments is not None:
            moments = moments.view(2, -1, geometry.in_channels)
        return Result(from_rows(values.flatten(1), size).detach(), None, moments)

    def weight_grad(
        self,
        x: Tensor,
        dy: Tensor,
        geometry: Geometry,
        with_bias: bool,
        sample_scale: Tensor | None = None,
        also: Pair | None = None,
        tile: Tile | None = None,
    ) -> PartialGrads:
        if geometry.frames:
            return cudnn.weight_grad(x, dy, geometry, with_bias, sample_scale, also)
        tile = tile or weight_grad_tile(weight_grad_product(dy, geometry))
        return conv_weight_grad(x, dy, geometry, with_bias, sample_scale, also, tile)

    def bias_grad(self, dy: Tensor, sample_scale: Tensor | None) -> Tensor:
        return bias_grad(dy, sample_scale).sum(0)

    def activate(self, x: Tensor, slope: float, keep_mask: bool) -> Result:
        return apply_epilogue(x, Epilogue(slope=slope, keep_mask=keep_mask))

    def gated_resample(
        self, x: Tensor, taps: Tensor, step: Resampling, mask: Tensor, slope: float
    ) -> Tensor:
        return resampling.resample(x, taps, step, False, mask, slope)

    def gate(self, dy: Tensor, mask: Tensor, slope: float) -> Tensor:
        return apply_epilogue(dy, Epilogue(slope=slope, mask=mask)).values

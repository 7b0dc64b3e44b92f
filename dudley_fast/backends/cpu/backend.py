"""The C++ kernels of csrc/cpu as a back end, for float32. What they lack comes from aten."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor, get_num_threads

from ...binding import launch
from ...layout import blank_images, channels_last, image_size, is_channels_last, laid_out
from ...plan.geometry import Geometry, Size
from ...plan.plans import Sizes
from ...specs import Epilogue, Layer, LayerGrads, PartialGrads, Result
from ..aten import backend as aten
from ..aten.weights import layer_grads, prepared_weight
from ..interface import Backend
from .head import CpuHead

# As in csrc/cpu/thin.h: a layer with so few channels on one side, and so few taps on them.
THIN_CHANNELS, THIN_TAPS = 7, 256
HUGE_PAGES_FROM_BYTES = 2**22


def load_cpu_extension() -> Any:
    return import_module("dudley_fast._cpu")


@lru_cache(1024)
def wins(geometry: Geometry) -> bool:
    """Whether these kernels beat oneDNN and BLAS. A rule, so that every run chooses alike."""
    if geometry.is_linear:
        # Only while a call's overhead counts for more than its product.
        return geometry.filter_length <= min(1024, 2**17 // geometry.out_channels)
    if geometry.out_channels <= THIN_CHANNELS:
        # So few filters leave most lanes idle, except in the kernels of csrc/cpu/mirrored.h.
        return (
            geometry.groups == 1
            and geometry.in_channels > THIN_CHANNELS
            and geometry.stride == geometry.dilation == (1, 1)
            and (geometry.taps == 1 or any(geometry.padding))  # or it may leave a single pixel
            and geometry.taps * geometry.out_channels <= THIN_TAPS
        )
    # Narrow groups use only part of each cache line, which long filters make up for.
    narrowest = min(geometry.group_inputs, geometry.group_outputs)
    return geometry.groups == 1 or narrowest >= (8 if geometry.taps >= 32 else 16)


@overload
def floats(tensor: Tensor) -> Tensor: ...
@overload
def floats(tensor: None) -> None: ...
def floats(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.dtype is torch.float32 and tensor.is_contiguous()):
        return tensor
    return tensor.float().contiguous()


class Filters(NamedTuple):
    """As in csrc/cpu/kernels.h. A layer that these kernels do not serve has aten's."""

    v: Tensor  # planar
    scale: Tensor | None = None
    panels: Tensor | None = None  # their transform, for inputs of one size


class Partials(PartialGrads):
    """From these kernels: planar, and free to be overwritten."""


class Problem(NamedTuple):
    """A conv on one shape, with the `Needs` of csrc/cpu/kernels.h."""

    method: str
    conv: Any
    planar_conv: Any  # None where the input must be channels-last
    output_shape: tuple[int, ...]
    splits: int
    panel_floats: int

    def reading(self, x: Tensor) -> tuple[Any, Tensor]:
        if self.planar_conv and x.is_contiguous():
            return self.planar_conv, x
        return self.conv, channels_last(x)


class CpuBackend(CpuHead, aten.AtenBackend):
    def __init__(self, extension: Any, build: str, serves: Callable[[Geometry], bool]) -> None:
        self.extension, self.kernels, self.serves = extension, extension.builds[build], serves
        super().__init__()
        self.problem = lru_cache(1024)(self.described)

    def for_plan(self, sizes: Sizes) -> Backend:
        return self if any(map(self.serves, sizes.geometries)) else super().for_plan(sizes)

    def described(self, geometry: Geometry, batch: int, size: Size) -> Problem:
        sides = geometry.output_size(size)
        conv, planar_conv = (
            self.extension.Conv(batch, *size, *sides, *geometry[:-1], planar)
            for planar in (False, True)
        )
        method, splits, panel_floats = self.kernels.needs(conv)
        return Problem(
            method,
            conv,
            planar_conv if method == "thin" else None,
            (batch, geometry.out_channels, *sides),
            splits,
            panel_floats,
        )

    def to_fill(self, fresh: Tensor) -> Tensor:
        if fresh.nbytes >= HUGE_PAGES_FROM_BYTES:
            launch(self.extension.prefer_huge_pages, fresh, fresh.nbytes)
        return fresh

    def prepare(self, layers: Sequence[Layer], dtype: torch.dtype) -> list[Any]:
        return [
            self.unpacked(layer) if self.serves(layer.geometry) else prepared_weight(layer, dtype)
            for layer in layers
        ]

    def unpacked(self, layer: Layer) -> Filters:
        """The kernels scale and repack `v` themselves, so it is not copied."""
        v, g, shape = floats(layer.v.detach()), floats(layer.g), layer.geometry
        v = v.view(shape.weight_shape)
        if g is None:
            return Filters(v)
        scale, norm = g.new_empty(g.numel()), (v, g, shape.out_channels, shape.filter_length)
        launch(self.kernels.filter_scales, norm, scale, get_num_threads())
        return Filters(v, scale)

    def lasting_filters(self, filters: Any, layer: Layer) -> Any:
        if isinstance(filters, Filters) and floats(layer.v) is layer.v:
            return filters._replace(v=filters.v.clone())
        return filters

    def shared_filters(self, filters: Any, geometry: Geometry, shape: Sequence[int]) -> Any:
        problem = self.problem(geometry, shape[0], (shape[2], shape[3]))
        if not (isinstance(filters, Filters) and problem.panel_floats):
            return filters
        panels = filters.v.new_empty(problem.panel_floats)
        launch(self.kernels.transform_filters, problem.conv, filters, panels, get_num_threads())
        return filters._replace(panels=panels)

    def weight_of(self, filters: Any) -> Tensor:
        if not isinstance(filters, Filters):
            return super().weight_of(filters)
        return filters.v if filters.scale is None else filters.v * filters.scale.view(-1, 1, 1, 1)

    def project(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads]
    ) -> list[LayerGrads]:
        return [
            self.projected(layer, partial)
            if isinstance(partial, Partials)
            else layer_grads(layer, partial)
            for layer, partial in zip(layers, partials, strict=True)
        ]

    def projected(self, layer: Layer, partials: Partials) -> LayerGrads:
        (geometry, _, v, g, _), (weight, bias) = layer, partials
        splits, operands = weight.shape[0], (None, None) if g is None else (floats(v), floats(g))
        # Not a view, so that autograd may add to it in place.
        d_v = weight.view(v.shape).detach() if splits == 1 else weight.new_empty(v.shape)
        d_g = None if g is None else weight.new_empty(g.shape)
        if g is not None or splits > 1:
            norm = *operands, geometry.out_channels, geometry.filter_length
            launch(self.kernels.project, norm, weight, splits, d_v, d_g, get_num_threads())
        if bias is not None:
            bias = bias[0].detach() if splits == 1 else bias.sum(0)
        return LayerGrads(d_v, d_g, bias)

    def arrange(self, x: Tensor) -> Tensor:
        return x if x.shape[1] <= THIN_CHANNELS and x.is_contiguous() else channels_last(x)

    def finish(
        self, kernel: Any, operands: Sequence[Any], epilogue: Epilogue, out: Tensor
    ) -> Result:
        """Runs a kernel that fills `out` through an epilogue."""
        mask = signs = kept = addend = None
        activates = epilogue.slope is not None
        if activates and epilogue.mask is not None:
            given = channels_last(epilogue.mask)
            mask, signs = (given, None) if given.dtype is torch.bool else (None, given)
            addend = None if epilogue.addend is None else channels_last(epilogue.addend)
        elif activates and epilogue.keep_mask:
            kept = self.to_fill(torch.empty_like(out, dtype=torch.bool))
        bias = floats(epilogue.bias), floats(epilogue.sample_scale)
        native = *bias, activates, epilogue.slope or 0.0, mask, signs, kept, addend
        launch(kernel, *operands, native, self.to_fill(out), get_num_threads())
        if epilogue.addend is not None and not activates:
            out.add_(epilogue.addend)
        if epilogue.late_addend is not None:
            out.add_(epilogue.late_addend)
        copy = aten.planar_copy(out) if epilogue.planar_copy else None
        # Only an `out` that is to be planar can have been made otherwise.
        return Result(laid_out(out, planar=True) if epilogue.planar else out, kept, None, copy)

    def conv(self, x: Tensor, filters: Any, geometry: Geometry, epilogue: Epilogue) -> Result:
        if not self.serves(geometry):
            return super().conv(x, filters, geometry, epilogue)
        if epilogue.keep_sum or (epilogue.addend is not None and epilogue.mask is None):
            values = self.conv(x, filters, geometry, Epilogue(*epilogue[:2])).values
            return aten.finish(values, epilogue._replace(bias=None))
        problem = self.problem(geometry, x.shape[0], image_size(x))
        conv, x = problem.reading(x)
        y = blank_images(x, problem.output_shape, planar=False)
        return self.finish(self.kernels.forward, (conv, x, filters), epilogue, y)

    def input_grad(
        self, dy: Tensor, filters: Any, geometry: Geometry, size: Size, epilogue: Epilogue
    ) -> Result:
        if not self.serves(geometry):
            return super().input_grad(dy, filters, geometry, size, epilogue)
        own_signs = epilogue.slope is not None and epilogue.mask is None
        if epilogue.bias is not None or epilogue.keep_sum or own_signs:  # of a transposed conv
            values = self.input_grad(dy, filters, geometry, size, Epilogue()).values
            return aten.finish(values, epilogue)
        problem = self.problem(geometry, dy.shape[0], size)
        # Masks are channels-last.
        planar = epilogue.planar and epilogue.slope is None and problem.planar_conv is not None
        dy, conv = channels_last(dy), problem.planar_conv if planar else problem.conv
        dx = blank_images(dy, (dy.shape[0], geometry.in_channels, *size), planar)
        return self.finish(self.kernels.input_grad, (conv, dy, filters), epilogue, dx)

    def weight_grad(
        self,
        x: Tensor,
        dy: Tensor,
        geometry: Geometry,
        with_bias: bool,
        sample_scale: Tensor | None = None,
    ) -> PartialGrads:
        if not self.serves(geometry):
            return super().weight_grad(x, dy, geometry, with_bias, sample_scale)
        problem = self.problem(geometry, x.shape[0], image_size(x))
        (conv, x), dy, scale = problem.reading(x), channels_last(dy), floats(sample_scale)
        weight = x.new_empty((problem.splits, *geometry.weight_shape))
        bias = x.new_empty((problem.splits, geometry.out_channels)) if with_bias else None
        partials = self.to_fill(weight), bias, scale
        launch(self.kernels.weight_grad, conv, x, dy, partials, get_num_threads())
        return Partials(weight, bias)

    def gate(self, dy: Tensor, mask: Tensor, slope: float) -> Tensor:
        dy, out = channels_last(dy), blank_images(dy, dy.shape, planar=False)
        epilogue = Epilogue(slope=slope, mask=mask)
        return self.finish(self.kernels.gate, (dy, dy.numel()), epilogue, out).values

    def squared_norms(self, g: Tensor) -> Tensor:
        g, samples = g if g.is_contiguous() else channels_last(g), g.shape[0]
        out = g.new_empty(samples)
        sizes = samples, g.numel() // samples
        launch(self.kernels.squared_norms, g, *sizes, out, get_num_threads())
        return out

    def tangent_seed(self, x: Tensor, g: Tensor, c: Tensor, e: Tensor) -> Tensor:
        if g.shape != x.shape:
            return super().tangent_seed(x, g, c, e)
        planar = not is_channels_last(x)
        operands = laid_out(x, planar), laid_out(g, planar), floats(c), floats(e)
        u, sizes = blank_images(x, x.shape, planar), (x.shape[0], x.numel() // x.shape[0])
        launch(self.kernels.tangent_seed, *operands, *sizes, self.to_fill(u), get_num_threads())
        return u

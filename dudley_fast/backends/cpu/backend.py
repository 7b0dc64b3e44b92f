"""The C++ kernels of csrc/cpu as a back end, for float32. What they lack comes from aten."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor, get_num_threads

from ...binding import launch
from ...layout import blank_images, image_size, is_channels_last, laid_out, memory_format
from ...plan.geometry import Geometry, Size
from ...plan.plans import Sizes
from ...reference import scaled
from ...specs import Epilogue, Layer, LayerGrads, Pair, PartialGrads, Result
from ..aten import backend as aten
from ..aten.weights import layer_grads, prepared_weight
from ..interface import Backend
from . import clips
from .channelwise import CpuChannelwise
from .head import CpuHead
from .normalisation import CpuNormalisation

HUGE_PAGES_FROM_BYTES = 2**22
MOST_PAIRS = 3  # as in csrc/cpu/kernels.h
USUAL_BATCH, USUAL_SIDE = 16, 16  # of a conv's output, where the rule is not told


def load_cpu_extension() -> Any:
    return import_module("dudley_fast._cpu")


def chosen_build() -> str:
    """The widest that torch's own kernels use, which ATEN_CPU_CAPABILITY can narrow."""
    allowed = {"AVX512": ("AVX-512", "AVX2"), "AVX2": ("AVX2",)}
    names = allowed.get(torch.backends.cpu.get_cpu_capability(), ())
    return next((name for name in names if name in load_cpu_extension().builds), "portable")


def is_planar(images: Tensor) -> bool:
    return images.is_contiguous() and not is_channels_last(images)


def wants_planar(epilogue: Epilogue) -> bool:
    return epilogue.planar or (epilogue.mask is not None and is_planar(epilogue.mask))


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


class Needs(NamedTuple):
    """As in csrc/cpu/kernels.h."""

    wins: bool
    method: str | None
    splits: int
    panel_floats: int
    joins_pairs: bool


class CpuBackend(CpuHead, CpuChannelwise, clips.CpuClips, CpuNormalisation, aten.AtenBackend):
    """Unless it is `forced`, it leaves to aten the layers that csrc/cpu/rule.h declines.

    The kernels read and write either layout. A mask has that of the values that it came with.
    """

    def __init__(self, extension: Any, build: str, forced: bool) -> None:
        super().__init__()
        self.extension, self.kernels, self.forced = extension, extension.builds[build], forced
        self.serves: Callable[[Geometry], bool] = lru_cache(1024)(self.usually_serves)

    def described(
        self,
        geometry: Geometry,
        shape: Sequence[int],
        planar_input: bool = False,
        planar_output: bool = False,
    ) -> Any:
        batch, _, height, width = shape
        sizes = batch, height, width, *geometry.output_size((height, width))
        return self.extension.Conv(*sizes, *geometry[:-2], planar_input, planar_output)

    def needs(self, geometry: Geometry, shape: Sequence[int], planar: bool = False) -> Needs:
        return Needs._make(self.kernels.needs(self.described(geometry, shape, planar)))

    def serves_on(self, geometry: Geometry, shape: Sequence[int], planar: bool = True) -> bool:
        if geometry.frames:
            flat = clips.flat_shape(geometry, shape)
            pays = self.forced or clips.folding_pays(geometry, math.prod(flat))
            return pays and self.serves_on(clips.folded(geometry), flat, planar)
        needs = self.needs(geometry, shape, planar)
        return needs.wins or (self.forced and needs.method is not None)

    def usually_serves(self, geometry: Geometry) -> bool:
        if geometry.frames:
            pays = self.forced or clips.folding_pays(geometry)
            return pays and self.serves(clips.folded(geometry))
        stride_h, stride_w = (min(stride, USUAL_SIDE) for stride in geometry.stride)
        usual = geometry._replace(stride_h=stride_h, stride_w=stride_w)
        sides = (1, 1) if geometry.is_linear else (USUAL_SIDE, USUAL_SIDE)
        size = (max(1, side) for side in usual.transposed_size(sides, (0, 0)))
        return self.serves_on(usual, (USUAL_BATCH, geometry.in_channels, *size))

    def for_plan(self, sizes: Sizes) -> Backend:
        pairs = zip(sizes.geometries, sizes.conv_inputs, strict=True)
        # Between other layers, the kernels' epilogues gain as much as reading NCHW in place does.
        planar = sizes.planar_input or len(sizes.geometries) > 1
        served = {each for each, shape in pairs if self.serves_on(each, shape, planar)}
        if not served:
            return aten.AtenBackend().for_plan(sizes)
        if served == set(filter(self.serves, sizes.geometries)):
            return self
        particular = copy(self)
        particular.serves = served.__contains__
        return particular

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
        if g is None and layer.gains.weight == 1:
            return Filters(v)
        scale = v.new_empty(shape.out_channels)
        norm = v, g, layer.gains.weight, shape.out_channels, shape.filter_length
        launch(self.kernels.filter_scales, norm, scale, get_num_threads())
        return Filters(v, scale)

    def lasting_filters(self, filters: Any, layer: Layer) -> Any:
        if isinstance(filters, Filters) and floats(layer.v) is layer.v:
            return filters._replace(v=filters.v.clone())
        return filters

    def shared_filters(self, filters: Any, geometry: Geometry, shape: Sequence[int]) -> Any:
        if not isinstance(filters, Filters) or geometry.frames:
            return filters
        if not (panel_floats := self.needs(geometry, shape).panel_floats):
            return filters
        conv, panels = self.described(geometry, shape), filters.v.new_empty(panel_floats)
        launch(self.kernels.transform_filters, conv, filters, panels, get_num_threads())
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
        (geometry, _, v, g, _, gains), (weight, bias) = layer, partials
        splits, operands = weight.shape[0], (None, None) if g is None else (floats(v), floats(g))
        # Not a view, so that autograd may add to it in place.
        d_v = weight.view(v.shape).detach() if splits == 1 else weight.new_empty(v.shape)
        d_g = None if g is None else weight.new_empty(g.shape)
        if g is not None or splits > 1 or gains.weight != 1:
            norm = *operands, gains.weight, geometry.out_channels, geometry.filter_length
            launch(self.kernels.project, norm, weight, splits, d_v, d_g, get_num_threads())
        if bias is not None:
            bias = scaled(bias[0].detach() if len(bias) == 1 else bias.sum(0), gains.bias)
        return LayerGrads(d_v, d_g, bias)

    def in_layout(self, images: Tensor, planar: bool) -> Tensor:
        has_it = images.is_contiguous(memory_format=memory_format(planar))
        other = images.is_contiguous(memory_format=memory_format(not planar))
        if other and not has_it and images.dtype is torch.float32:
            return self.relaid(images, planar)
        return images.contiguous(memory_format=memory_format(planar))

    def relaid(self, images: Tensor, planar: bool) -> Tensor:
        """A copy of images that are dense in the other layout."""
        samples, channels, height, width = images.shape
        out = self.to_fill(blank_images(images, images.shape, planar))
        sizes = samples, channels, height * width
        launch(self.kernels.change_layout, images, *sizes, planar, out, get_num_threads())
        return out

    def arrange(self, x: Tensor) -> Tensor:
        if x.is_contiguous() or is_channels_last(x):
            return x
        return x.contiguous(memory_format=memory_format(x.stride(1) > x.stride(3)))

    def blank_result(self, like: Tensor, shape: Sequence[int], epilogue: Epilogue) -> Tensor:
        return blank_images(like, shape, wants_planar(epilogue))

    def finish(
        self, kernel: Any, operands: Sequence[Any], epilogue: Epilogue, out: Tensor
    ) -> Result:
        """Runs a kernel that fills `out` through an epilogue."""
        mask = signs = kept = None
        activates, planar = epilogue.slope is not None, is_planar(out)
        gates_its_sum = activates and epilogue.mask is None and epilogue.addend is not None
        if epilogue.keep_sum or gates_its_sum:
            total = self.finish(kernel, operands, Epilogue(*epilogue[:3]), out).values
            rest = epilogue._replace(bias=None, addend=None, keep_sum=False)
            out = torch.empty_like(total) if epilogue.keep_sum else total
            result = self.finish(self.kernels.gate, (total, total.numel()), rest, out)
            return result._replace(kept_sum=total if epilogue.keep_sum else None)
        if activates and epilogue.mask is not None:
            given = self.in_layout(epilogue.mask, planar)
            mask, signs = (given, None) if given.dtype is torch.bool else (None, given)
        elif activates and epilogue.keep_mask:
            kept = self.to_fill(torch.empty_like(out, dtype=torch.bool))
        addend = None if epilogue.addend is None else self.in_layout(epilogue.addend, planar)
        bias = floats(epilogue.bias), floats(epilogue.sample_scale)
        native = *bias, activates, epilogue.slope or 0.0, mask, signs, kept, addend
        launch(kernel, *operands, native, self.to_fill(out), get_num_threads())
        if epilogue.late_addend is not None:
            out.add_(self.in_layout(epilogue.late_addend, planar))
        wants_copy = epilogue.planar_copy and not planar
        return Result(out, kept, None, self.relaid(out, planar=True) if wants_copy else None)

    def finished(self, values: Tensor, epilogue: Epilogue) -> Result:
        """An epilogue without a bias, on `values` that may be overwritten."""
        values = self.in_layout(values, wants_planar(epilogue))
        return self.finish(self.kernels.gate, (values, values.numel()), epilogue, values.detach())

    def conv(self, x: Tensor, filters: Any, geometry: Geometry, epilogue: Epilogue) -> Result:
        if not self.serves(geometry):
            return super().conv(x, filters, geometry, epilogue)
        work = self.clip_conv if geometry.frames else self.flat_conv
        return work(x, filters, geometry, epilogue)

    def flat_conv(self, x: Tensor, filters: Any, geometry: Geometry, epilogue: Epilogue) -> Result:
        x, shape = self.arrange(x), (len(x), geometry.out_channels)
        y = self.blank_result(x, (*shape, *geometry.output_size(image_size(x))), epilogue)
        conv = self.described(geometry, x.shape, is_planar(x), is_planar(y))
        return self.finish(self.kernels.forward, (conv, x, filters), epilogue, y)

    def input_grad(
        self, dy: Tensor, filters: Any, geometry: Geometry, size: Size, epilogue: Epilogue
    ) -> Result:
        if not self.serves(geometry):
            return super().input_grad(dy, filters, geometry, size, epilogue)
        work = self.clip_input_grad if geometry.frames else self.flat_input_grad
        return work(dy, filters, geometry, size, epilogue)

    def flat_input_grad(
        self, dy: Tensor, filters: Any, geometry: Geometry, size: Size, epilogue: Epilogue
    ) -> Result:
        dy = self.arrange(dy)
        dx = self.blank_result(dy, (len(dy), geometry.in_channels, *size), epilogue)
        conv = self.described(geometry, dx.shape, is_planar(dx), is_planar(dy))
        return self.finish(self.kernels.input_grad, (conv, dy, filters), epilogue, dx)

    def weight_grad(
        self,
        x: Tensor,
        dy: Tensor,
        geometry: Geometry,
        with_bias: bool,
        sample_scale: Tensor | None = None,
        also: Pair | None = None,
    ) -> PartialGrads:
        if not self.serves(geometry):
            return super().weight_grad(x, dy, geometry, with_bias, sample_scale, also)
        pairs = [(x, dy)] if also is None else [(x, dy), also]
        if frames := geometry.frames:
            pairs = [
                (self.flat_input(a, geometry), self.flat(b, geometry, frames.outputs))
                for a, b in pairs
            ]
            sample_scale = clips.per_flat_sample(sample_scale, geometry)
            geometry = clips.folded(geometry)
        return self.joint_weight_grad(pairs, geometry, int(with_bias), sample_scale)

    def joins_pairs(self, geometry: Geometry, shape: Sequence[int]) -> bool:
        is_served = geometry.frames is None and self.serves(geometry)
        return is_served and self.needs(geometry, shape).joins_pairs

    def joint_weight_grad(
        self, pairs: Sequence[Pair], geometry: Geometry, biased: int, sample_scale: Tensor | None
    ) -> PartialGrads:
        """The first `biased` pairs count for the bias too, and the very first by `sample_scale`."""
        x, dy = first = self.arrange(pairs[0][0]), self.arrange(pairs[0][1])
        layouts, needs = (is_planar(x), is_planar(dy)), self.needs(geometry, x.shape)
        others = (tuple(map(self.in_layout, pair, layouts)) for pair in pairs[1:])
        alike, conv = [first, *others], self.described(geometry, x.shape, *layouts)
        groups = [alike] if needs.joins_pairs else [[pair] for pair in alike]
        weight = self.to_fill(x.new_empty((len(groups) * needs.splits, *geometry.weight_shape)))
        bias = x.new_empty((needs.splits, geometry.out_channels)) if biased else None
        for k, group in enumerate(groups):
            given = *group, *[(None, None)] * (MOST_PAIRS - len(group)), len(group), biased
            partials = weight[k * needs.splits], None if k else bias, floats(sample_scale)
            launch(self.kernels.weight_grad, conv, given, partials, get_num_threads())
        return Partials(weight, bias)

    def gate(self, dy: Tensor, mask: Tensor, slope: float) -> Tensor:
        epilogue = Epilogue(slope=slope, mask=mask)
        out = self.blank_result(dy, dy.shape, epilogue)
        dy = self.in_layout(dy, is_planar(out))
        return self.finish(self.kernels.gate, (dy, dy.numel()), epilogue, out).values

    def squared_norms(self, g: Tensor) -> Tensor:
        g, samples = self.arrange(g), g.shape[0]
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

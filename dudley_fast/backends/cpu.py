"""The C++ kernels of csrc/cpu as a back end, for float32. What they lack comes from aten."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..geometry import Geometry, Size
from ..layout import channels_last, image_size, laid_out
from ..specs import Epilogue, Filters, Layer, LayerGrads, PartialGrads, Result
from . import aten
from .native import address
from .torch_convs import shape_only


def load_cpu_extension() -> Any:
    return import_module("dudley_fast._cpu")


def wins(geometry: Geometry) -> bool:
    """Whether these kernels beat oneDNN and BLAS. A rule, so that every run chooses alike."""
    if geometry.is_linear:
        return False
    # Narrow groups use only part of each cache line, which long filters make up for.
    narrowest = min(geometry.group_inputs, geometry.group_outputs)
    return geometry.groups == 1 or narrowest >= (8 if geometry.taps >= 32 else 16)


def floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to(torch.float32).contiguous()


class CpuBackend(aten.AtenBackend):
    def __init__(self, extension: Any, build: str, serves: Callable[[Geometry], bool]) -> None:
        self.extension, self.kernels, self.serves = extension, extension.builds()[build], serves

    def prepare(self, layers: Sequence[Layer], dtype: torch.dtype) -> list[Filters]:
        return [
            self.unpacked(layer)
            if self.serves(layer.geometry)
            else Filters(aten.prepared_weight(layer, dtype))
            for layer in layers
        ]

    @staticmethod
    def unpacked(layer: Layer) -> Filters:
        """The kernels scale and repack each block of `v` as they reach it, so nothing is copied."""
        v = layer.v.detach().reshape(layer.geometry.weight_shape).to(torch.float32).contiguous()
        scale = None if layer.g is None else layer.g.flatten() / aten.filter_norms(v).flatten()
        return Filters(v, scale=scale)

    def project(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads]
    ) -> list[LayerGrads]:
        return [
            self.projected(layer, partial)
            if partial.disposable
            else aten.layer_grads(layer, partial)
            for layer, partial in zip(layers, partials, strict=True)
        ]

    def projected(self, layer: Layer, partials: PartialGrads) -> LayerGrads:
        (geometry, _, v, g, _), (weight, bias, _) = layer, partials
        d_g = None if g is None else g.new_empty(g.shape)
        operands = (None, None) if g is None else (floats(v), floats(g))
        sizes = len(weight), geometry.out_channels, geometry.filter_length
        self.kernels.project(
            address(weight), *sizes, *map(address, (*operands, d_g)), torch.get_num_threads()
        )
        # Not a view, so that autograd may add to it in place.
        d_v = (
            weight[0].view(v.shape).detach()
            if len(weight) == 1
            else weight[0].clone().view(v.shape)
        )
        return LayerGrads(d_v, d_g, None if bias is None else bias[0])

    def described(self, geometry: Geometry, batch: int, size: Size) -> Any:
        return self.extension.Conv(batch, *size, *geometry.output_size(size), *geometry[:-1])

    def finishing(self, epilogue: Epilogue, out: Tensor, work: Callable[[Any], None]) -> Result:
        """Runs `work`, which fills `out` through the extension's form of `epilogue`."""
        bias, scale = floats(epilogue.bias), floats(epilogue.sample_scale)
        mask = signs = kept = None
        activates = epilogue.slope is not None
        if activates and epilogue.mask is not None:
            given = channels_last(epilogue.mask)
            mask, signs = (given, None) if given.dtype == torch.bool else (None, given)
        elif activates and epilogue.keep_mask:
            kept = torch.empty_like(out, dtype=torch.bool)
        settings = address(bias), address(scale), activates, epilogue.slope or 0.0
        work(self.extension.Epilogue(*settings, *map(address, (mask, signs, kept))))
        return Result(laid_out(out, epilogue.planar), kept)

    def run(
        self,
        kernel: Any,
        conv: Any,
        source: Tensor,
        filters: Filters,
        epilogue: Epilogue,
        out: Tensor,
    ) -> Result:
        source = channels_last(source)
        operands = address(source), address(filters.weight), address(filters.scale)
        return self.finishing(
            epilogue,
            out,
            lambda e: kernel(conv, *operands, e, address(out), torch.get_num_threads()),
        )

    def conv(self, x: Tensor, filters: Filters, geometry: Geometry, epilogue: Epilogue) -> Result:
        if not self.serves(geometry):
            return super().conv(x, filters, geometry, epilogue)
        y = shape_only(x, (len(x), geometry.out_channels, *geometry.output_size(image_size(x))))
        conv = self.described(geometry, len(x), image_size(x))
        return self.run(self.kernels.forward, conv, x, filters, epilogue, y)

    def input_grad(
        self, dy: Tensor, filters: Filters, geometry: Geometry, size: Size, epilogue: Epilogue
    ) -> Result:
        if not self.serves(geometry):
            return super().input_grad(dy, filters, geometry, size, epilogue)
        dx = shape_only(dy, (len(dy), geometry.in_channels, *size))
        conv = self.described(geometry, len(dy), size)
        return self.run(self.kernels.input_grad, conv, dy, filters, epilogue, dx)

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
        x, dy, conv = (
            channels_last(x),
            channels_last(dy),
            self.described(geometry, len(x), image_size(x)),
        )
        weight = x.new_empty(self.kernels.splits(conv), *geometry.weight_shape)
        self.kernels.weight_grad(conv, *map(address, (x, dy, weight)), torch.get_num_threads())
        return PartialGrads(weight, aten.bias_grad(dy, sample_scale) if with_bias else None, True)

    def gate(self, dy: Tensor, mask: Tensor, slope: float) -> Tensor:
        dy, out = channels_last(dy), shape_only(dy, dy.shape)

        def work(epilogue: Any) -> None:
            self.kernels.gate(
                address(dy), dy.numel(), epilogue, address(out), torch.get_num_threads()
            )

        return self.finishing(Epilogue(slope=slope, mask=mask), out, work).values

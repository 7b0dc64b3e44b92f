"""Launches the CUDA kernels of csrc/cuda, which prepare or project all layers at once."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...specs import Filters, Layer, LayerGrads, PartialGrads


def load_extension() -> Any:
    return import_module("dudley_fast._C")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class NativeWeightNorm:
    """The twin of `kernels.weight_norm`."""

    def __init__(self, extension: Any) -> None:
        self.extension = extension
        self.types = {
            torch.float32: extension.Type.float32,
            torch.bfloat16: extension.Type.bfloat16,
            torch.float16: extension.Type.float16,
        }

    def describe(self, layer: Layer) -> Any:
        shape, _, v, g, _ = layer
        return self.extension.Layer(
            *(address(v), address(g), self.types[v.dtype], shape.out_channels, shape.group_outputs),
            *(shape.group_inputs, shape.filter_length, v.is_contiguous()),
        )

    @staticmethod
    def launch(kernel: Any, jobs: Sequence[Any], like: Tensor) -> None:
        with torch.cuda.device_of(like):
            stream = torch.cuda.current_stream().cuda_stream if like.is_cuda else 0
            kernel(jobs, like.get_device(), stream)

    def fill_filters(self, layers: Sequence[Layer], filters: Sequence[Filters]) -> None:
        jobs = [
            self.extension.PrepareJob(
                *(self.describe(layer), address(each.weight), self.types[each.weight.dtype]),
                *map(address, (each.transposed, layer.bias, each.bias)),
            )
            for layer, each in zip(layers, filters, strict=True)
        ]
        self.launch(self.extension.prepare_filters, jobs, layers[0].v)

    def fill_grads(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads], grads: Sequence[LayerGrads]
    ) -> None:
        jobs = [
            self.extension.ProjectJob(
                *(self.describe(layer), address(weight), self.types[weight.dtype], len(weight)),
                *(address(bias), 0 if bias is None else len(bias), *map(address, blanks)),
            )
            for layer, (weight, bias, _), blanks in zip(layers, partials, grads, strict=True)
        ]
        self.launch(self.extension.project_grads, jobs, layers[0].v)

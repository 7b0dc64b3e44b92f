"""Launches the CUDA kernels of csrc/cuda, which prepare or project all layers at once."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...binding import Computed, launch
from ...specs import Layer, LayerGrads, PartialGrads
from .devices import current_stream, replay_on_device_of
from .kernels.filters import Filters


def load_extension() -> Any:
    return import_module("dudley_fast._C")


class NativeWeightNorm:
    """The twin of `kernels.weight_norm`."""

    def __init__(self, extension: Any) -> None:
        self.extension = extension
        self.types = {
            torch.float32: extension.Type.float32,
            torch.bfloat16: extension.Type.bfloat16,
            torch.float16: extension.Type.float16,
        }

    def described(self, layer: Layer) -> tuple[Any, ...]:
        """The `Layer` of csrc/cuda/jobs.h."""
        shape, _, v, g, _, gains = layer
        sizes = shape.out_channels, shape.group_outputs, shape.group_inputs, shape.filter_length
        return v, g, *gains, self.types[v.dtype], *sizes, v.is_contiguous()

    @staticmethod
    def launch(kernel: Any, jobs: Sequence[Any], like: Tensor) -> None:
        device = like.get_device()
        with torch.cuda.device_of(like):
            launch(kernel, jobs, device, Computed(current_stream, (device,)))
        replay_on_device_of(like)

    def fill_filters(self, layers: Sequence[Layer], filters: Sequence[Filters]) -> None:
        jobs = [
            (self.described(layer), weight, self.types[weight.dtype], transposed, layer.bias, copy)
            for layer, (weight, transposed, copy) in zip(layers, filters, strict=True)
        ]
        self.launch(self.extension.prepare_filters, jobs, layers[0].v)

    def fill_grads(
        self, layers: Sequence[Layer], partials: Sequence[PartialGrads], grads: Sequence[LayerGrads]
    ) -> None:
        jobs = [
            (
                *(self.described(layer), weight, self.types[weight.dtype], len(weight)),
                *(bias, 0 if bias is None else len(bias), *blanks),
            )
            for layer, (weight, bias), blanks in zip(layers, partials, grads, strict=True)
        ]
        self.launch(self.extension.project_grads, jobs, layers[0].v)

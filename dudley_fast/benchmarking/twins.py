"""Copies of a model that share nothing with it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import _torch
from ..convert.accelerated import restore, unwrapped
from ..convert.copying import copied
from ..nn import WNConv1d, WNConv2d, WNConv3d, WNConvTranspose1d, WNConvTranspose2d, WNLinear

LAYERS = WNConv1d, WNConv2d, WNConv3d, WNConvTranspose1d, WNConvTranspose2d, WNLinear


def twin(model: nn.Module) -> nn.Module:
    """Not accelerated, and without DDP's or `torch.compile`'s wrapper."""
    replica = restore(copied(unwrapped(model)))
    for module in filter(parametrize.is_parametrized, replica.modules()):
        kind = type(module)  # which a copy shares with its source, and `accelerate` changes
        module.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))
    return replica


def eager_twin(model: nn.Module) -> nn.Module:
    """In which this library's layers do what torch's own would under its weight norm."""
    replica = twin(model)
    for module in replica.modules():
        for layer in LAYERS:
            if isinstance(module, layer):
                # Below a user's subclass, whose own `forward` then reaches it through `super()`.
                above = () if type(module) is layer else (type(module),)
                module.__class__ = type(type(module).__name__, (*above, on_stock_ops(layer)), {})
    return replica


@functools.cache
def on_stock_ops(layer: type) -> type:
    return type(layer.__name__, (layer,), {"forward": stock_forward})


def stock_forward(self: Any, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
    weight = _torch.weight_norm(self.weight_v, self.weight_g, 0)
    if isinstance(self, WNLinear):
        y = F.linear(x, weight, self.bias)
    elif self.transposed:
        extra = self.output_padding if output_size is None else self.padding_for(x, output_size)
        options = self.stride, self.padding, extra, self.groups, self.dilation
        y = getattr(F, f"conv_transpose{self.axes}d")(x, weight, self.bias, *options)
    else:
        padding = self.padding
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, self.padded_sides(), self.padding_mode), 0
        conv = getattr(F, f"conv{self.axes}d")
        y = conv(x, weight, self.bias, self.stride, padding, self.dilation, self.groups)
    return y if self.negative_slope is None else F.leaky_relu(y, self.negative_slope, inplace=True)

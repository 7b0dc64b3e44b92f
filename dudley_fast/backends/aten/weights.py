"""Weight norm and its gradient on PyTorch's own ops, in as few passes as they allow."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _torch, reference
from ...layout import memory_format
from ...specs import Layer, LayerGrads, PartialGrads


def filter_norms(v: Tensor) -> Tensor:
    """`reference.filter_norms` in one pass over a 4-D `v`, where no derivative is needed."""
    wide = torch.promote_types(v.dtype, torch.float32)
    norms = torch.linalg.vector_norm(v, dim=(1, 2, 3), keepdim=True, dtype=wide)
    return torch.threshold_(norms, torch.finfo(wide).tiny ** 0.5, 1)


def converted(weight: Tensor, planar: bool, dtype: torch.dtype) -> Tensor:
    """In one pass at most."""
    layout = memory_format(planar)
    if weight.dtype == dtype:
        return weight.contiguous(memory_format=layout)
    return weight.to(dtype, memory_format=layout)


class ScaledLater(NamedTuple):
    """A normalised weight that is never written out: the images are scaled in its place."""

    v: Tensor
    scales: Tensor  # (1, filters, 1, 1)


def scaled_later(layer: Layer, dtype: torch.dtype) -> ScaledLater | None:
    """Not in half precision, whose range the unscaled sums could pass."""
    if layer.g is None or layer.v.dtype != dtype or dtype.itemsize < 4:
        return None
    v = layer.v.detach().reshape(layer.geometry.weight_shape).contiguous()
    return ScaledLater(v, (layer.g.reshape(-1, 1, 1, 1) / filter_norms(v)).view(1, -1, 1, 1))


def prepared_weight(layer: Layer, dtype: torch.dtype, planar: bool = False) -> Tensor:
    v, layout = layer.v.detach().reshape(layer.geometry.weight_shape), memory_format(planar)
    if layer.g is None and layer.gains.weight == 1:
        return converted(v, planar, dtype)
    g = layer.g
    scales = layer.gains.weight if g is None else g.reshape(-1, 1, 1, 1) / filter_norms(v)
    if v.is_contiguous(memory_format=layout):
        return (v * scales).to(dtype)
    return torch.mul(v, scales, out=torch.empty_like(v, dtype=dtype, memory_format=layout))


def layer_grads(layer: Layer, partials: PartialGrads) -> LayerGrads:
    (geometry, _, v, g, _, gains), d_bias = layer, None
    if partials.bias is not None:
        d_bias = reference.scaled(partials.bias[0].to(v.dtype), gains.bias).detach()
    filters, d_weight, d_g = v.reshape(geometry.weight_shape), partials.weight[0], None
    if g is not None and (v.is_cpu or v.is_cuda) and v.is_contiguous():
        d_weight, norms = converted(d_weight, True, v.dtype), filter_norms(filters)
        d_weight, d_g = _torch.weight_norm_backward(d_weight, filters, g.contiguous(), norms, 0)
    elif g is not None:
        d_weight, d_g = reference.weight_norm_backward(d_weight, filters, g)
    if d_weight.dtype != v.dtype or d_weight.is_contiguous() != filters.is_contiguous():
        d_weight = torch.empty_like(filters).copy_(d_weight)
    if gains.weight != 1:
        d_weight.mul_(gains.weight)
    # Not a view, so that autograd may add to it in place.
    return LayerGrads(d_weight.reshape(v.shape).detach(), d_g, d_bias)

"""The conv, its two gradients, the mask multiply and weight norm, closed under differentiation.

The three convs are bilinear, and each one's derivatives are the other two. Every backward pass
here is written with these Functions, so every order works.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .. import reference
from ..backends import Backend
from ..geometry import Geometry, Size
from ..layout import CHANNELS_LAST, channels_last
from ..specs import Epilogue, Filters, Layer, PartialGrads
from .engine import Grads, backward_pass, wanted_grads, without_autocast


class Site(NamedTuple):
    """One conv in a network, which its three passes share."""

    backend: Backend
    geometry: Geometry
    input_size: Size
    planar_input: bool

    def prepared(self, weight: Tensor) -> Filters:
        return self.backend.prepare([Layer(self.geometry, None, weight)], weight.dtype)[0]


def conv(x: Tensor, weight: Tensor, site: Site, filters: Filters | None = None) -> Tensor:
    """`filters`, where given, is `weight` already prepared."""
    y: Tensor = Conv.apply(x, weight, site, filters)
    return y


def input_grad(dy: Tensor, weight: Tensor, site: Site, filters: Filters | None = None) -> Tensor:
    dx: Tensor = InputGrad.apply(dy, weight, site, filters)
    return dx


def weight_grad(x: Tensor, dy: Tensor, site: Site) -> Tensor:
    d_weight: Tensor = WeightGrad.apply(x, dy, site)
    return d_weight


def summed_weight_grad(x: Tensor, dy: Tensor, backend: Backend, geometry: Geometry) -> Tensor:
    partials = backend.weight_grad(x, dy, geometry, with_bias=False)
    like = torch.empty(
        geometry.weight_shape, dtype=x.dtype, device=x.device, memory_format=CHANNELS_LAST
    )
    d_weight = backend.project([Layer(geometry, None, like)], [partials])[0].v
    assert d_weight is not None
    return d_weight


class Conv(Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, x: Tensor, weight: Tensor, site: Site, filters: Filters | None) -> Tensor:
        filters = filters or site.prepared(weight)
        ctx.site = site
        ctx.save_for_backward(x, weight, *filters)
        return site.backend.conv(x, filters, site.geometry, Epilogue()).values

    @staticmethod
    @backward_pass
    def backward(ctx: Any, dy: Tensor) -> Grads:
        x, weight, *filters = ctx.saved_tensors
        want_x, want_weight = wanted_grads(ctx, (x, weight))
        dx = input_grad(dy, weight, ctx.site, Filters(*filters)) if want_x else None
        return dx, weight_grad(x, dy, ctx.site) if want_weight else None, None, None


class InputGrad(Function):
    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, dy: Tensor, weight: Tensor, site: Site, filters: Filters | None
    ) -> Tensor:
        filters = filters or site.prepared(weight)
        ctx.site = site
        ctx.save_for_backward(dy, weight, *filters)
        epilogue = Epilogue(planar=site.planar_input)
        return site.backend.input_grad(dy, filters, site.geometry, site.input_size, epilogue).values

    @staticmethod
    @backward_pass
    def backward(ctx: Any, u: Tensor) -> Grads:
        dy, weight, *filters = ctx.saved_tensors
        want_dy, want_weight = wanted_grads(ctx, (dy, weight))
        d_dy = conv(u, weight, ctx.site, Filters(*filters)) if want_dy else None
        return d_dy, weight_grad(u, dy, ctx.site) if want_weight else None, None, None


class WeightGrad(Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, x: Tensor, dy: Tensor, site: Site) -> Tensor:
        ctx.site = site
        ctx.save_for_backward(x, dy)
        return summed_weight_grad(x, dy, site.backend, site.geometry)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, weight: Tensor) -> Grads:
        x, dy = ctx.saved_tensors
        want_x, want_dy = wanted_grads(ctx, (x, dy))
        dx = input_grad(dy, weight, ctx.site) if want_x else None
        return dx, conv(x, weight, ctx.site) if want_dy else None, None


class Gate(Function):
    """`values` times `slope` where `mask` is off: LeakyReLU's derivative.

    The mask depends on the `biases` with zero derivative. Eager PyTorch gives them zeros rather
    than None in a penalty-only step, and optimisers and DDP tell the two apart.
    """

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, mask: Tensor, slope: float, backend: Backend, *biases: Tensor
    ) -> Tensor:
        ctx.slope, ctx.backend = slope, backend
        ctx.save_for_backward(mask, *biases)
        return backend.gate(values, mask, slope)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> Grads:
        mask, *biases = ctx.saved_tensors
        d_values = None
        if ctx.needs_input_grad[0]:
            d_values = Gate.apply(grad, mask, ctx.slope, ctx.backend)
        return d_values, None, None, None, *map(torch.zeros_like, biases)


def parameter_grads(d_weight: Tensor, v: Tensor, g: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`Backend.project`, differentiably."""
    d_weight = d_weight.reshape(v.shape).contiguous()
    if g is None:
        return d_weight.to(v.dtype), None
    return reference.weight_norm_backward(d_weight, v, g)


class PreparedWeight(Function):
    """Ties `filters.weight`, which the back end made earlier, to the parameters behind it."""

    @staticmethod
    def forward(ctx: Any, v: Tensor, g: Tensor | None, filters: Filters, site: Site) -> Tensor:
        ctx.site = site
        ctx.save_for_backward(v, g)
        return filters.weight.detach()

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_weight: Tensor) -> Grads:
        v, g = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *parameter_grads(d_weight, v, g), None, None
        partials = PartialGrads(channels_last(d_weight)[None])
        layer = Layer(ctx.site.geometry, None, v, g)
        (grads,) = ctx.site.backend.project([layer], [partials])
        return grads.v, grads.g, None, None

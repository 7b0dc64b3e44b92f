"""The conv, its two gradients, the mask multiply and weight norm, closed under differentiation.

The three convs are bilinear, and each one's derivatives are the other two. Every backward pass
here is written with these Functions, so every order works.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .. import reference
from ..backends import Backend
from ..backends.interface import Filters
from ..layout import CHANNELS_LAST
from ..plan.geometry import Geometry, Size
from ..specs import Epilogue, Layer
from .engine import Grads, backward_pass, wanted_grads, without_autocast
from .saved import restored, save


class Site(NamedTuple):
    """One conv in a network, which its three passes share."""

    backend: Backend
    geometry: Geometry
    input_size: Size
    planar_input: bool

    def prepared(self, weight: Tensor) -> Filters:
        return self.backend.prepare([Layer(self.geometry, None, weight)], weight.dtype)[0]


def conv(x: Tensor, weight: Tensor, site: Site) -> Tensor:
    y: Tensor = Conv.apply(x, weight, site)
    return y


def input_grad(dy: Tensor, weight: Tensor, site: Site) -> Tensor:
    dx: Tensor = InputGrad.apply(dy, weight, site)
    return dx


def weight_grad(x: Tensor, dy: Tensor, site: Site) -> Tensor:
    d_weight: Tensor = WeightGrad.apply(x, dy, site)
    return d_weight


def stock_conv(x: Tensor, weight: Tensor, site: Site) -> Tensor:
    return reference.conv(x, weight, None, site.geometry)


def stock_input_grad(dy: Tensor, weight: Tensor, site: Site) -> Tensor:
    x = dy.new_empty(1).expand(len(dy), site.geometry.in_channels, *site.input_size)
    return reference.conv_backward(x, weight, dy, site.geometry, (True, False, False))[0]


def stock_weight_grad(x: Tensor, dy: Tensor, site: Site) -> Tensor:
    weight = dy.new_empty(1).expand(site.geometry.weight_shape)
    return reference.conv_backward(x, weight, dy, site.geometry, (False, True, False))[1]


class Convs(NamedTuple):
    conv: Callable[[Tensor, Tensor, Site], Tensor]
    input_grad: Callable[[Tensor, Tensor, Site], Tensor]
    weight_grad: Callable[[Tensor, Tensor, Site], Tensor]


FUSED = Convs(conv, input_grad, weight_grad)
STOCK = Convs(stock_conv, stock_input_grad, stock_weight_grad)  # for gradients with no address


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
    def forward(ctx: Any, x: Tensor, weight: Tensor, site: Site) -> Tensor:
        ctx.site = site
        save(ctx, x, weight)
        return site.backend.conv(x, site.prepared(weight), site.geometry, Epilogue()).values

    @staticmethod
    @backward_pass
    def backward(ctx: Any, dy: Tensor) -> Grads:
        x, weight = restored(ctx)
        want_x, want_weight = wanted_grads(ctx, (x, weight))
        convs = FUSED if ctx.plain_grads else STOCK
        dx = convs.input_grad(dy, weight, ctx.site) if want_x else None
        return dx, convs.weight_grad(x, dy, ctx.site) if want_weight else None, None


class InputGrad(Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, dy: Tensor, weight: Tensor, site: Site) -> Tensor:
        ctx.site = site
        save(ctx, dy, weight)
        filters, epilogue = site.prepared(weight), Epilogue(planar=site.planar_input)
        return site.backend.input_grad(dy, filters, site.geometry, site.input_size, epilogue).values

    @staticmethod
    @backward_pass
    def backward(ctx: Any, u: Tensor) -> Grads:
        dy, weight = restored(ctx)
        want_dy, want_weight = wanted_grads(ctx, (dy, weight))
        convs = FUSED if ctx.plain_grads else STOCK
        d_dy = convs.conv(u, weight, ctx.site) if want_dy else None
        return d_dy, convs.weight_grad(u, dy, ctx.site) if want_weight else None, None


class WeightGrad(Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, x: Tensor, dy: Tensor, site: Site) -> Tensor:
        ctx.site = site
        save(ctx, x, dy)
        return summed_weight_grad(x, dy, site.backend, site.geometry)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, weight: Tensor) -> Grads:
        x, dy = restored(ctx)
        want_x, want_dy = wanted_grads(ctx, (x, dy))
        convs = FUSED if ctx.plain_grads else STOCK
        dx = convs.input_grad(dy, weight, ctx.site) if want_x else None
        return dx, convs.conv(x, weight, ctx.site) if want_dy else None, None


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
        ctx.biases = [(bias.shape, bias.dtype) for bias in biases]
        save(ctx, mask)
        return backend.gate(values, mask, slope)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, grad: Tensor) -> Grads:
        (mask,) = restored(ctx)
        d_values = None
        if ctx.needs_input_grad[0] and ctx.plain_grads:
            d_values = Gate.apply(grad, mask, ctx.slope, ctx.backend)
        elif ctx.needs_input_grad[0]:
            ones = mask.new_ones(grad.shape, dtype=grad.dtype)
            signs = ctx.backend.gate(ones, mask, 0.0)  # only the back end can read its mask
            d_values = reference.gated(grad, signs, ctx.slope)
        zeros = (mask.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.biases)
        return d_values, None, None, None, *zeros


def parameter_grads(d_weight: Tensor, v: Tensor, g: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`Backend.project`, differentiably."""
    d_weight = d_weight.reshape(v.shape).contiguous()
    if g is None:
        return d_weight.to(v.dtype), None
    return reference.weight_norm_backward(d_weight, v, g)


class PreparedWeight(Function):
    """Ties the `values` that a back end made earlier to the parameters behind them.

    `check` raises if those have changed since then.
    """

    @staticmethod
    def forward(
        ctx: Any,
        v: Tensor,
        g: Tensor | None,
        values: Callable[[], Tensor],
        check: Callable[[], None],
    ) -> Tensor:
        ctx.check = check
        save(ctx, v, g)
        return values().detach()

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_weight: Tensor) -> Grads:
        ctx.check()
        return *parameter_grads(d_weight, *restored(ctx)), None, None


class WithHistory(Function):
    """`values`, with the derivatives of `history`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, history: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return None, grad

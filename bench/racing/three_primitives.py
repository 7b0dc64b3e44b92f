"""A fair peer for R1: convs whose derivatives of every order are the three conv primitives.

StyleGAN's users train so. Stock autograd takes a double backward's weight gradient as a forward
conv whose filter is a whole feature map, which cuDNN serves badly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair

STOCK_CONV = F.conv2d
# Of the form <conv(x, w), dy>, each primitive is the derivative by one operand, given the others.
X, W, DY = range(3)


def derivative(which: int, options: Any, x: Tensor, w: Tensor, dy: Tensor) -> Tensor:
    """By operand `which`, which only lends its shape."""
    if which == DY:
        return STOCK_CONV(x, w, None, *options)
    *shape, groups = options
    wanted = which == X, which == W, False
    backward = torch.ops.aten.convolution_backward
    return backward(dy, x, w, None, *shape, False, (0, 0), groups, wanted)[which]


class Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, which: int, options: Any, *operands: Tensor) -> Tensor:
        ctx.which, ctx.options = which, options
        ctx.save_for_backward(*operands)
        return derivative(which, options, *operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = list(ctx.saved_tensors)
        operands[ctx.which] = grad
        if torch.is_grad_enabled():  # R1's own input gradient, which has no use for the weights'
            x, w, dy = operands
            return None, None, Derivative.apply(X, ctx.options, x.detach(), w, dy), None, None
        grads = [
            derivative(which, ctx.options, *operands) if needed else None
            for which, needed in enumerate(ctx.needs_input_grad[2:])
        ]
        return None, None, *grads


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if not torch.is_grad_enabled():
        return STOCK_CONV(input, weight, bias, stride, padding, dilation, groups)
    if torch.is_autocast_enabled(kind := input.device.type):
        input, weight = (each.to(torch.get_autocast_dtype(kind)) for each in (input, weight))
    options = _pair(stride), _pair(padding), _pair(dilation), groups
    y = Derivative.apply(DY, options, input, weight, None)
    return y if bias is None else y.add_(bias.view(-1, 1, 1))


def on_three_primitives(work: Callable[[], Sequence[Tensor]]) -> Callable[[], Sequence[Tensor]]:
    def run() -> Sequence[Tensor]:
        F.conv2d = conv2d
        try:
            return work()
        finally:
            F.conv2d = STOCK_CONV

    return run

"""A fair peer for R1: convs whose derivatives of every order are the three conv primitives.

StyleGAN's users train so. Stock autograd takes a double backward's weight gradient as a forward
conv whose filter is a whole feature map, which cuDNN serves badly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Of the form <conv(x, w), dy>, each primitive is the derivative by one operand, given the others.
X, W, DY = range(3)


def derivative(which: int, options: Any, x: Tensor, w: Tensor, dy: Tensor) -> Tensor:
    """By operand `which`, which only lends its shape."""
    if which == DY:
        return torch.convolution(x, w, None, *options)
    wanted = which == X, which == W, False
    return torch.ops.aten.convolution_backward(dy, x, w, None, *options, wanted)[which]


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


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Takes what `torch.convolution` takes, and single numbers for all axes."""
    stride, padding, dilation, transposed, output_padding, groups = options
    stride, padding, dilation, output_padding = (
        (each,) * (x.ndim - 2) if isinstance(each, int) else each
        for each in (stride, padding, dilation, output_padding)
    )
    options = stride, padding, dilation, transposed, output_padding, groups
    if torch.is_autocast_enabled(kind := x.device.type):
        x, weight = (each.to(torch.get_autocast_dtype(kind)) for each in (x, weight))
    if not torch.is_grad_enabled():
        return torch.convolution(x, weight, bias if bias is None else bias.to(x.dtype), *options)
    y = Derivative.apply(DY, options, x, weight, None)
    return y if bias is None else y.add_(bias.view(-1, *[1] * (x.ndim - 2)))


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return convolution(input, weight, bias, stride, padding, dilation, False, 0, groups)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


REPLACEMENTS = {f"{each.__name__}{axes}d": each for each in (conv, conv_transpose) for axes in "12"}
STOCK = {name: getattr(F, name) for name in REPLACEMENTS}


def on_three_primitives(work: Callable[[], Sequence[Tensor]]) -> Callable[[], Sequence[Tensor]]:
    def run() -> Sequence[Tensor]:
        vars(F).update(REPLACEMENTS)
        try:
            return work()
        finally:
            vars(F).update(STOCK)

    return run

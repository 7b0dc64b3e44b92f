"""Weight-normalised transposed convs with bias and LeakyReLU fused in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import checks, functional
from ..checks import Ints
from .layers import Device, WNConv


class WNConvTranspose(WNConv):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        negative_slope: float | None = None,
    ) -> None:
        checks.one_of("padding_mode", padding_mode, ("zeros",))
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*sizes, bias, padding_mode, device, dtype, negative_slope)
        extra = checks.output_padding(output_padding, padding, self.stride, self.dilation)
        self.output_padding = extra[-self.axes :]

    def forward(self, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self.padding_for(x, output_size)
        conv = functional.wn_conv_transpose2d if self.axes == 2 else functional.wn_conv_transpose1d
        padding: Ints = self.padding  # type: ignore[assignment]
        options = self.stride, padding, extra, self.groups, self.dilation, self.negative_slope
        return conv(x, self.weight_v, self.weight_g, self.bias, *options)

    def padding_for(self, x: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        if len(output_size) not in (self.axes, x.ndim):
            raise ValueError(f"output_size must have {self.axes} or {x.ndim} sides: {output_size}")
        settings = self.stride, self.padding, self.dilation, self.kernel_size
        sides = zip(output_size[-self.axes :], x.shape[-self.axes :], *settings, strict=True)
        extra = tuple(
            wanted - ((side - 1) * stride - 2 * int(pad) + dilation * (kernel - 1) + 1)
            for wanted, side, stride, pad, dilation, kernel in sides
        )
        if not all(0 <= each < stride for each, stride in zip(extra, self.stride, strict=True)):
            raise ValueError(f"output_size {output_size} cannot come from x of {tuple(x.shape)}")
        return extra

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, output_padding={self.output_padding}"


class WNConvTranspose1d(WNConvTranspose):
    """`weight_norm(nn.ConvTranspose1d(...))`, then `LeakyReLU(negative_slope)` unless None."""

    axes = 1


class WNConvTranspose2d(WNConvTranspose):
    """`weight_norm(nn.ConvTranspose2d(...))`, then `LeakyReLU(negative_slope)` unless None."""

    axes = 2

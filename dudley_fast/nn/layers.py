"""Weight-normalised layers with bias and LeakyReLU fused in."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import checks, functional, reference
from ..checks import Ints
from ..plan.geometry import same_padding
from .derived_weight import DerivedWeight
from .keys import adopt_keys

Device = torch.device | str | int | None


class WNLayer(nn.Module):
    """Holds `weight_g`, `weight_v` and `bias`, in the shapes of torch's own weight norm."""

    bias: nn.Parameter | None

    def __init__(
        self,
        shape: tuple[int, ...],
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
        negative_slope: float | None,
        outputs: int | None = None,
    ) -> None:
        super().__init__()
        checks.one_of("dtype", dtype, (None, *checks.FLOAT_DTYPES))
        self.negative_slope = checks.slope(negative_slope)

        def parameter(*sides: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(sides, device=device, dtype=dtype))

        # In the order of torch's weight norm, because optimisers save their state by position.
        self.register_parameter("bias", parameter(outputs or shape[0]) if bias else None)
        self.weight_g = parameter(shape[0], *(1,) * (len(shape) - 1))
        self.weight_v = parameter(*shape)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw what the plain PyTorch layer would, from the same seed."""
        with torch.no_grad():
            nn.init.kaiming_uniform_(self.weight_v, a=math.sqrt(5))
            self.weight_g.copy_(reference.filter_norms(self.weight_v))
            if self.bias is not None:
                limit = 1 / math.sqrt(self.weight_v[0].numel())
                self.bias.uniform_(-limit, limit)

    @property
    def weight(self) -> Tensor:
        """The normalised weight, to read. `set_weight` changes it."""
        if torch.compiler.is_compiling():
            return reference.weight_norm(self.weight_v, self.weight_g)
        # Inference tensors do not count their writes.
        recording = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(recording):
            return reference.weight_norm(self.weight_v, self.weight_g).as_subclass(DerivedWeight)

    def set_weight(self, weight: Tensor) -> None:
        """Make `weight` the layer's weight. A zero filter keeps its direction, so it can learn."""
        checks.float_tensor("weight", weight)
        if weight.shape != self.weight_v.shape:
            expected = tuple(self.weight_v.shape)
            raise ValueError(f"weight must have shape {expected}, not {tuple(weight.shape)}")
        with torch.no_grad():
            weight = weight.to(self.weight_v)
            zero = (weight == 0).flatten(1).all(1).view_as(self.weight_g)
            self.weight_g.copy_(reference.filter_norms(weight).masked_fill(zero, 0))
            self.weight_v.copy_(torch.where(zero, self.weight_v, weight))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        adopt_keys(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


class WNConv(WNLayer):
    axes: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        negative_slope: float | None = None,
    ) -> None:
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            checks.groups(groups, checks.whole_number(name, channels, least=1), name)
        checks.one_of("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        kernel = checks.per_axis("kernel_size", kernel_size, self.axes, least=1)
        filters, width = (out_channels, in_channels)[:: -1 if self.transposed else 1]
        shape = filters, width // groups, *kernel
        super().__init__(shape, bias, device, dtype, negative_slope, out_channels)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = kernel
        self.stride = checks.per_axis("stride", stride, self.axes, least=1)
        self.padding = checks.padding(padding, self.stride)
        self.dilation = checks.per_axis("dilation", dilation, self.axes, least=1)
        self.groups = groups
        self.padding_mode = padding_mode

    def forward(self, x: Tensor) -> Tensor:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, self.padded_sides(), self.padding_mode), 0
        conv = (functional.wn_conv1d, functional.wn_conv2d, functional.wn_conv3d)[self.axes - 1]
        options = self.stride, padding, self.dilation, self.groups, self.negative_slope
        return conv(x, self.weight_v, self.weight_g, self.bias, *options)

    def padded_sides(self) -> list[int]:
        """The padding in the order of `F.pad`."""
        if isinstance(self.padding, str):
            padding, extra = same_padding(self.kernel_size, self.dilation)
        else:
            padding, extra = self.padding, (0,) * self.axes
        by_axis = [(both, both + end) for both, end in zip(padding, extra, strict=True)]
        return [side for sides in reversed(by_axis) for side in sides]

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}, "
            f"padding_mode={self.padding_mode!r}, negative_slope={self.negative_slope}"
        )


class WNConv1d(WNConv):
    """`weight_norm(nn.Conv1d(...))`, then `LeakyReLU(negative_slope)` unless that is None."""

    axes = 1


class WNConv2d(WNConv):
    """`weight_norm(nn.Conv2d(...))`, then `LeakyReLU(negative_slope)` unless that is None."""

    axes = 2


class WNConv3d(WNConv):
    """`weight_norm(nn.Conv3d(...))`, then `LeakyReLU(negative_slope)` unless that is None."""

    axes = 3


class WNLinear(WNLayer):
    """`weight_norm(nn.Linear(...))`, then `LeakyReLU(negative_slope)` unless that is None."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        negative_slope: float | None = None,
    ) -> None:
        shape = (
            checks.whole_number("out_features", out_features, least=1),
            checks.whole_number("in_features", in_features, least=1),
        )
        super().__init__(shape, bias, device, dtype, negative_slope)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, x: Tensor) -> Tensor:
        return functional.wn_linear(x, self.weight_v, self.weight_g, self.bias, self.negative_slope)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, negative_slope={self.negative_slope}"
        )

"""What the weight-norm kernels write, and the convs read."""

from typing import NamedTuple

from torch import Tensor


class Filters(NamedTuple):
    """A layer's weight as the GPU kernels read it: normalised, cast and repacked."""

    weight: Tensor  # (out, in / groups, height, width), channels-last
    transposed: Tensor | None = None  # (groups, height * width * in / groups, out / groups)
    bias: Tensor | None = None  # a copy with its gain, which costs the same launch nothing

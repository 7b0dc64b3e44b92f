"""Drop-in layers."""

from .keys import rename_weight_norm_keys
from .layers import WNConv1d, WNConv2d, WNLinear

__all__ = ["WNConv1d", "WNConv2d", "WNLinear", "rename_weight_norm_keys"]

"""Drop-in layers."""

from .layers import WNConv1d, WNConv2d, WNLinear

__all__ = ["WNConv1d", "WNConv2d", "WNLinear"]

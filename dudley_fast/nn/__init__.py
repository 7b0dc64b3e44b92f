"""Drop-in layers."""

from .keys import rename_weight_norm_keys
from .layers import WNConv1d, WNConv2d, WNConv3d, WNLinear
from .transposed import WNConvTranspose1d, WNConvTranspose2d

__all__ = [
    "WNConv1d",
    "WNConv2d",
    "WNConv3d",
    "WNConvTranspose1d",
    "WNConvTranspose2d",
    "WNLinear",
    "rename_weight_norm_keys",
]

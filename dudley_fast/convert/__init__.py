"""Running existing models on the fused ops."""

from .sequential import accelerate

__all__ = ["accelerate"]

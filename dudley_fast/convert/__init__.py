"""Running existing models on the fused ops."""

from .accelerated import accelerate, restore
from .explain import explain
from .fold import fold

__all__ = ["accelerate", "explain", "fold", "restore"]

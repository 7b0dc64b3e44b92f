"""A thin trainer on the library's public names."""

from .trainer import Trainer

__all__ = ["Trainer"]

"""A thin trainer on the library's public names."""

from typing import TYPE_CHECKING, Any

from .errors import RunError
from .recipes import RECIPES, Recipe
from .trainer import Trainer

if TYPE_CHECKING:
    from .loop import fit

__all__ = ["RECIPES", "Recipe", "RunError", "Trainer", "fit"]


def __getattr__(name: str) -> Any:
    """`fit` brings Matplotlib, Pillow and TensorBoard, which `--help` should not wait for."""
    if name != "fit":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .loop import fit

    return fit

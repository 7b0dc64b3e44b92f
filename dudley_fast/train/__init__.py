"""A thin trainer on the library's public names."""

from .errors import RunError
from .loop import fit
from .recipes import RECIPES, Recipe
from .trainer import Trainer

__all__ = ["RECIPES", "Recipe", "RunError", "Trainer", "fit"]

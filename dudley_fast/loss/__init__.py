"""The objective, and scores with their R1 penalty."""

from .dudley import DudleyLoss
from .r1 import scores_and_r1

__all__ = ["DudleyLoss", "scores_and_r1"]

"""Scores for generated images."""

from .parzen import ParzenScore, parzen_score

__all__ = ["ParzenScore", "parzen_score"]

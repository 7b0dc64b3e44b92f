"""Scores of generated images."""

from .features import DINOV2, dinov2_distance, dinov2_features, frechet_distance, inception_scores
from .parzen import parzen_score

__all__ = [
    "DINOV2",
    "dinov2_distance",
    "dinov2_features",
    "frechet_distance",
    "inception_scores",
    "parzen_score",
]

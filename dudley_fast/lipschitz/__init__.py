"""Certified Lipschitz bounds, and the Dudley paper's measures that rest on them."""

from .bound import LipschitzBound, lipschitz_bound
from .measures import CriticMeasures, critic_measures
from .rules import NoKnownBound

__all__ = ["CriticMeasures", "LipschitzBound", "NoKnownBound", "critic_measures", "lipschitz_bound"]

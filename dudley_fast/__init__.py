"""Fused kernels for GAN critics, with the gradients of eager PyTorch."""

from . import functional, models
from .backends import use_backend
from .benchmarking import benchmark
from .convert import accelerate, explain, fold, restore
from .cuda_graphs import graphed
from .lipschitz import NoKnownBound, critic_measures, lipschitz_bound
from .loss import DudleyLoss, scores_and_r1
from .nn import (
    WNConv1d,
    WNConv2d,
    WNConv3d,
    WNConvTranspose1d,
    WNConvTranspose2d,
    WNLinear,
    rename_weight_norm_keys,
)
from .specs import CriticTerms

__version__ = "0.1.0"

__all__ = [
    "CriticTerms",
    "DudleyLoss",
    "NoKnownBound",
    "WNConv1d",
    "WNConv2d",
    "WNConv3d",
    "WNConvTranspose1d",
    "WNConvTranspose2d",
    "WNLinear",
    "accelerate",
    "benchmark",
    "critic_measures",
    "explain",
    "fold",
    "functional",
    "graphed",
    "lipschitz_bound",
    "models",
    "rename_weight_norm_keys",
    "restore",
    "scores_and_r1",
    "use_backend",
]

"""The papers' networks."""

from .dudley import IMAGE_SIZES, LATENT_SIZE, dudley_critic, dudley_generator
from .stylegan2 import STYLE_LATENT_SIZE, STYLE_SIZES, stylegan2_critic, stylegan2_generator

__all__ = [
    "IMAGE_SIZES",
    "LATENT_SIZE",
    "STYLE_LATENT_SIZE",
    "STYLE_SIZES",
    "dudley_critic",
    "dudley_generator",
    "stylegan2_critic",
    "stylegan2_generator",
]

"""The papers' networks."""

from .dudley import IMAGE_SIZES, LATENT_SIZE, dudley_critic, dudley_generator

__all__ = ["IMAGE_SIZES", "LATENT_SIZE", "dudley_critic", "dudley_generator"]

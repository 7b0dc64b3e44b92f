"""Training images: from files as people have them, through a cache, to batches."""

from .batches import Batches
from .cache import ImageSet, load_images
from .pixels import Frame, Pixels

__all__ = ["Batches", "Frame", "ImageSet", "Pixels", "load_images"]

"""PyTorch's own ops as a back end."""

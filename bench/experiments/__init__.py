"""The papers' claims, tested by training."""

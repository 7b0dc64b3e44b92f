"""Calling `dudley-fast` in this process."""

import torch

from dudley_fast.cli import main


def cli(*words):
    on_the_cpu = [] if words[0] == "doctor" else ["--device", "cpu"]
    return main([*map(str, words), *on_the_cpu])


def assert_same_run(*folders):
    """Bit for bit, with optimisers and random state."""
    a, b = (torch.load(f"{folder}/checkpoint.pt", weights_only=True) for folder in folders)
    assert a.pop("recipe") == b.pop("recipe")
    torch.testing.assert_close(a, b, rtol=0, atol=0)

"""The global random generators of torch, Python and NumPy, any of which a Dataset may use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .._torch import tree_map_only


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def random_state(device: torch.device) -> dict[str, Any]:
    """In types that load with `weights_only=True`."""
    of_numpy = tree_map_only(np.ndarray, np.ndarray.tolist, np.random.get_state(legacy=False))
    del of_numpy["bit_generator"]
    return {
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "python": random.getstate(),
        "numpy": of_numpy,
    }


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    if "python" in state:  # the first release kept only torch's
        random.setstate(state["python"])
        np.random.set_state(np.random.get_state(legacy=False) | state["numpy"])


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Training draws the same numbers as if the block had drawn none."""
    before = random_state(device)
    try:
        yield
    finally:
        set_random_state(before, device)

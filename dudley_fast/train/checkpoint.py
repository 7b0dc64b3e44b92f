"""A run's checkpoint file. docs/training.md describes the format."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from .errors import RunError, is_out_of_memory

FORMAT = 1
NAME = "checkpoint.pt"
KEYS = {"step", "seed", "images", "recipe", "random", "generator", "critic", "objective"}


def save_checkpoint(run: Path, state: dict[str, Any]) -> None:
    """Replace the checkpoint in one step, so that a crash leaves the old one whole."""
    draft = run / f"{NAME}.partial"
    try:
        with draft.open("wb") as file:
            torch.save({"format": FORMAT, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(run / NAME)
    except (OSError, RuntimeError) as error:
        draft.unlink(missing_ok=True)
        raise RunError(f"cannot write {run / NAME}; any earlier one is intact: {error}") from error


def load_checkpoint(run: Path, mmap: bool = False) -> dict[str, Any]:
    """With `mmap`, no tensor is read until it is used."""
    path = run if run.is_file() else run / NAME
    if not path.is_file():
        raise RunError(f"{run} is not a run: it has no {NAME}")
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (
        OSError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
        pickle.UnpicklingError,
    ) as error:
        if is_out_of_memory(error):
            raise
        raise RunError(f"{path} is damaged, or is not a checkpoint") from error
    number = state.get("format") if isinstance(state, dict) else None
    if isinstance(number, int) and number > FORMAT:
        raise RunError(f"{path} has format {number}, which needs a newer dudley-fast")
    if number != FORMAT or not state.keys() >= KEYS:
        raise RunError(f"{path} is not a dudley-fast checkpoint")
    return state

"""A run's checkpoint file. docs/training.md describes the format."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from .errors import RunError

FORMAT = 1
NAME = "checkpoint.pt"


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


def load_checkpoint(run: Path) -> dict[str, Any]:
    path = run if run.is_file() else run / NAME
    if not path.is_file():
        raise RunError(f"{run} is not a run: it has no {NAME}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (
        OSError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
        pickle.UnpicklingError,
    ) as error:
        raise RunError(f"{path} is damaged, or is not a checkpoint") from error
    if not isinstance(state, dict) or "format" not in state:
        raise RunError(f"{path} is not a dudley-fast checkpoint")
    if state["format"] != FORMAT:
        raise RunError(f"{path} has format {state['format']}, which needs a newer dudley-fast")
    return state

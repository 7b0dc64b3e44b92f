"""The failures that the command line reports in one line."""

import errno
from collections.abc import Sequence

import torch

# What torch's CPU allocator and oneDNN say, in a plain RuntimeError, when memory runs out.
MEMORY_WORDS = "can't allocate memory", "bad_alloc", "could not create a memory"


class RunError(Exception):
    """Something that the user can put right: bad data, a missing run, a diverged one."""


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after it had saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped, and saved at step {step}; --resume goes on from there")
        self.signal_number = signal_number


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and any(each in str(error) for each in MEMORY_WORDS))
    )


def listed(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

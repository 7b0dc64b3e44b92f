"""Why a function could not be captured whole, and where."""

import os
import re
import sysconfig
from traceback import FrameSummary

import torch

from .request import Break

FRAMEWORK = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
LIBRARIES = (*FRAMEWORK, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
# Dynamo's messages, in its users' words.
PLAIN_WORDS = {
    r"Tensor\.(item|tolist|numpy)|_local_scalar_dense": "it reads a tensor's values into Python",
    r"[Dd]ata.dependent": "it branches on a tensor's values",
    r"Dynamic shape operator": "a tensor's shape depends on another's values",
    r"builtin operator `print`": "it prints",
    r"logging\.Logger|builtin `_warnings\.warn": "it logs or warns",
    r"register_hook|backward hook": "it has a hook on a gradient",
    r"torch\.compiler\.disable": "it calls a function under `torch.compiler.disable`",
    r"`isinstance` in file `[^`]*jit": "it calls torch.jit.isinstance, which Dynamo does not trace",
    r"sourceless builder": "it uses an object that Dynamo does not trace",
    r"how to trace \w+ ?\w* `(?:<class ')?([\w.]+)": r"it calls \1, which Dynamo does not trace",
    r"marked as skipped\n.*?`([\w.]*\w)": r"it calls \1, which Dynamo does not trace",
}


class CaptureError(Exception):
    """Nothing has run yet, so the function can still run as it is."""

    def __init__(self, error: Exception) -> None:
        # From the captured function inwards.
        self.frames: list[FrameSummary] = list(getattr(error, "real_stack", None) or [])
        super().__init__(plain_reason(error))

    def as_break(self, default: tuple[str, int]) -> Break:
        """At the innermost line that is the user's own, or failing that, a library's."""
        for foreign in (LIBRARIES, FRAMEWORK):
            for frame in reversed(self.frames):
                if not frame.filename.startswith(foreign):
                    return Break(frame.filename, frame.lineno or 0, str(self))
        return Break(*default, str(self))


def plain_reason(error: Exception) -> str:
    message = str(getattr(error, "inner_exception", error)).strip() or repr(error)
    lines = message.splitlines()
    heading = "\n".join(lines[:2])
    for pattern, words in PLAIN_WORDS.items():
        if found := re.search(pattern, heading):
            return found.expand(words)
    # The first line is only a heading where the function's own code has raised.
    details = [line.partition("got ")[2] for line in lines if "fake tensors" in line]
    return next(filter(None, details), lines[0])

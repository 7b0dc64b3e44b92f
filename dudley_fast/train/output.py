"""Printing that cannot end a run, whatever has become of the terminal or the pipe."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any


class Forgiving:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self.attempt(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self.attempt(self.stream.flush)

    def attempt(self, action: Callable[..., object], *args: str) -> None:
        try:
            action(*args)
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # for good, and Python flushes at exit
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self.stream.fileno())


@contextmanager
def forgiving_output() -> Iterator[None]:
    out, err = (stream and Forgiving(stream) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            print(end="", flush=True)

"""A run's folder: which of the files in it are the run's, and holding it against other trainers."""

import errno
import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from .checkpoint import NAME, load_checkpoint
from .errors import RunError, listed
from .ranks import rank

METRICS, SUMMARY, SCORES = "metrics.jsonl", "summary.json", "scores.jsonl"
REAL, CURVES = "real.png", "curves.png"
RUN_MARKS = NAME, METRICS, REAL, CURVES  # the names that `looks_like_a_run` goes by
SAMPLES = re.compile(r"samples-(\d{6}|[1-9]\d{6,})\.png")
EVENTS = re.compile(r"events\.out\.tfevents\.\d{19}")  # other writers add the host's name
SUMMARY_KEYS = "steps", "images_per_second", "parzen_score"
LOGGED_KEYS = {"step", "bound_penalty", "multiplier"}


def samples_name(step: int) -> str:
    return f"samples-{step:06d}.png"


def looks_like_a_run(names: Collection[str]) -> bool:
    return (NAME in names or METRICS in names) and (REAL in names or CURVES in names)


def is_a_runs_picture(name: str) -> bool:
    return name in (REAL, CURVES, "samples.png") or bool(SAMPLES.fullmatch(name))


def as_row(text: bytes) -> dict[str, Any]:
    """Empty for anything but a JSON object, such as a line that a crash cut off."""
    with suppress(ValueError):
        if isinstance(row := json.loads(text), dict):
            return row
    return {}


def contents(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def rows_of(path: Path) -> list[dict[str, Any]]:
    return list(map(as_row, contents(path).splitlines()))


def has_checkpoint(folder: Path) -> bool:
    with suppress(RunError):
        return bool(load_checkpoint(folder, mmap=True))
    return False


def own_files(folder: Path, with_checkpoint: bool) -> set[str]:
    """What a run wrote there. Names alone prove nothing: other programs use the same ones."""
    present = set(os.listdir(folder)) if folder.is_dir() else set()
    own, rows = {NAME} if with_checkpoint else set(), rows_of(folder / METRICS)
    has_our_rows = any(row.keys() >= LOGGED_KEYS for row in rows)
    if has_our_rows or (with_checkpoint and not any(rows)):
        own |= {METRICS, REAL, CURVES} if METRICS in present else set()
        own |= set(filter(EVENTS.fullmatch, present))
        # The critic is measured for each picture, unless it has no measures.
        measured = [row for row in rows if "dudley_distance" in row]
        pictured = measured or (rows if CURVES in present else [])
        own |= {samples_name(row["step"]) for row in pictured if type(row.get("step")) is int}
    if tuple(as_row(contents(folder / SUMMARY))) == SUMMARY_KEYS:
        own.add(SUMMARY)
    scores = rows_of(folder / SCORES)
    if scores and all({"step", "score", "real_images"} <= row.keys() for row in scores):
        own.add(SCORES)
    return own & present


class RunFolder:
    """Where a run starts or resumes. `state` is the checkpoint that it resumes from."""

    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        self.path, self.resume, self.overwrite = path, resume, overwrite
        self.lock = FileLock(path / ".dudley-fast.lock")
        self.state: dict[str, Any] = {}

    def __enter__(self) -> Self:
        if self.path.is_file():
            raise RunError(f"--out must be a folder, but {self.path} is a file")
        if not self.resume:
            self.check()
            return self
        if not (self.path / NAME).is_file():
            raise RunError(
                f"{self.path} is not a run: it has no {NAME}. To start one, leave out --resume"
            )
        self.hold()
        try:
            self.state = load_checkpoint(self.path)
        except BaseException:
            self.lock.release()
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.lock.release()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(
                f"{self.path}: {error.strerror}. The last good checkpoint is kept"
            ) from error

    def own_files(self) -> set[str]:
        return own_files(self.path, self.resume or has_checkpoint(self.path))

    def check(self, further_names: Iterable[str] = ()) -> None:
        """Refuses to write over anything but a run, and over that unless asked to."""
        own, names = self.own_files(), (NAME, METRICS, REAL, CURVES, *further_names)
        if others := [n for n in names if n not in own and os.path.lexists(self.path / n)]:
            raise RunError(
                f"{self.path} holds {listed(others)}, which a run would write over. That is "
                "damaged or not from dudley-fast, so move it away, or choose another --out"
            )
        if own and not (self.resume or self.overwrite):
            raise RunError(
                f"{self.path} holds a run already: add --resume or --overwrite, "
                "or choose another --out"
            )

    def hold(self) -> None:
        """Creates the folder, and keeps other trainers out until the block ends."""
        if self.lock.is_locked or rank() > 0:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire(blocking=False)
        except Timeout:
            raise RunError(f"another process is training in {self.path}") from None

    def sample_steps(self) -> list[int]:
        """Of all files that are named as sample grids."""
        matches = (SAMPLES.fullmatch(path.name) for path in self.path.glob("samples-*.png"))
        return sorted(int(match[1]) for match in matches if match)

    def clear(self) -> None:
        """Deletes the run that is replaced, or the pictures of steps that will be taken again."""
        if rank() > 0:
            return
        stale = self.own_files() - {NAME}  # which a new one replaces in one step
        if self.resume:
            stale &= {samples_name(n) for n in self.sample_steps() if n > self.state["step"]}
        for name in sorted(stale, key=METRICS.__eq__):  # last, since it vouches for the others
            (self.path / name).unlink()

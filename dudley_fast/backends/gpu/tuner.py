"""Chooses between ways to compute one thing: checks each, times the right ones, and remembers."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from ...binding import do_not_replay

BASELINE = "cudnn"


class Contest(NamedTuple):
    candidates: Mapping[str, Callable[[], Any]]  # one of them is the baseline
    # Whether a result matches the baseline's; None where the baseline's cannot tell.
    agrees: Callable[[Any, Any], bool | None]
    follow_up: Callable[[Any], object]  # later work that depends on the candidate, timed with it
    family: Hashable  # a candidate that fails is dropped for all contests of its family


class WinnerStore:
    """One small file a contest, replaced atomically, so that processes need no lock."""

    def __init__(self, folder: Path, setting: str) -> None:
        self.folder, self.setting = folder, setting

    def path(self, key: Hashable) -> Path:
        return self.folder / hashlib.sha256(f"{self.setting}\n{key}".encode()).hexdigest()[:32]

    def read(self, key: Hashable) -> str | None:
        with suppress(OSError):
            return self.path(key).read_text(errors="replace").partition("\n")[0]
        return None

    def write(self, key: Hashable, winner: str, seconds: Mapping[str, float]) -> None:
        # A read-only or full disk costs only the tuning of the next process.
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as draft:
                draft.write(f"{winner}\n{self.setting}\n{key}\n{dict(seconds)}\n")
            os.replace(draft.name, self.path(key))


class Compiler(Protocol):
    def start(self, works: Iterable[Callable[[], object]]) -> bool:
        """Begin to compile what `works` launch. False if they can run at once."""

    def finish(self) -> None:
        """Wait for all that has been started."""


class Tuner:
    """A contest is held when it is met for the second time.

    The first meeting only starts its compiles, so that those of a whole step run side by side.
    """

    contests_put_off = 0  # by all tuners. While it grows, a step has not settled on its kernels

    def __init__(
        self,
        store: WinnerStore,
        compiler: Compiler,
        timer: Callable[[Callable[[], object]], float],
        is_capturing: Callable[[], bool],
    ) -> None:
        self.store, self.compiler = store, compiler
        self.timer, self.is_capturing = timer, is_capturing
        self.met: set[Hashable] = set()
        self.winners: dict[Hashable, str] = {}
        self.dropped: set[tuple[Hashable, str]] = set()

    def choose(self, key: Hashable, contest: Callable[[], Contest]) -> str:
        """The candidate to use now. Whenever nothing has been proven better, the baseline."""
        if torch.are_deterministic_algorithms_enabled():
            return BASELINE
        if key not in self.winners:
            do_not_replay()
            # Even a stored winner waits, because its first launch may compile.
            if self.is_capturing() or (winner := self.decide(key, contest())) is None:
                return BASELINE
            self.winners[key] = winner
        return self.winners[key]

    def decide(self, key: Hashable, contest: Contest) -> str | None:
        stored = self.store.read(key)
        if stored in contest.candidates and (contest.family, stored) not in self.dropped:
            return stored
        try:
            if key not in self.met:
                self.met.add(key)
                tiles = (work for name, work in contest.candidates.items() if name != BASELINE)
                if self.compiler.start(tiles):
                    Tuner.contests_put_off += 1
                    return None
            self.compiler.finish()  # also so that no thread disturbs the timing
            seconds = self.measure(contest)
        except torch.OutOfMemoryError:
            return BASELINE  # for this process only: the next may have room to tune
        if seconds is None:
            return None
        winner = min(seconds, key=seconds.__getitem__)
        self.store.write(key, winner, seconds)
        return winner

    def measure(self, contest: Contest) -> dict[str, float] | None:
        expected = contest.candidates[BASELINE]()
        if contest.agrees(expected, expected) is None:
            return None
        right = [
            name
            for name in contest.candidates
            if name == BASELINE or self.passes(contest, name, expected)
        ]

        def whole_cost(name: str) -> Callable[[], object]:
            return lambda: contest.follow_up(contest.candidates[name]())

        return {name: self.timer(whole_cost(name)) for name in right}

    def passes(self, contest: Contest, name: str, expected: Any) -> bool:
        if (contest.family, name) in self.dropped:
            return False
        try:
            if contest.agrees(contest.candidates[name](), expected):
                return True
            fault = "its result differs from cuDNN's"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compile errors have no common base in all versions
            fault = f"it failed with {error!r}"
        self.dropped.add((contest.family, name))
        warnings.warn(f"dudley_fast dropped {name} for {contest.family}: {fault}", stacklevel=2)
        return False

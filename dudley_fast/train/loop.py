"""`fit`: the training loop, with its checkpoints and records, for any networks and data."""

import copy
import math
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset
from tqdm import tqdm

from .checkpoint import save_checkpoint
from .data import Batches
from .errors import RunError, Stopped
from .folder import RunFolder, samples_name
from .objective import StepTerms
from .output import forgiving_output
from .pace import Pace
from .randomness import random_state, set_random_state
from .ranks import deferred_signals, from_all_ranks, rank
from .recipes import Recipe
from .records import Records
from .trainer import Trainer


def fit(
    trainer: Trainer,
    data: Dataset[Any],
    out: Path | str,
    steps: int,
    *,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    save_every: int | None = None,
    workers: int = 0,
    notes: Mapping[str, Any] | None = None,
) -> float:
    """Trains until the run in `out` has taken `steps` in all, and returns its images a second.

    `seed` orders the data. `notes` are kept in the checkpoint, and must be the same on resuming.
    """
    with forgiving_output(), RunFolder(Path(out), resume, overwrite) as folder:
        return Run(trainer, data, folder, seed, workers, notes or {}).train(steps, save_every)


class Run:
    def __init__(
        self,
        trainer: Trainer,
        data: Dataset[Any],
        folder: RunFolder,
        seed: int,
        workers: int,
        notes: Mapping[str, Any],
    ) -> None:
        self.trainer, self.folder, recipe = trainer, folder, trainer.recipe
        self.batches = Batches(
            data, recipe.batch_size, recipe.critic_steps, seed, trainer.device, workers
        )
        self.identity: dict[str, Any] = {
            "seed": seed,
            "recipe": asdict(recipe),
            "images": self.batches.count,
        }
        self.identity |= notes

    def train(self, steps: int, save_every: int | None) -> float:
        trainer, folder, on_gpu = self.trainer, self.folder, self.trainer.device.type == "cuda"
        every, log_every = save_every or (5000 if on_gpu else 500), 100 if on_gpu else 10
        if folder.resume:
            self.restore(folder.state, steps)
        first, rate = trainer.steps, 0.0

        def is_due(step: int) -> bool:
            return first < step <= steps and (step % every == 0 or step == steps)

        folder.hold()
        folder.check(map(samples_name, filter(is_due, folder.sample_steps())))
        records = Records(folder.path, trainer, self.batches)
        start = None if folder.resume else copy.deepcopy(self.state())
        pace = Pace(self.batches.size, trainer.start_up_steps, trainer.device)
        bar = tqdm(initial=first, total=steps, unit="step", mininterval=0.5, disable=rank() > 0)
        with bar, deferred_signals() as stop, closing(self.steps_up_to(steps, pace)) as taken:
            # The folder stays as it is until a step has shown that the settings fit the machine.
            trial = list(islice(taken, 1))
            with pace.paused():
                folder.clear()
                self.save(start)
                records.start(first)
                del start
            for terms in chain(trial, taken):
                signal_number = stop.received()
                saves = signal_number or is_due(trainer.steps)
                if saves or trainer.steps % log_every == 0:  # reading a term waits for the device
                    if not all(map(math.isfinite, from_all_ranks(terms.loss.item()))):
                        raise self.diverged("the loss is")
                    rate = pace.images_per_second()
                    with pace.paused():  # the first picture compiles kernels of its own
                        self.save(self.state() if saves else None)  # before any output can fail
                        records.log(terms, rate)
                        if saves and not signal_number:
                            records.picture()
                    bar.set_postfix_str(f"{rate:,.0f} images/s, gap {terms.gap:.3f}", refresh=False)
                bar.update()
                if signal_number:
                    raise Stopped(signal_number, trainer.steps)
        return rate

    def steps_up_to(self, last: int, pace: Pace) -> Generator[StepTerms, None, None]:
        trainer, epoch = self.trainer, -1
        with closing(self.batches.between(trainer.steps, last)) as dealt:
            for images in dealt:
                if epoch != (epoch := self.batches.epoch_at(trainer.steps)):
                    trainer.set_epoch(epoch)
                terms = trainer.step(images)
                pace.count_step()
                yield terms

    def diverged(self, what: str) -> RunError:
        return RunError(
            f"training diverged by step {self.trainer.steps}: {what} not finite. "
            "The last good checkpoint is kept"
        )

    def state(self) -> dict[str, Any]:
        """A checkpoint's contents. All ranks must ask together."""
        trainer = self.trainer
        models = [part for part in trainer.parts().values() if isinstance(part, torch.nn.Module)]
        healthy = all(t.isfinite().all() for m in models for t in (*m.parameters(), *m.buffers()))
        if not all(from_all_ranks(healthy)):
            raise self.diverged("the weights are")
        generators = {"random": from_all_ranks(random_state(trainer.device))}
        return self.identity | generators | trainer.state_dict()

    def save(self, state: dict[str, Any] | None) -> None:
        if state and rank() == 0:
            save_checkpoint(self.folder.path, state)

    def restore(self, state: dict[str, Any], steps: int) -> None:
        # A run from before a setting existed has that setting's default.
        state = state | {"recipe": asdict(Recipe(**state["recipe"]))}
        recipe = self.identity["recipe"]
        if not state["recipe"]["average"] and recipe["average"] == Recipe.average:
            recipe["average"] = 0  # the run's own setting holds against the default
            tqdm.write("This run was started with no averaged generator, and goes on without one.")
        theirs, ours = ({**each, **each["recipe"]} for each in (state, self.identity))
        for name, value in ours.items():
            if name in ("images", "fingerprint", "frame") and theirs.get(name) != value:
                raise RunError(
                    f"the run was trained on {theirs['images']:,} other images "
                    f"than these {ours['images']:,}"
                )
            if name != "recipe" and theirs.get(name) != value:
                raise RunError(
                    f"{name} is {value}, but the run was started with {theirs.get(name)}"
                )
        if steps < state["step"]:
            raise RunError(f"--steps is the run's total, and it has taken {state['step']} already")
        self.trainer.load_state_dict(state)
        if rank() < len(state["random"]):
            set_random_state(state["random"][rank()], self.trainer.device)

"""`fit`: the training loop, with its checkpoints and records, for any networks and data."""

import errno
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch.utils.data import Dataset
from tqdm import tqdm

from .checkpoint import NAME, load_checkpoint, save_checkpoint
from .data import Batches
from .errors import RunError, Stopped
from .pace import Pace
from .ranks import deferred_signals, from_all_ranks, rank
from .records import RUN_FILES, Records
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
    folder, recipe = Path(out), trainer.recipe
    on_gpu = trainer.device.type == "cuda"
    save_every, log_every = save_every or (5000 if on_gpu else 500), 100 if on_gpu else 10
    batches = Batches(data, recipe.batch_size, recipe.critic_steps, seed, trainer.device, workers)
    identity = {"seed": seed, "recipe": asdict(recipe), "images": batches.count, **(notes or {})}

    with claimed(folder, resume, overwrite), deferred_signals() as stop:
        if resume:
            restore(trainer, load_checkpoint(folder), identity, steps)
        else:
            save(trainer, folder, identity)
        records = Records(folder, trainer, batches)
        first, epoch, rate = trainer.steps, -1, 0.0
        pace = Pace(batches.size, trainer.start_up_steps, trainer.device)
        bar = tqdm(initial=first, total=steps, unit="step", mininterval=0.5, disable=rank() > 0)
        with bar:
            for step, images in enumerate(batches.between(first, steps), first + 1):
                if epoch != (epoch := batches.epoch_at(step - 1)):
                    trainer.set_epoch(epoch)
                terms, signal_number = trainer.step(images), stop.received()
                pace.count_step()
                saves = signal_number or step % save_every == 0 or step == steps
                if saves or step % log_every == 0:  # reading a term waits for the device
                    if not all(map(math.isfinite, from_all_ranks(terms.loss.item()))):
                        raise diverged(trainer, "the loss is")
                    rate = pace.images_per_second()
                    records.log(terms, rate)
                    bar.set_postfix_str(f"{rate:,.0f} images/s, gap {terms.gap:.3f}", refresh=False)
                bar.update()
                if saves:
                    with pace.paused():  # the first picture compiles kernels of its own
                        save(trainer, folder, identity)
                        if signal_number:
                            raise Stopped(signal_number, step)
                        records.picture()
    return rate


@contextmanager
def claimed(folder: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    """Holds the folder against other trainers."""
    check_folder(folder, resume, overwrite)
    from_all_ranks(None)  # all have looked before the first writes
    if rank() > 0:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise RunError(f"another process is training in {folder}") from None
    with lock:
        check_folder(folder, resume, overwrite)
        for path in run_files(folder) if overwrite and not resume else ():
            path.unlink()
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise RunError(
                f"{folder}: {error.strerror}. The last good checkpoint is kept"
            ) from error


def run_files(folder: Path) -> list[Path]:
    return [path for pattern in (NAME, *RUN_FILES) for path in folder.glob(pattern)]


def check_folder(folder: Path, resume: bool, overwrite: bool) -> None:
    if folder.is_file():
        raise RunError(f"--out must be a folder, but {folder} is a file")
    if resume and not (folder / NAME).is_file():
        raise RunError(f"{folder} is not a run: it has no {NAME}. To start one, leave out --resume")
    if not (resume or overwrite) and run_files(folder):
        raise RunError(
            f"{folder} holds a run already: add --resume or --overwrite, or choose another --out"
        )


def diverged(trainer: Trainer, what: str) -> RunError:
    return RunError(
        f"training diverged by step {trainer.steps}: {what} not finite. "
        "The last good checkpoint is kept"
    )


def save(trainer: Trainer, folder: Path, identity: dict[str, Any]) -> None:
    models = [part for part in trainer.parts().values() if isinstance(part, torch.nn.Module)]
    healthy = all(t.isfinite().all() for m in models for t in (*m.parameters(), *m.buffers()))
    if not all(from_all_ranks(healthy)):
        raise diverged(trainer, "the weights are")
    on_gpu = trainer.device.type == "cuda"
    own = {
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(trainer.device) if on_gpu else None,
    }
    state = identity | {"random": from_all_ranks(own)}
    if rank() == 0:
        save_checkpoint(folder, state | trainer.state_dict())


def restore(trainer: Trainer, state: dict[str, Any], identity: dict[str, Any], steps: int) -> None:
    theirs, ours = ({**each, **each["recipe"]} for each in (state, identity))
    for name, value in ours.items():
        if name in ("images", "fingerprint", "frame") and theirs.get(name) != value:
            raise RunError("the run was trained on other images than these")
        if name != "recipe" and theirs.get(name) != value:
            raise RunError(f"{name} is {value}, but the run was started with {theirs.get(name)}")
    if steps < state["step"]:
        raise RunError(f"--steps is the run's total, and it has taken {state['step']} already")
    trainer.load_state_dict(state)
    if rank() < len(state["random"]):
        own = state["random"][rank()]
        torch.set_rng_state(own["cpu"])
        if trainer.device.type == "cuda" and own["cuda"] is not None:
            torch.cuda.set_rng_state(own["cuda"], trainer.device)

"""`dudley-fast train` and `dudley-fast sample`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from .data import Frame, load_images
from .data.sources import holds_data
from .errors import RunError
from .evaluate import parzen
from .folder import SUMMARY, SUMMARY_KEYS, RunFolder
from .loop import Run
from .randomness import seed_all
from .ranks import rank
from .recipes import RECIPES, Recipe, overridden
from .samples import as_bytes, save_grid
from .saved_run import SavedRun, networks
from .trainer import Trainer

MAX_SAMPLE_BYTES = 2**31


def train(
    data: Path | None,
    out: Path,
    steps: int,
    device: torch.device,
    recipe_name: str | None = None,
    settings: Sequence[str] = (),
    seed: int | None = None,
    size: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    save_every: int | None = None,
) -> None:
    """Whatever is not given is the default, or on resuming the run's own."""
    with RunFolder(out, resume, overwrite) as folder:
        folder.check([SUMMARY])
        if data and not resume:
            check_apart(data, out)
        recipe = RECIPES[recipe_name or "default"]
        if state := folder.state:
            recipe = recipe if recipe_name else Recipe(**state["recipe"])
            seed, size = state["seed"] if seed is None else seed, size or state.get("size")
        recipe, seed = overridden(recipe, settings), seed or 0

        images = load_images(data, size)
        if rank() == 0:
            print(images)
        notes = {
            "frame": list(images.train.frame),
            "fingerprint": images.train.fingerprint,
            "size": size,
        }
        trainer = seeded_trainer(recipe, images.train.frame, seed, device)
        run = Run(trainer, images.train, folder, seed, 0, notes)
        rate = run.train(steps, save_every)
        if rank() > 0:
            return
        saved = SavedRun(out, device, run.identity | trainer.state_dict())
        score = parzen(saved, images) if images.test else None
        summary = dict(zip(SUMMARY_KEYS, (steps, rate, score and score["value"]), strict=True))
        if rate or not (out / SUMMARY).exists():
            (out / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
    print(f"Samples and curves: {out}")


def check_apart(data: Path, out: Path) -> None:
    """A run's folder is left out of the data, so the run could not find those images again."""
    if out.is_dir() and data.is_dir() and holds_data(data, out):
        raise RunError(
            f"--out {out} holds some of the training data; choose a folder of the run's own, "
            f"such as {out / 'run'}"
        )


def seeded_trainer(recipe: Recipe, frame: Frame, seed: int, device: torch.device) -> Trainer:
    seed_all(seed)
    generator, critic, latent_size = networks(recipe, frame)
    trainer = Trainer(generator.to(device), critic.to(device), recipe, latent_size=latent_size)
    if rank() > 0:
        seed_all(int(np.random.default_rng([seed, rank()]).integers(2**63)))
    return trainer


def sample(run: Path, count: int, seed: int, out: Path, device: torch.device) -> None:
    kind = out.suffix.lower()
    if kind not in (".png", ".npz"):
        raise RunError(f"--out must end in .png or .npz, not {out.name!r}")
    saved = SavedRun(run, device)
    if count > (most := MAX_SAMPLE_BYTES // math.prod(saved.frame)):
        raise RunError(f"--count is past the limit of {most} images of this size (2 GiB)")
    images = torch.cat([as_bytes(batch) for batch in saved.samples(count, seed)])
    out.parent.mkdir(parents=True, exist_ok=True)
    if kind == ".png":
        save_grid(images, out)
    else:
        with out.open("wb") as file:
            np.savez(file, images=images.permute(0, 2, 3, 1).contiguous().numpy())

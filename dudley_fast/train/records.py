"""What a run writes beside its checkpoint: metrics, sample grids and curves. Only rank 0 does."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from .. import critic_measures
from .board import Board
from .curves import draw_curves
from .data import Batches
from .folder import CURVES, METRICS, REAL, rows_of, samples_name
from .objective import StepTerms
from .randomness import undisturbed
from .ranks import rank
from .samples import as_bytes, evaluating, generate, save_grid, signed
from .trainer import Trainer

MEASURED_SAMPLES = 256


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [row for row in rows_of(folder / METRICS) if "step" in row]


def last_weight(generator: nn.Module) -> Tensor:
    return [p for p in generator.parameters() if p.ndim > 1][-1].detach().float().cpu()


class Records:
    def __init__(self, folder: Path, trainer: Trainer, batches: Batches) -> None:
        self.folder, self.trainer, self.batches = folder, trainer, batches
        self.writes, self.measures = rank() == 0, True
        if self.writes:
            with undisturbed(trainer.device):
                self.real = batches.examples(MEASURED_SAMPLES)

    def start(self, step: int) -> None:
        """From the checkpoint's `step`. Any later ones will be taken again."""
        if not self.writes:
            return
        self.rows = [row for row in read_metrics(self.folder) if row["step"] <= step]
        draft = self.folder / f"{METRICS}.partial"
        draft.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        draft.replace(self.folder / METRICS)
        self.board = Board(self.folder, step + 1)
        save_grid(as_bytes(self.batches.shown(signed(self.real[:64]))), self.folder / REAL)

    def write(self, values: dict[str, float]) -> None:
        step = self.trainer.steps
        self.rows.append({"step": step} | {k: v for k, v in values.items() if math.isfinite(v)})
        with (self.folder / METRICS).open("a") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        self.board.add_scalars(values, step)

    def log(self, terms: StepTerms, images_per_second: float) -> None:
        if not self.writes:
            return
        trainer = self.trainer
        values = {name: term for name, term in terms._asdict().items() if term is not None}
        values["multiplier"] = trainer.objective.multiplier
        for name, model in (("critic", trainer.critic), ("generator", trainer.generator)):
            grads = [p.grad for p in model.parameters() if p.grad is not None]
            values[f"{name}_grad_norm"] = nn.utils.get_total_norm(grads)
        values["lr"] = trainer.critic_optimiser.param_groups[0]["lr"]
        self.write(
            {name: float(v) for name, v in values.items()}
            | {"images_per_second": images_per_second}
        )

    def picture(self) -> None:
        if not self.writes:
            return
        trainer = self.trainer
        with undisturbed(trainer.device):
            fake = generate(trainer.sampler, trainer.latent_size, MEASURED_SAMPLES, seed=0)
            if self.measures:
                real = signed(self.real).to(trainer.device, fake.dtype)
                self.measure(real, fake.to(trainer.device))
        grid = as_bytes(self.batches.shown(fake[:64]))
        save_grid(grid, self.folder / samples_name(trainer.steps))
        weights = last_weight(trainer.generator)
        self.board.add_histogram("generator_last_weights", weights, trainer.steps)
        # On a stack of its own: Matplotlib leaves cycles that hold its callers, and so the trainer.
        with ThreadPoolExecutor(1) as aside:
            aside.submit(draw_curves, self.rows, weights, self.folder / CURVES).result()

    def measure(self, real: Tensor, fake: Tensor) -> None:
        recipe, reach = self.trainer.recipe, max(1.0, real.abs().max().item())
        try:
            with evaluating(self.trainer.critic) as critic:
                settings = recipe.bound, recipe.gamma or 0.5
                found = critic_measures(
                    critic, real, fake.clamp(-reach, reach), *settings, value_range=(-reach, reach)
                )
        except (ValueError, RuntimeError) as error:  # the critic may be anyone's; training goes on
            tqdm.write(f"No Lipschitz measures for this critic: {error}")
            self.measures = False
        else:
            self.write(found._asdict())

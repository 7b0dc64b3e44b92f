"""A training run in a folder: the loop, its progress bar, its pictures and its score."""

import json
import math
import time
import zlib
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..metrics import parzen_score
from ..models import dudley_critic, dudley_generator
from .checkpoint import NAME, load_checkpoint, save_checkpoint
from .data import Batches, Frame, Images, load_images
from .errors import RunError
from .samples import generate, save_grid
from .trainer import Trainer

BATCH_SIZE = 64
STEPS_BETWEEN_SAVES = 250
PARZEN_SAMPLES = 16_000
PARZEN_MAX_VALUES = 3 * 64 * 64


class Run:
    """The networks and their progress on one data set, kept in `folder`."""

    def __init__(self, folder: Path, images: Images, seed: int, device: torch.device) -> None:
        self.folder, self.images, self.seed, self.device = folder, images, seed, device
        self.frame = frame = Frame(*images.train.shape[1:])
        self.fingerprint = zlib.crc32(images.train.numpy().data)
        self.step = 0
        torch.manual_seed(seed)
        self.trainer = Trainer(
            dudley_generator(frame.size, frame.channels).to(device),
            dudley_critic(frame.size, frame.channels).to(device),
        )

    def restore(self, state: dict[str, Any]) -> None:
        if (state["fingerprint"], tuple(state["frame"])) != (self.fingerprint, self.frame):
            raise RunError(f"{self.folder} was trained on other images than these")
        self.step = state["step"]
        self.trainer.load_state_dict(state)
        torch.set_rng_state(state["cpu_random"])
        if self.device.type == "cuda" and state["cuda_random"] is not None:
            torch.cuda.set_rng_state(state["cuda_random"], self.device)

    def save(self) -> None:
        networks = self.trainer.generator, self.trainer.critic
        if not all(p.isfinite().all() for network in networks for p in network.parameters()):
            raise RunError(f"training diverged by step {self.step}; the last checkpoint is kept")
        on_gpu = self.device.type == "cuda"
        state = {
            "step": self.step,
            "seed": self.seed,
            "frame": list(self.frame),
            "fingerprint": self.fingerprint,
            "cpu_random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(self.device) if on_gpu else None,
        }
        save_checkpoint(self.folder, state | self.trainer.state_dict())
        grid = generate(self.trainer.generator, self.frame, count=64, seed=0)
        save_grid(grid, self.folder / f"samples-{self.step:06d}.png")

    def train_until(self, steps: int) -> float:
        """Returns the real images trained on in a second, saves included."""
        batches = Batches(self.frame.pad(self.images.train), BATCH_SIZE, self.seed, self.device)
        first, started, shown, rate = self.step, time.perf_counter(), -math.inf, 0.0
        with tqdm(initial=first, total=steps, unit="step", mininterval=0.5) as bar:
            while self.step < steps:
                terms = self.trainer.step(batches[self.step])
                self.step += 1
                if self.step % STEPS_BETWEEN_SAVES == 0 or self.step == steps:
                    self.save()
                # Reading a term waits for the device, so it is done only for the display.
                if time.perf_counter() - shown > 1 or self.step == steps:
                    gap, shown = terms.gap.item(), time.perf_counter()
                    rate = (self.step - first) * BATCH_SIZE / (shown - started)
                    bar.set_postfix_str(f"{rate:,.0f} images/s, gap {gap:.3f}", refresh=False)
                bar.update()
        return rate

    def score(self) -> float | None:
        train, test = self.images
        if test is None or math.prod(self.frame) > PARZEN_MAX_VALUES:
            print("No Parzen score: it needs test images, of at most 3 x 64 x 64 values.")
            return None
        samples = generate(self.trainer.generator, self.frame, PARZEN_SAMPLES, 0, as_bytes=False)
        nats, width = parzen_score(samples, train[-1000:] / 255, test[::5] / 255)
        print(f"Parzen score: {nats:.1f} nats (width {width:.3f}, {PARZEN_SAMPLES:,} samples)")
        return nats


def train(
    data: Path | None, out: Path, steps: int, seed: int | None, resume: bool, device: torch.device
) -> None:
    """Train until the run has taken `steps` steps in all."""
    state = load_checkpoint(out) if resume else None
    if out.is_file():
        raise RunError(f"--out must be a folder, but {out} is a file")
    if state is None and (out / NAME).exists():
        raise RunError(f"{out} holds a run already: add --resume, or choose another --out")
    if state is not None:
        if seed not in (None, state["seed"]):
            raise RunError(f"--seed is {seed}, but {out} was started with {state['seed']}")
        if steps < state["step"]:
            raise RunError(
                f"--steps is the run's total, and {out} has taken {state['step']} already"
            )
        seed = state["seed"]

    run = Run(out, load_images(data), seed or 0, device)
    if state is not None:
        run.restore(state)
    out.mkdir(parents=True, exist_ok=True)
    save_grid(run.images.train[:64], out / "real.png")
    rate = run.train_until(steps)
    summary = {"steps": run.step, "images_per_second": rate, "parzen_score": run.score()}
    (out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print(f"Samples: {out / f'samples-{run.step:06d}.png'}")

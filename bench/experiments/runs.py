"""The runs, and how each is trained and scored."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from dudley_fast.train.checkpoint import NAME

DINOV2_IMAGES = 1000


class Experiment(NamedTuple):
    name: str
    data: str
    options: str
    stops: tuple[int, ...] = (5000,)  # steps at which it is scored
    paper: float | None = None  # the Dudley paper's Table 1

    def folder(self, out: Path) -> Path:
        return out / f"{self.data}-{self.name.lower().replace(' ', '-').replace(',', '')}"


DEFAULT = Experiment("default", "mnist", "", (1000, 3000, 5000, 7500, 10_000))
NO_VARIANCE = Experiment("default, no variance", "mnist", "--set dv_weight=0")
TABLE_1 = [
    Experiment("WGAN", "mnist", "--recipe wgan", paper=413.27),
    Experiment("GAN", "mnist", "--recipe gan", paper=305),
    Experiment(
        "tanh, no weight norm", "mnist", "--recipe dudley-tanh-no-weight-norm", paper=413.31
    ),
    Experiment("tanh", "mnist", "--recipe dudley-tanh", paper=415.32),
    Experiment("bounded linear", "mnist", "--recipe dudley-linear", paper=417.54),
]
VARIANCE = Experiment(
    "10 R1 + 1 DV", "mnist", "--recipe 10r1-1dv --set model=dudley --set batch_size=64"
)
BOUNDS = [
    Experiment(f"bound {name}", "mnist", f"--set bound={name}", (1500,))
    for name in ("tanh", "softplus", "none")
]
STYLE = Experiment("StyleGAN2, width 8", "mnist", "--recipe 10r1-1dv --set width=8", (4000,))
CIFAR = [
    Experiment("default", "cifar", "", (4000,)),
    Experiment("WGAN-GP", "cifar", "--recipe wgan-gp", (4000,)),
]
SEEDS = [Experiment(f"default, seed {n}", "mnist", f"--seed {n}", (1000,)) for n in (1, 2)]
EXPERIMENTS = [DEFAULT, *BOUNDS, *TABLE_1, VARIANCE, NO_VARIANCE, *CIFAR, STYLE, *SEEDS]


def carry_out(experiment: Experiment, data: Path, out: Path, threads: int) -> None:
    folder = experiment.folder(out)

    def command(*words: object) -> None:
        with folder.with_suffix(".log").open("a") as log:
            subprocess.run(
                [sys.executable, "-m", "dudley_fast", *map(str, words)],
                env=os.environ | {"OMP_NUM_THREADS": str(threads)},
                stdout=log,
                stderr=log,
                check=True,
            )

    for steps in experiment.stops:
        if not (kept := folder / f"summary-{steps}.json").exists():
            resume = ["--resume"] if (folder / NAME).exists() else []
            command(
                "train",
                data,
                "--out",
                folder,
                "--steps",
                steps,
                *experiment.options.split(),
                *resume,
            )
            if experiment.data == "cifar":
                command("eval", folder, data, "--dinov2", "--count", DINOV2_IMAGES)
            kept.write_bytes((folder / "summary.json").read_bytes())
            print(f"{folder.name}: {json.loads(kept.read_text())}", flush=True)

"""The runs, and how each is trained and scored."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from dudley_fast.train.checkpoint import NAME

UNAVERAGED = "--set average=0"


class Experiment(NamedTuple):
    name: str
    data: str
    options: str
    stops: tuple[int, ...] = (5000,)  # steps at which it is scored
    paper: float | None = None  # the Dudley paper's Table 1
    dinov2_images: int = 0  # in each set, if the DINOv2 distance is wanted

    def folder(self, out: Path) -> Path:
        return out / f"{self.data}-{self.name.lower().replace(' ', '-').replace(',', '')}"


DEFAULT = Experiment("default", "mnist", UNAVERAGED, (1000, 3000, 5000, 7500, 10_000))
NO_VARIANCE = Experiment("default, no variance", "mnist", f"{UNAVERAGED} --set dv_weight=0")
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
    Experiment(f"bound {name}", "mnist", f"{UNAVERAGED} --set bound={name}", (1500,))
    for name in ("tanh", "softplus", "none")
]
STYLE = Experiment("StyleGAN2, width 8", "mnist", "--recipe 10r1-1dv --set width=8", (4000,))
CIFAR = [
    Experiment("default", "cifar", UNAVERAGED, (4000,), dinov2_images=1000),
    Experiment("WGAN-GP", "cifar", "--recipe wgan-gp", (4000,), dinov2_images=1000),
]
AVERAGING = [
    [
        Experiment(f"seed {seed}, {name}", "mnist", f"--seed {seed} {more}", stops, None, 256)
        for name, more in (("raw", UNAVERAGED), ("averaged", ""))
    ]
    for seed, stops in enumerate([(1000, 5000), (1000,), (1000,)])
]
QUICK_STYLE = Experiment(
    "StyleGAN2, no mapper",
    "mnist",
    "--recipe 10r1-1dv --set width=16 --set batch_size=16 --set mapper_depth=0 --set lr=0.007 "
    "--set lr_decay=0.6 --set dv_weight=0.1 --set grad_norm=10 --set average=0.995",
    (2000, 4000, 6000, 8000, 10_000),
)
FIGURE_1 = [
    Experiment(name, "mnist", f"{options} --set model=dudley --set width=16", (1000, 2000, 3000))
    for name, options in (
        ("10 R1 and 1 DV", "--recipe 10r1-1dv"),
        ("DV alone", "--recipe 1dv"),
        ("R1 alone", "--recipe 10r1"),
        ("WGAN-GP", "--recipe 1dv --set dv_weight=0 --set gp_weight=10"),
    )
]
STUDIES = {
    "recipes": [DEFAULT, *BOUNDS, *TABLE_1, VARIANCE, NO_VARIANCE, *CIFAR, STYLE],
    "averaging": [experiment for pair in AVERAGING for experiment in pair],
    "stylegan2": [QUICK_STYLE],
    "figure-1": FIGURE_1,
}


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
            if experiment.dinov2_images:
                command("eval", folder, data, "--dinov2", "--count", experiment.dinov2_images)
            kept.write_bytes((folder / "summary.json").read_bytes())
            print(f"{folder.name}: {json.loads(kept.read_text())}", flush=True)

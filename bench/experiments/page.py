"""Draws the finished runs as a docs page with its pictures."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from dudley_fast.train.curves import series
from dudley_fast.train.records import read_metrics

from ..markdown import markdown
from .runs import (
    AVERAGING,
    BOUNDS,
    CIFAR,
    DEFAULT,
    FIGURE_1,
    NO_VARIANCE,
    QUICK_STYLE,
    STYLE,
    TABLE_1,
    VARIANCE,
    Experiment,
)


def parzen(experiment: Experiment, out: Path, steps: int) -> str:
    summary = json.loads((experiment.folder(out) / f"summary-{steps}.json").read_text())
    return f"{summary['parzen_score']:.0f}"


def sample_sheet(
    runs: Sequence[tuple[Experiment, int]], out: Path, path: Path, zoom: int = 1
) -> None:
    grids = [Image.open(e.folder(out) / f"samples-{steps:06d}.png") for e, steps in runs]
    side, columns, caption = grids[0].width * zoom + 6, min(4, len(runs)), 18
    sheet = Image.new(
        grids[0].mode, (columns * side, -(-len(runs) // columns) * (side + caption)), "white"
    )
    for index, ((experiment, steps), grid) in enumerate(zip(runs, grids, strict=True)):
        left, top = index % columns * side, index // columns * (side + caption)
        ImageDraw.Draw(sheet).text(
            (left + 2, top + 2), f"{experiment.name}, {steps:,} steps", "black", font_size=13
        )
        sheet.paste(
            grid.resize((side - 6, side - 6), Image.Resampling.NEAREST), (left, top + caption)
        )
    sheet.save(path, optimize=True)


def lipschitz_section(out: Path, path: Path) -> str:
    figure, last = Figure(figsize=(11, 3.4), layout="constrained"), NO_VARIANCE.stops[-1]
    titles = {
        "lipschitz_upper": "Certified upper bound",
        "lipschitz_lower": "Steepest slope found",
        "variance": "Variance of the scores",
    }
    panels, rows = figure.subplots(1, 3), [["Run", *titles.values()]]
    for experiment, label in ((DEFAULT, "with the variance penalty"), (NO_VARIANCE, "without")):
        metrics, means = (
            [row for row in read_metrics(experiment.folder(out)) if row["step"] <= last],
            [],
        )
        for axes, (name, title) in zip(panels, titles.items(), strict=True):
            steps, values = series(metrics, name)
            axes.plot(steps, values, ".-" if len(steps) < 50 else "-", linewidth=1, label=label)
            axes.set(title=title, xlabel="step", yscale="log" if name == "variance" else "linear")
            late = values[len(values) // 2 :]
            means.append(f"{sum(late) / len(late):.3g}")
        rows.append([label, *means])
    for axes in panels[:2]:
        axes.set_ylim(bottom=0)
    panels[0].legend()
    figure.savefig(path, dpi=85)
    return f"Means over steps {last // 2:,} to {last:,}:\n\n{markdown(rows, text_columns=1)}"


def dinov2(experiment: Experiment, out: Path, steps: int) -> dict[str, Any]:
    lines = (experiment.folder(out) / "scores.jsonl").read_text().splitlines()
    rows = {(row["score"], row["step"]): row for row in map(json.loads, lines)}
    return rows["frechet_distance", steps]


def recipes(out: Path, docs: Path) -> list[str]:
    steps = TABLE_1[0].stops[-1]
    compared, others = [*TABLE_1, DEFAULT, VARIANCE, NO_VARIANCE], [*BOUNDS, STYLE]
    shown = [(e, steps) for e in compared] + [(e, e.stops[-1]) for e in others]
    sample_sheet(shown, out, docs / "experiments-mnist.png")
    sample_sheet([(e, e.stops[-1]) for e in CIFAR], out, docs / "experiments-cifar.png")

    mnist = [["Run", "Options", "Steps", "Parzen score", "The paper's Table 1"]] + [
        [
            e.name,
            e.options and f"`{e.options}`",
            f"{n:,}",
            parzen(e, out, n),
            f"{e.paper:g}" if e.paper else "",
        ]
        for e, n in shown
    ]
    multipliers = dict(zip(*series(read_metrics(DEFAULT.folder(out)), "multiplier"), strict=True))
    course = [
        ["Steps", *(f"{n:,}" for n in DEFAULT.stops)],
        ["Parzen score", *(parzen(DEFAULT, out, n) for n in DEFAULT.stops)],
        ["Multiplier", *(f"{multipliers[n]:.2f}" for n in DEFAULT.stops)],
    ]
    cifar = [["Run", "Steps", "Frechet distance", "Features", "Images in each set"]]
    for e in CIFAR:
        found = dinov2(e, out, e.stops[-1])
        cifar.append(
            [
                e.name,
                f"{found['step']:,}",
                f"{found['value']:.0f}",
                found["features"],
                f"{found['samples']:,}",
            ]
        )
    return [
        *("### MNIST", markdown(mnist, text_columns=2), "![MNIST samples](experiments-mnist.png)"),
        *("### The default recipe over time", markdown(course, text_columns=1)),
        "### Lipschitz bounds, with and without the variance penalty",
        "![Both bounds through two runs](experiments-lipschitz.png)",
        lipschitz_section(out, docs / "experiments-lipschitz.png"),
        "### CIFAR-10",
        markdown(cifar, text_columns=1),
        "![CIFAR-10 samples](experiments-cifar.png)",
    ]


def averaging(out: Path, docs: Path) -> list[str]:
    rows = [["Seed", "Steps", "Parzen score, raw", "Averaged", "DINOv2 distance, raw", "Averaged"]]
    for seed, pair in enumerate(AVERAGING):
        for steps in pair[0].stops:
            distances = (f"{dinov2(e, out, steps)['value']:.0f}" for e in pair)
            rows.append(
                [str(seed), f"{steps:,}", *(parzen(e, out, steps) for e in pair), *distances]
            )
    count = AVERAGING[0][0].dinov2_images
    return [
        f"The default recipe on MNIST. The distance is on {count} samples and as many real images.",
        markdown(rows, text_columns=0),
    ]


def through_training(runs: Sequence[Experiment], out: Path, path: Path, zoom: int) -> list[str]:
    stops = runs[0].stops
    sample_sheet([(e, stops[-1]) for e in runs], out, path, zoom)
    rows = [["Parzen score at step", *(f"{steps:,}" for steps in stops)]]
    rows += [[e.name, *(parzen(e, out, steps) for steps in stops)] for e in runs]
    options = "\n".join(f"- {e.name}: `{e.options}`" for e in runs)
    return [options, markdown(rows, text_columns=1), f"![MNIST samples]({path.name})"]


def stylegan2(out: Path, docs: Path) -> list[str]:
    return through_training([QUICK_STYLE], out, docs / "experiments-stylegan2.png", zoom=2)


def figure_1(out: Path, docs: Path) -> list[str]:
    return through_training(FIGURE_1, out, docs / "experiments-figure-1.png", zoom=1)


PARTS = {
    "recipes": ("Recipes, with no averaged generator", recipes),
    "averaging": ("Averaging the generator", averaging),
    "stylegan2": ("The slim StyleGAN2", stylegan2),
    "figure-1": ("The variance paper's Figure 1", figure_1),
}
HEAD = (
    "# Experiments: results\n\nDrawn by `python -m bench.experiments`. "
    "[Experiments](experiments.md) gives the method, and reads them."
)


def publish(study: str, out: Path, docs: Path) -> None:
    """Replaces the study's part of the page, and keeps the others."""
    page, (title, draw) = docs / "experiments-results.md", PARTS[study]
    setting = json.loads((out / "environment.json").read_text())
    conditions = (
        f"{setting['hardware'].replace(', 1 threads', ', 1 thread')} a run; "
        f"torch {setting['versions']['torch']}; commit {setting['commit']}; seed 0 unless named."
    )
    text = page.read_text() if page.exists() else ""
    parts = dict(re.findall(r"^## (.*?)\n\n(.*?)\n*(?=^## |\Z)", text, re.M | re.S))
    parts[title] = "\n\n".join([conditions, *draw(out, docs)])
    ordered = [f"## {title}\n\n{parts[title]}" for title, _ in PARTS.values() if title in parts]
    page.write_text("\n\n".join([HEAD, *ordered]) + "\n")

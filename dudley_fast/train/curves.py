"""A picture of a run's metrics."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

# Each panel's title, its metrics, and whether its scale is logarithmic.
PANELS = (
    ("Gap", ("gap",), False),
    ("Penalties", ("bound_penalty", "variance", "r1", "gradient_penalty"), True),
    ("Multiplier", ("multiplier",), False),
    ("Gradient norms", ("critic_grad_norm", "generator_grad_norm"), True),
    ("Lipschitz constant", ("lipschitz_upper", "lipschitz_lower", "bounded_lipschitz_norm"), True),
    ("Distance and complexity", ("dudley_distance", "rademacher"), True),
    ("Error bound (above 1 it says nothing)", ("error_bound",), False),
)


def series(rows: Sequence[dict[str, Any]], name: str) -> tuple[list[int], list[float]]:
    present = [row for row in rows if name in row]
    return [row["step"] for row in present], [row[name] for row in present]


def draw_curves(rows: Sequence[dict[str, Any]], weights: Tensor, path: Path) -> None:
    figure = Figure(figsize=(15, 7))
    figure.subplots_adjust(0.05, 0.07, 0.99, 0.95, 0.25, 0.3)
    *panels, histogram = figure.subplots(2, 4).flat
    for axes, (title, names, logarithmic) in zip(panels, PANELS, strict=True):
        axes.set(title=title, xlabel="step")
        for name in names:
            steps, values = series(rows, name)
            if any(values):
                axes.plot(steps, values, ".-" if len(steps) < 50 else "-", linewidth=1, label=name)
        if axes.lines:
            axes.set_yscale("log" if logarithmic else "linear")
            axes.legend(fontsize=8, loc="best" if len(rows) < 2000 else "upper right")
    histogram.hist(weights.flatten().numpy(), 50)
    histogram.set_title("The generator's last weights")
    figure.savefig(path, dpi=80)

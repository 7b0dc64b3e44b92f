"""A results file as a docs page, and its plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..markdown import markdown
from ..racing.variants import OURS
from .table import best_peer_seconds, results_tables


def plot(results: dict[str, Any], path: Path) -> None:
    records = [record for record in results["benchmarks"] if not record["apart"]]
    figure = Figure(figsize=(8, 1.2 + 0.45 * len(records)), layout="constrained")
    axes = figure.subplots()
    ours = [
        min(v["seconds"] for name, v in r["variants"].items() if name in (OURS, f"{OURS}, graph"))
        for r in records
    ]
    peers = [best_peer_seconds(record) for record in records]
    for shift, label, colour, times in (
        (-0.2, "best PyTorch", "0.7", peers),
        (0.2, OURS, "C0", ours),
    ):
        gains = [
            r["variants"]["eager"]["seconds"] / time for r, time in zip(records, times, strict=True)
        ]
        bars = axes.barh(
            [row + shift for row in range(len(records))], gains, 0.4, label=label, color=colour
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(records)), [f"{r['case']}, {r['precision']}" for r in records])
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("speed, as a multiple of eager PyTorch's")
    axes.set_title(results["environment"]["hardware"], fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def page(results: dict[str, Any], name: str) -> str:
    setting = results["environment"]
    sections = [f"# Results: {setting['hardware']}"]
    if setting.get("rehearsal"):
        sections.append("**A rehearsal at toy sizes. Its figures mean nothing.**")
    sections += [
        f"Drawn from `bench/results/{name}.json`. [Benchmarks](benchmarks.md) gives the method.",
        f"![Speed against eager PyTorch](results-{name}.png)",
        results_tables(results),
    ]
    if parts := results.get("parts"):
        rows = [
            [part, outcome["status"], str(outcome["seconds"])] for part, outcome in parts.items()
        ]
        sections += ["## Checks", markdown([["Part", "Outcome", "Seconds"], *rows], text_columns=2)]
    for title, kernels in results.get("profile", {}).items():
        rows = [
            [k["kernel"][:60], f"{k['launches']:.0f}", f"{k['microseconds']:.0f}"]
            for k in kernels[:15]
        ]
        sections += [
            f"## Profile: {title}",
            markdown([["Kernel", "Launches", "us"], *rows], text_columns=1),
        ]
    return "\n\n".join(sections) + "\n"

"""The figures that stand inside written pages: the README's headlines, and the public codebases."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from ..markdown import markdown
from ..racing.variants import ON_ATEN, OURS, best_peer
from .table import heading

START, END = "<!-- results -->", "<!-- end of results -->"
PAPER = {
    "test_critic_step[fp32-r1]": "The Dudley paper's critic step with R1, 64 x 64, batch 64",
    "test_whole_iteration[fp32]": "Its whole training iteration",
}
FAMILIES = {
    "test_family": "critics in the styles of StyleGAN2, R3GAN, DCGAN, HiFi-GAN and others",
    "test_generator": "generators in the styles of DCGAN and HiFi-GAN",
}

Results = dict[str, Any]
Seconds = dict[str, float]


def gains(timings: Sequence[Seconds], ours: str = OURS, against_best: bool = False) -> str:
    values = [each[best_peer(each) if against_best else "eager"] / each[ours] for each in timings]
    mean = f"{geometric_mean(values):.2f}x"
    return mean if len(values) == 1 else f"{mean}; worst {min(values):.2f}x"


def public_models(codebases: Results) -> list[Seconds]:
    return [model["seconds"] for model in codebases["models"]]


def headlines(results: Results, codebases: Results | None) -> str:
    timings = {
        record["test"]: {name: each["seconds"] for name, each in record["variants"].items()}
        for record in results["benchmarks"]
    }
    setting = results["environment"]
    if (
        setting.get("rehearsal")
        or setting.get("backend", "auto") != "auto"
        or PAPER.keys() - timings
    ):
        raise ValueError("the README's figures need the results of a whole, plain `pytest bench/`")
    groups = {title: [timings[test]] for test, title in PAPER.items()}
    for test, title in FAMILIES.items():
        found = [seconds for name, seconds in timings.items() if name.startswith(f"{test}[")]
        groups[f"{len(found)} {title}"] = found
    layers = [record["seconds"] for record in results.get("layers", [])]
    groups[f"{len(layers)} drop-in layers of random shapes, forward and backward"] = layers
    rows = [
        [title, gains(each), gains(each, OURS, True), gains(each, ON_ATEN, True)]
        for title, each in groups.items()
        if each
    ]
    if codebases:
        models = public_models(codebases)
        title = f"[{len(models)} models from public codebases](docs/codebases.md), unmodified"
        rows.append([title, gains(models), "", ""])
    header = (
        "Work",
        "Against eager",
        "Against the best PyTorch",
        "The same, without our C++ kernels",
    )
    notes = (
        f"In float32 on {setting['hardware']}, with torch {setting['versions']['torch']}. "
        "A group has its geometric mean and its worst case."
    )
    if codebases:
        notes += " The public models' page gives their own setting."
    return f"{markdown([header, *rows], text_columns=1)}\n\n{notes}"


def codebases_block(codebases: Results) -> str:
    rows = [["Repository", "Commit", "Model", "Input", "R1", "Fused", "First step, s", "x eager"]]
    for model in codebases["models"]:
        r1 = ("closed form" if model["closed_form"] else "double backward") if model["r1"] else ""
        figures = f"{model['fused_share']:.0%}", f"{model['first_call_seconds']:.1f}"
        names = [model[key] for key in ("repository", "commit", "model")]
        shape = " x ".join(map(str, model["input"]))
        rows.append([*names, shape, r1, *figures, gains([model["seconds"]])])
    summary = f"Geometric mean {gains(public_models(codebases))}."
    return f"{markdown(rows, text_columns=5)}\n\n{summary} {heading(codebases['environment'])}"


def with_block(page: Path, block: str) -> str:
    pattern = f"(?<={START}\n).*?(?={END})"
    text, count = re.subn(pattern, lambda _: f"\n{block}\n\n", page.read_text(), flags=re.S)
    if count != 1:
        raise ValueError(f"{page} must have the lines {START} and {END} once")
    return text


def pages_with_blocks(root: Path) -> dict[Path, str]:
    """What each page should hold, by the results files under `root`."""
    folder = root / "bench/results"
    results, path = json.loads((folder / "cpu.json").read_text()), folder / "codebases.json"
    codebases = json.loads(path.read_text()) if path.exists() else None
    blocks = {root / "README.md": headlines(results, codebases)}
    if codebases:
        blocks[root / "docs/codebases.md"] = codebases_block(codebases)
    return {page: with_block(page, block) for page, block in blocks.items()}

"""Benchmark records as tables."""

from typing import Any

from ..markdown import markdown
from ..racing.variants import OURS, best_peer
from .host import host_tables
from .launches import launch_tables
from .layers import WORST_SHOWN, layer_tables

SECTIONS = "benchmarks", "layers", "host", "launches"
LEGEND = (
    "ms: the median of interleaved rounds. x best: against the fastest PyTorch variant.\n"
    "matmul: eager's FLOPs over this time, as a share of a large matrix product's measured rate."
)


def best_peer_seconds(record: dict[str, Any]) -> float:
    seconds = {name: each["seconds"] for name, each in record["variants"].items()}
    return seconds[best_peer(seconds)]


def table_apart(record: dict[str, Any]) -> str:
    scaling, ours = record["apart"] == "scaling", record["variants"][OURS]
    extra = ["x our time", "x our memory"] if scaling else ["gradient error"]
    rows = [[f"{record['case']}, {record['precision']}", "ms a step", "peak MB", *extra]]
    for name, each in record["variants"].items():
        ratios = [f"{each[key] / ours[key]:.3g}" for key in ("seconds", "peak_bytes")]
        figures = f"{each['seconds'] * 1e3:.1f}", f"{each['peak_bytes'] / 1e6:.1f}"
        rows.append([name, *figures, *(ratios if scaling else [f"{each['error']:.1e}"])])
    return markdown(rows, text_columns=1)


def benchmark_tables(records: list[dict[str, Any]]) -> list[str]:
    rows = [["Work", "Variant", "ms", "images/s", "x eager", "x best", "peak MB", "matmul"]]
    notes = []
    for record in records:
        if record["apart"]:
            notes += [table_apart(record)]
            continue
        title = f"{record['case']}, {record['precision']}"
        eager, best = record["variants"]["eager"]["seconds"], best_peer_seconds(record)
        for index, (name, variant) in enumerate(record["variants"].items()):
            seconds, peak = variant["seconds"], variant["peak_bytes"]
            share = record["eager_flop"] / seconds / record["matmul_rate"]
            speeds = f"{seconds * 1e3:.2f}", f"{record['images'] / seconds:,.0f}"
            ratios = f"{eager / seconds:.2f}", f"{best / seconds:.2f}"
            memory = "" if peak is None else f"{peak / 1e6:.1f}"
            rows.append(["" if index else title, name, *speeds, *ratios, memory, f"{share:.0%}"])
        notes += [
            f"- {title}: {name} was left out: {why}" for name, why in record["failures"].items()
        ]
    return [markdown(rows, text_columns=2), *notes, LEGEND] if records else []


def heading(setting: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {setting['versions'][name]}" for name in ("torch", "Triton"))
    notes = [setting["hardware"], versions, f"commit {setting['commit']}"]
    if setting["device"] == "cuda":
        notes.insert(2, f"CUDA extension: {setting['cuda_extension']}")
    if (backend := setting.get("backend", "auto")) != "auto":
        notes.append(f'on the "{backend}" back end')
    return "; ".join(notes + ["CPU time"] * setting.get("cpu_time", False)) + "."


def results_tables(results: dict[str, Any], worst: int = WORST_SHOWN) -> str:
    tables = [
        *benchmark_tables(results["benchmarks"]),
        *layer_tables(results.get("layers", []), worst),
        *host_tables(results.get("host", [])),
        *launch_tables(results.get("launches", [])),
    ]
    return "\n\n".join([heading(results["environment"]), *tables])

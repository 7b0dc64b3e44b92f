"""Benchmark records as tables."""

from typing import Any

from ..markdown import markdown
from ..racing.variants import OURS


def best_peer_seconds(record: dict[str, Any]) -> float:
    return min(each["seconds"] for name, each in record["variants"].items() if OURS not in name)


def table_apart(record: dict[str, Any]) -> str:
    scaling, ours = record["apart"] == "scaling", record["variants"][OURS]
    extra = ["x our time", "x our memory"] if scaling else ["gradient error"]
    rows = [[f"{record['case']}, {record['precision']}", "ms a step", "peak MB", *extra]]
    for name, each in record["variants"].items():
        ratios = [f"{each[key] / ours[key]:.3g}" for key in ("seconds", "peak_bytes")]
        figures = f"{each['seconds'] * 1e3:.1f}", f"{each['peak_bytes'] / 1e6:.1f}"
        rows.append([name, *figures, *(ratios if scaling else [f"{each['error']:.1e}"])])
    return markdown(rows, text_columns=1)


def results_table(results: dict[str, Any]) -> str:
    rows = [["Work", "Variant", "ms", "images/s", "x eager", "x best", "peak MB", "matmul"]]
    notes = []
    for record in results["benchmarks"]:
        if record["apart"]:
            notes += [table_apart(record), ""]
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
    setting = results["environment"]
    versions = ", ".join(f"{name} {setting['versions'][name]}" for name in ("torch", "Triton"))
    if setting["device"] == "cuda":
        versions += f"; CUDA extension: {setting['cuda_extension']}"
    heading = f"{setting['hardware']}; {versions}; commit {setting['commit']}."
    return "\n".join(
        [heading, "", markdown(rows, text_columns=2), *(["", *notes] if notes else [])]
    ).rstrip()


LEGEND = (
    "ms: the median of interleaved rounds. x best: against the fastest PyTorch variant.\n"
    "matmul: eager's FLOPs over this time, as a share of a large matrix product's measured rate."
)

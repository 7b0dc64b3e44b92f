"""The table of host times."""

from collections.abc import Sequence
from typing import Any

from ..markdown import markdown
from ..racing.variants import OURS, WITHOUT_ONEDNN

COUNTS = "Python calls", "eager's", "Functions", "launches", "for weights"
TIMES = "us", "eager's", "ratio", "without oneDNN", "ratio"
LEGEND = (
    "us: one thread's CPU time for a warm call. Eager's includes its toy convs on the CPU.\n"
    "ratio: our time over eager's, so less is better.\n"
    "for weights: our launches that prepare weights, and any calls of torch's own weight norm."
)


def host_tables(records: Sequence[dict[str, Any]]) -> list[str]:
    rows = [["Host time, at toy sizes", "Back end", *COUNTS, *TIMES]]
    for record in records:
        calls, seconds = record["calls"], record["seconds"]
        counts = [record[name] for name in ("functions", "launches", "preparing")]
        figures = calls[OURS], calls["eager"], *counts, seconds[OURS] * 1e6
        cells = ["" if figure is None else f"{figure:,.0f}" for figure in figures]
        for peer in ("eager", WITHOUT_ONEDNN):
            cells += f"{seconds[peer] * 1e6:,.0f}", f"{seconds[OURS] / seconds[peer]:.2f}"
        rows.append([record["work"], record["back_end"], *cells])
    return [markdown(rows, text_columns=2), LEGEND] if records else []

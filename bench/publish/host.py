"""The table of host times."""

from collections.abc import Sequence
from typing import Any

from ..markdown import markdown
from ..racing.variants import OURS

COLUMNS = "Python calls", "eager's", "Functions", "launches", "for weights", "us", "eager's"
LEGEND = (
    "Host time: one thread's CPU time for a warm call. Eager's includes its toy convs on the CPU.\n"
    "For weights: our launches that prepare weights, and any calls of torch's own weight norm."
)


def host_tables(records: Sequence[dict[str, Any]]) -> list[str]:
    rows = [["Host time, at toy sizes", "Back end", *COLUMNS, "of eager's time"]]
    for record in records:
        calls, (ours, eager) = record["calls"], (record["seconds"][n] for n in (OURS, "eager"))
        counts = [record[name] for name in ("functions", "launches", "preparing")]
        figures = calls[OURS], calls["eager"], *counts, ours * 1e6, eager * 1e6
        cells = ("" if figure is None else f"{figure:,.0f}" for figure in figures)
        rows.append([record["work"], record["back_end"], *cells, f"{ours / eager:.2f}"])
    return [markdown(rows, text_columns=2), LEGEND] if records else []

"""The table of launches."""

from collections.abc import Sequence
from typing import Any

from ..markdown import markdown
from ..racing.variants import OURS

HEADER = "On a GPU, counted without one", "eager's ops", "our launches", "share", "convs alone"
LEGEND = "convs alone: the share that one launch for each conv pass already takes."


def launch_tables(records: Sequence[dict[str, Any]]) -> list[str]:
    rows = [list(HEADER)]
    for record in records:
        eager, ours = record["launches"]["eager"], record["launches"][OURS]
        shares = (f"{count / eager:.2f}" for count in (ours, record["conv_passes"]))
        rows.append([record["work"], f"{eager:,}", f"{ours:,}", *shares])
    return [markdown(rows, text_columns=1), LEGEND] if records else []

"""Drawn layers' records, summed up."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from ..markdown import markdown
from ..racing.variants import ON_ATEN, OURS, best_peer
from ..sweep.trials import AXES

Record = dict[str, Any]
WORST_SHOWN = 10


def gain(record: Record, variant: str = OURS) -> float:
    seconds = record["seconds"]
    return seconds[best_peer(seconds)] / seconds[variant]


def summary(records: Sequence[Record]) -> str:
    groups = {"all": [gain(record) for record in records]}
    if all(ON_ATEN in record["seconds"] for record in records):
        groups["all, on aten alone"] = [gain(record, ON_ATEN) for record in records]
    for tag in (tag for tags in AXES.values() for tag in tags):
        gains = [gain(record) for record in records if tag in record["tags"]]
        if 0 < len(gains) < len(records):
            groups[tag] = gains
    common = [tag for tag in records[0]["tags"] if tag not in groups]
    title = ", ".join([f"Drawn layers, seed {records[0]['seed']}", *common])
    rows = [
        [name, str(len(gains)), *(f"{pick(gains):.2f}" for pick in (geometric_mean, min, max))]
        for name, gains in groups.items()
    ]
    header = [title, "layers", "x best: geometric mean", "worst", "best"]
    return markdown([header, *rows], text_columns=1)


def worst(records: Sequence[Record], count: int) -> str:
    rows = [["Number", "The worst layers", "Use", "Best PyTorch", "its ms", "our ms", "x best"]]
    for record in sorted(records, key=gain)[:count]:
        seconds, peer = record["seconds"], best_peer(record["seconds"])
        times = (f"{seconds[name] * 1e3:.3f}" for name in (peer, OURS))
        words = str(record["number"]), record["layer"], ", ".join(record["tags"][-3:]), peer
        rows.append([*words, *times, f"{gain(record):.2f}"])
    return markdown(rows, text_columns=4)


def layer_tables(records: Sequence[Record], shown: int = WORST_SHOWN) -> list[str]:
    return [summary(records), worst(records, shown)] if records else []

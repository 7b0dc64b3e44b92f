"""What each family's step launches on a GPU, counted on meta tensors. It prints JSON records."""

import json
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tests.support.launches import counting

from .families import FAMILIES
from .racing.variants import OURS, Case, Setting
from .work import critics, generators, variance

CASES: list[Callable[[Setting], Case]] = [
    *(partial(critics.family_step, name) for name in FAMILIES),
    *(partial(generators.generator_step, name) for name in generators.GENERATORS),
    variance.iteration,
]


def record_of(build: Callable[[Setting], Case]) -> dict[str, Any]:
    names = {}
    with counting() as launches:
        case = build(Setting(torch.device("meta"), "fp32", compile=False))
        for variant in ("eager", OURS):
            work = case.variants[variant]()
            work()  # it captures, and makes Adam's state
            names[variant] = launches.of(work)
    return {
        "work": case.name,
        "launches": {variant: len(each) for variant, each in names.items()},
        "conv_passes": sum(name.startswith("conv_") for name in names[OURS]),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    print(json.dumps(list(map(record_of, CASES))))

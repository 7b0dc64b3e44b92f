"""Trains the runs behind docs/experiments-results.md, and draws that page.

    python -m bench.experiments --mnist MNIST --cifar CIFAR --jobs 2 [--study NAME]...

Each study redraws its own part of the page. Run it again to go on after an interruption.
It needs the `eval` extra.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..environment import environment
from .page import publish
from .runs import STUDIES, carry_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True)
    parser.add_argument("--cifar", type=Path, help="for the study of recipes")
    parser.add_argument("--study", choices=STUDIES, action="append", help="default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side")
    args = parser.parse_args()
    studies = args.study or list(STUDIES)
    if "recipes" in studies and not args.cifar:
        parser.error("the study of recipes needs --cifar")
    threads = max(1, torch.get_num_threads() // args.jobs)
    torch.set_num_threads(threads)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for study in studies:
        (out := args.out / study).mkdir(parents=True, exist_ok=True)
        if not (record := out / "environment.json").exists():
            record.write_text(json.dumps(environment(device)))
        with ThreadPoolExecutor(args.jobs) as pool:
            jobs = [
                pool.submit(carry_out, e, vars(args)[e.data], out, threads) for e in STUDIES[study]
            ]
        for job in jobs:
            job.result()
        publish(study, out, args.docs)


if __name__ == "__main__":
    main()

"""Trains the runs behind docs/experiments-results.md, and draws that page.

    python -m bench.experiments --mnist MNIST --cifar CIFAR --jobs 2

Run it again to go on after an interruption. It needs the `eval` extra.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..environment import environment
from .page import publish
from .runs import EXPERIMENTS, carry_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--mnist", "--cifar"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    threads = max(1, torch.get_num_threads() // args.jobs)
    if not (record := args.out / "environment.json").exists():
        torch.set_num_threads(threads)
        record.write_text(
            json.dumps(environment(torch.device("cuda" if torch.cuda.is_available() else "cpu")))
        )
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = [
            pool.submit(carry_out, e, vars(args)[e.data], args.out, threads) for e in EXPERIMENTS
        ]
    for job in jobs:
        job.result()
    publish(args.out, args.docs)


if __name__ == "__main__":
    main()

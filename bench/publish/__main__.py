"""Draws a results file as a docs page and its plot.

python -m bench.publish bench/results/h100.json     # writes docs/results-h100.md and .png
"""

import argparse
import json
from pathlib import Path

from .page import page, plot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    args = parser.parse_args()
    results, name = json.loads(args.results.read_text()), args.results.stem
    if not results["benchmarks"]:
        parser.error(f"{args.results} holds no benchmarks")
    plot(results, args.docs / f"results-{name}.png")
    (args.docs / f"results-{name}.md").write_text(page(results, name))


if __name__ == "__main__":
    main()

"""Writes the docs' figures from the results files.

python -m bench.publish                             # the README's, and those of docs/codebases.md
python -m bench.publish bench/results/h100.json     # also docs/results-h100.md and its plot
"""

import argparse
import json
from pathlib import Path

from .blocks import pages_with_blocks
from .page import page, plot

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path, nargs="?")
    parser.add_argument("--docs", type=Path, help="write only the results page, into this folder")
    args = parser.parse_args()
    try:
        pages = {} if args.docs else pages_with_blocks(ROOT)
        results = args.results and json.loads(args.results.read_text())
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.results:
        if not results.get("benchmarks"):
            parser.error(f"{args.results} holds no benchmarks")
        docs, name = args.docs or ROOT / "docs", args.results.stem
        plot(results, docs / f"results-{name}.png")
        pages[docs / f"results-{name}.md"] = page(results, name)
    elif args.docs:
        parser.error("--docs needs a results file")
    for path, text in pages.items():
        path.write_text(text)


if __name__ == "__main__":
    main()

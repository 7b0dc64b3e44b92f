"""Everything that needs a GPU, in one offline command of under eight minutes.

    python -m bench.report --out bench/results/h100.json [--resume]

Each part is a process with a time limit, and one that fails or overruns does not stop the rest.
The first five minutes give parity, the sanitizers and the headline figures.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from ..environment import environment
from .phases import narrowed, phases
from .running import read_json, report


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the results file")
    parser.add_argument("--data", type=Path, help="IDX images for the training run")
    parser.add_argument("--commit", help="the commit to record, where the copy has no .git")
    parser.add_argument("--resume", action="store_true", help="do what the results file lacks")
    parser.add_argument(
        "--only", nargs="+", metavar="PART", help="run these parts, in all the time"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="the whole flow at toy sizes, with no GPU"
    )
    args = parser.parse_args()
    if args.rehearse == torch.cuda.is_available():
        parser.error("--rehearse is for a machine without a CUDA GPU, and such a machine needs it")
    device = torch.device("cpu") if args.rehearse else torch.device("cuda", 0)
    setting = environment(device, args.commit) | {"rehearsal": args.rehearse}
    results = {"environment": setting, "parts": {}, "benchmarks": []}
    if args.resume:
        results = read_json(args.out) or parser.error(f"there is no {args.out} to resume")
        for name in ("hardware", "commit"):
            if (stored := results["environment"][name]) != setting[name]:
                parser.error(f"{args.out} has the {name} {stored}, and this is {setting[name]}")
    with tempfile.TemporaryDirectory() as folder:
        plan = phases(Path(folder), args.rehearse, args.data and args.data.resolve())
        parts = {part.name: part for phase in plan for part in phase.parts}
        if unknown := set(args.only or ()) - set(parts):
            parser.error(f"--only takes {list(parts)}, not {sorted(unknown)}")
        passed = {name for name, part in results["parts"].items() if part["status"] == "passed"}
        wanted = args.only or [n for n, part in parts.items() if not (part.prepares or n in passed)]
        # Two cores run the side-by-side parts far more slowly than a GPU machine's.
        patience = 5 if args.rehearse else 1
        return 0 if report(args.out, narrowed(plan, wanted), Path(folder), results, patience) else 1


if __name__ == "__main__":
    sys.exit(main())

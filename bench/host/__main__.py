"""Prints the table of host times, which `pytest bench/` also has."""

import argparse
import json
import tempfile
import warnings
from pathlib import Path

import torch

import dudley_fast as df
from dudley_fast.backends.choice import why_not

from ..publish.host import host_tables
from .costs import costs, profile_of
from .idle_gpu import IdleGpu
from .steps import STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="WORD", help="steps with it in their names")
    parser.add_argument("--profile", action="store_true", help="also list every function called")
    parser.add_argument("--out", type=Path, help="also write the records to this JSON file")
    args = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("the stub cannot take a real driver's place: run it on a machine with no GPU")
    if not (names := [name for name in STEPS if args.only.lower() in name.lower()]):
        parser.error(f"--only: {args.only!r} is in none of {list(STEPS)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # no kernel writes its results, so they hold any bits
    warnings.simplefilter("ignore", FutureWarning)  # HiFi-GAN's old weight norm
    records = []
    with tempfile.TemporaryDirectory() as folder:
        gpu = IdleGpu(Path(folder))
        for name in names:
            build, backends = STEPS[name]
            for backend in backends:
                if why_not(backend, torch.device("cpu"), torch.float32):
                    continue
                torch.manual_seed(0)
                ours, eager = build()
                records.append({"work": name, **costs(ours, eager, backend, gpu)})
                if args.profile:
                    print(name, backend)
                    with df.use_backend(backend):
                        profile_of(ours).strip_dirs().sort_stats("calls").print_stats()
    print(*host_tables(records), sep="\n\n")
    if args.out:
        args.out.write_text(json.dumps(records))


if __name__ == "__main__":
    main()

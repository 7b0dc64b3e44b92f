"""The `dudley-fast` command."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from . import __version__
from .doctor import doctor
from .train.errors import RunError
from .train.run import train
from .train.samples import sample


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"must be from {least} to 2^63 - 1, not {text}")
        return int(text)

    return integer


def device(text: str) -> torch.device:
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    name = {"auto": present[:2][-1], "cuda": "cuda:0"}.get(text, text)
    if name not in present:
        raise argparse.ArgumentTypeError(f"{text!r} is not here; choose from {', '.join(present)}")
    return torch.device(name)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="dudley-fast", description="GANs on fused critics.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)

    training = commands.add_parser("train", help="train a GAN")
    add = training.add_argument
    add("data", metavar="DATA", type=Path, nargs="?", help="IDX images (default: drawn shapes)")
    add("--out", metavar="RUN", type=Path, help="the run's folder (default: runs/<DATA's name>)")
    add("--steps", metavar="N", type=at_least(1), default=1000, help="the total (default: 1000)")
    add("--seed", metavar="S", type=at_least(0), help="default: 0, or the resumed run's")
    add("--resume", action="store_true", help="go on from the run's checkpoint")

    sampling = commands.add_parser("sample", help="draw images from a trained run")
    add = sampling.add_argument
    add("run", metavar="RUN", type=Path, help="a run's folder")
    add("--count", metavar="N", type=at_least(1), default=64, help="default: 64")
    add("--seed", metavar="S", type=at_least(0), default=0, help="default: 0")
    add("--out", metavar="FILE", type=Path, help=".png or .npz (default: RUN/samples.png)")

    commands.add_parser("doctor", help="report versions and back ends, and check their results")

    for command in (training, sampling):
        command.add_argument("--device", type=device, default="auto", help="cpu, cuda or cuda:N")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    # Adam says this of the steps that come before a graph's capture.
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    try:
        if args.command == "doctor":
            return 0 if doctor() else 1
        if args.command == "train":
            out = args.out or Path("runs", args.data.resolve().name if args.data else "shapes")
            train(args.data, out, args.steps, args.seed, args.resume, args.device)
        else:
            out = args.out or (args.run.parent if args.run.is_file() else args.run) / "samples.png"
            sample(args.run, args.count, args.seed, out, args.device)
            print(f"Samples: {out}")
    except (RunError, OSError) as error:
        print(f"dudley-fast: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(
            "dudley-fast: interrupted; --resume goes on from the last checkpoint", file=sys.stderr
        )
        return 130
    return 0

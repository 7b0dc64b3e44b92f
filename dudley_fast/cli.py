"""The `dudley-fast` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from . import __version__
from .doctor import doctor
from .metrics import DINOV2
from .models import IMAGE_SIZES
from .train import RECIPES
from .train.errors import RunError, Stopped, is_out_of_memory
from .train.output import forgiving_output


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
    data_help = "a folder, an archive or a data file (without it: drawn shapes)"

    training = commands.add_parser("train", help="train a GAN")
    add = training.add_argument
    add("data", metavar="DATA", type=Path, nargs="?", help=data_help)
    add("--out", metavar="RUN", type=Path, help="the run's folder (default: runs/<DATA's name>)")
    add("--steps", metavar="N", type=at_least(1), default=1000, help="the total (default: 1000)")
    add("--seed", metavar="S", type=at_least(0), help="default: 0, or the resumed run's")
    add("--recipe", metavar="NAME", choices=RECIPES, help=f"one of {', '.join(RECIPES)}")
    add(
        "--set",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="change a setting; repeatable",
    )
    add("--size", type=int, choices=IMAGE_SIZES, help="crop and scale the images to this square")
    add("--save-every", metavar="N", type=at_least(1), help="default: 500 steps, or 5000 on a GPU")
    existing = training.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the run's checkpoint")
    existing.add_argument("--overwrite", action="store_true", help="replace the run that is there")

    sampling = commands.add_parser("sample", help="draw images from a trained run")
    add = sampling.add_argument
    add("run", metavar="RUN", type=Path, help="a run's folder")
    add("--count", metavar="N", type=at_least(1), default=64, help="default: 64")
    add("--seed", metavar="S", type=at_least(0), default=0, help="default: 0")
    add("--out", metavar="FILE", type=Path, help=".png or .npz (default: RUN/samples.png)")

    scoring = commands.add_parser("eval", help="score a run's samples, and measure its critic")
    add = scoring.add_argument
    add("run", metavar="RUN", type=Path, help="a run's folder")
    add("data", metavar="DATA", type=Path, nargs="?", help=data_help)
    add(
        "--dinov2",
        metavar="MODEL",
        nargs="?",
        const=DINOV2,
        help=f"add the Frechet distance on {DINOV2}, or a folder",
    )
    add(
        "--inception",
        metavar="WEIGHTS",
        nargs="?",
        const="",
        help="add FID and the Inception score",
    )
    add(
        "--count",
        metavar="N",
        type=at_least(2),
        default=10_000,
        help="images for those two (default: 10000)",
    )

    commands.add_parser("doctor", help="report versions and back ends, and check their results")

    for command in (training, sampling, scoring):
        command.add_argument("--device", type=device, default="auto", help="cpu, cuda or cuda:N")
    return top


def start_training(args: argparse.Namespace) -> None:
    from .train.commands import train

    out = args.out or Path("runs", args.data.resolve().name if args.data else "shapes")
    if launched := dist.is_torchelastic_launched():
        if args.device.type == "cuda":
            args.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(args.device)
        # The others wait while one decodes the data.
        dist.init_process_group(
            "nccl" if args.device.type == "cuda" else "gloo", timeout=timedelta(hours=6)
        )
    options = (
        args.recipe,
        args.set,
        args.seed,
        args.size,
        args.resume,
        args.overwrite,
        args.save_every,
    )
    train(args.data, out, args.steps, args.device, *options)
    if launched:
        dist.destroy_process_group()


def carry_out(args: argparse.Namespace) -> int:
    """Each command imports its own part of the trainer, so that the others start quickly."""
    if args.command == "doctor":
        return 0 if doctor() else 1
    if args.command == "train":
        start_training(args)
    elif args.command == "eval":
        from .train.evaluate import evaluate

        evaluate(args.run, args.data, args.device, args.count, args.dinov2, args.inception)
    else:
        from .train.commands import sample

        out = args.out or (args.run.parent if args.run.is_file() else args.run) / "samples.png"
        sample(args.run, args.count, args.seed, out, args.device)
        print(f"Samples: {out}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    # Adam says this of the steps that come before a graph's capture.
    warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    with forgiving_output():
        try:
            return carry_out(args)
        except Stopped as stop:
            message, code = str(stop), 128 + stop.signal_number
        except KeyboardInterrupt:
            message, code = "interrupted", 130
        except Exception as error:
            message, code = str(error), 1
            if is_out_of_memory(error):
                smaller = "batch_size, width or --size" if args.command == "train" else "--count"
                message = f"out of memory; free some, or choose a smaller {smaller}"
            elif not isinstance(error, RunError | OSError):
                raise
        print(f"dudley-fast: {message}", file=sys.stderr)
        return code

"""Everything that needs a GPU, in one offline command of under eight minutes.

    python -m bench.report --out bench/results/h100.json [--resume]

Each part is a process with a time limit, and one that fails or overruns does not stop the rest.
The first five minutes give parity, the sanitizers and the headline figures.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .measure import environment

ROOT = Path(__file__).parents[1]
PYTEST = "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider"
STEP_PARITY = "kernel_steps", "head_kernels", "weight_norm_kernels", "gpu_default", "graphs"
WIDER_PARITY = "conv_kernels", "precision", "wide_offsets", "tuner", "any_critic"


class Part(NamedTuple):
    name: str
    command: tuple[object, ...]
    variables: tuple[tuple[str, object], ...] = ()
    prepares: tuple[str, ...] = ()  # the parts that it must run before, also on resuming


class Phase(NamedTuple):
    """Parts that run side by side. Whatever is timed has a phase of its own."""

    seconds: int
    parts: list[Part]


def phases(scratch: Path, rehearsal: bool, data: Path | None) -> list[Phase]:
    """docs/benchmarks.md derives the limits."""
    python = sys.executable, "-m"
    on_gpu = (*python, "tests.support.pretend_gpu", "aten") if rehearsal else python
    toy = ("--rehearse",) if rehearsal else ()
    quiet, crowded = (("DUDLEY_FAST_CACHE", scratch / name) for name in ("quiet", "crowded"))

    def workers(share: float) -> tuple[object, ...]:
        return "-n", 0 if rehearsal else max(1, round(len(os.sched_getaffinity(0)) * share))

    def parity(name: str, files: Sequence[str], share: float) -> Part:
        paths = (f"tests/test_{file}.py" for file in files)
        # CI runs these tests itself, in the interpreter and on the stand-in.
        listed = ("--collect-only",) if rehearsal else ()
        return Part(name, (*python, *PYTEST, *workers(share), *paths, "-k", "gpu", *listed))

    def sanitized(tool: str) -> Part:
        prefix = () if rehearsal else ("compute-sanitizer", "--tool", tool, "--error-exitcode", 1)
        step = "tests/test_kernel_steps.py", "-k", "training_iteration"
        listed = ("--collect-only",) if rehearsal else ()
        # Without PyTorch's memory pool, every tensor's end is the end of an allocation.
        unpooled = (("PYTORCH_NO_CUDA_MEMORY_CACHING", 1),)
        return Part(tool, (*prefix, *python, *PYTEST, *step, *listed), unpooled)

    def benchmarks(name: str, marker: str) -> tuple[Part, Part]:
        results = f"--results={scratch / 'benchmarks.json'}", "--resume"
        command = *on_gpu, *PYTEST, "bench", "-m", marker, "--benchmark-quiet", *results, *toy
        # The first fills the compilers' caches on many cores. What it tunes in a crowd is not kept.
        untuned = crowded, ("TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE", 0)
        only = ("-k", "test_layer or test_head") if rehearsal else ("--dist=worksteal",)
        compiling = *command, *workers(5 / 8), "--benchmark-disable", *only
        return (
            Part(f"compiling {name}", compiling, untuned, (name,)),
            Part(name, (*command, f"--rounds={1 if rehearsal else 7}"), (quiet,)),
        )

    small = ("--steps=2", "--set=width=4", "--set=batch_size=4") if rehearsal else ("--steps=1000",)
    train = "dudley_fast", "train", *([data] if data else []), *small, "--out", scratch / "run"
    profile = "bench.kernel_profile", scratch / "profile.json", *toy
    compile_headlines, headlines = benchmarks("headlines", "headline")
    compile_others, others = benchmarks("other benchmarks", "not headline")
    checks = parity("parity", STEP_PARITY, 3 / 16), sanitized("memcheck"), sanitized("racecheck")
    later = [
        Phase(140, [*checks, compile_headlines]),
        Phase(130, [headlines]),
        Phase(20, [Part("profile", (*on_gpu, *profile), (quiet,))]),
        Phase(25, [Part("training", (*on_gpu, *train), (quiet,))]),
        Phase(70, [parity("wider parity", WIDER_PARITY, 3 / 8), compile_others]),
        Phase(45, [others]),
    ]
    architectures = "CUDAARCHS", 90 if rehearsal else "native"
    build = Part(
        "build",
        (sys.executable, "setup.py", "build_ext", "--inplace"),
        (("DUDLEY_FAST_CUDA", 1), ("DUDLEY_FAST_CPU", 0), architectures),
        tuple(part.name for phase in later for part in phase.parts if not part.prepares),
    )
    return [Phase(30, [build]), *later]


def narrowed(plan: list[Phase], wanted: Collection[str]) -> list[Phase]:
    """The `wanted` parts and what prepares them, sharing the whole plan's time."""
    kept = [
        Phase(seconds, [part for part in parts if {part.name, *part.prepares} & set(wanted)])
        for seconds, parts in plan
    ]
    kept = [phase for phase in kept if phase.parts]
    whole, used = (sum(phase.seconds for phase in each) for each in (plan, kept))
    return [Phase(seconds * whole // used, parts) for seconds, parts in kept]


def run_part(part: Part, seconds: float) -> dict[str, Any]:
    variables = os.environ | {name: str(value) for name, value in part.variables}
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                [str(word) for word in part.command],
                cwd=ROOT,
                env=variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            status = "failed" if process.wait(seconds) else "passed"
        except OSError as error:
            status = "failed"
            log.write(str(error))
        except subprocess.TimeoutExpired:
            status = "timed out"
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()[-(400 if status == "passed" else 8000) :]
    elapsed = round(time.monotonic() - started)
    print(f"{part.name}: {status} after {elapsed} s", flush=True)
    return {"status": status, "seconds": elapsed, "output": output}


def read_json(path: Path) -> Any:
    return json.loads(path.read_text()) if path.exists() else {}


def report(
    out: Path, plan: list[Phase], scratch: Path, results: dict[str, Any], patience: float
) -> bool:
    """Adds to `results`, which is written to `out` after each phase."""
    out.parent.mkdir(parents=True, exist_ok=True)
    (scratch / "benchmarks.json").write_text(json.dumps({"benchmarks": results["benchmarks"]}))
    deadline = time.monotonic()
    for seconds, parts in plan:
        deadline += seconds * patience  # a phase inherits the time that earlier ones left
        limits = [deadline - time.monotonic()] * len(parts)
        with ThreadPoolExecutor(len(parts)) as pool:
            outcomes = pool.map(run_part, parts, limits)
        results["parts"] |= {
            part.name: outcome for part, outcome in zip(parts, outcomes, strict=True)
        }
        timings = read_json(scratch / "benchmarks.json")
        if "environment" in timings:  # which was read after the build
            results["environment"]["cuda_extension"] = timings["environment"]["cuda_extension"]
        results["benchmarks"] = timings["benchmarks"]
        for name, path in (("profile", "profile.json"), ("training", "run/summary.json")):
            results[name] = read_json(scratch / path) or results.get(name, {})
        out.write_text(json.dumps(results, indent=1) + "\n")
    return all(part["status"] == "passed" for part in results["parts"].values())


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

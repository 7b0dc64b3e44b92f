"""Everything that needs a GPU, in one offline command of under eight minutes.

    python -m bench.report --out bench/results/h100.json

Each part is a process with a time limit, and one that fails or overruns does not stop the rest.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .measure import environment

ROOT = Path(__file__).parents[1]
PYTHON = sys.executable
PYTEST = PYTHON, "-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider"
PARITY_FILES = (
    "conv_kernels head_kernels weight_norm_kernels kernel_steps precision wide_offsets tuner"
    " any_critic"
)


class Part(NamedTuple):
    name: str
    command: tuple[object, ...]
    variables: tuple[tuple[str, object], ...] = ()


class Phase(NamedTuple):
    """Parts that run side by side. Whatever is timed has a phase of its own."""

    seconds: int
    parts: list[Part]


def phases(scratch: Path, rehearsal: bool, data: Path | None) -> list[Phase]:
    workers = "-n", 0 if rehearsal else max(1, (os.cpu_count() or 1) * 3 // 8)
    toy = ("--rehearse", "--no-compile", "--rounds=1") if rehearsal else ()
    few = ("-k", "head") if rehearsal else ()
    chosen = "special_geometries" if rehearsal else "gpu"
    step = "training_iteration_on_triton" if rehearsal else "training_iteration"
    small_step = *PYTEST, "tests/test_kernel_steps.py", "-k", step
    tuning, crowded_tuning = (
        ("DUDLEY_FAST_CACHE", scratch / name) for name in ("quiet", "crowded")
    )

    def sanitized(tool: str) -> Part:
        prefix = () if rehearsal else ("compute-sanitizer", "--tool", tool, "--error-exitcode", 1)
        # Without PyTorch's memory pool, every tensor's end is the end of an allocation.
        return Part(tool, (*prefix, *small_step), (("PYTORCH_NO_CUDA_MEMORY_CACHING", 1),))

    building = (
        ("DUDLEY_FAST_CUDA", 1),
        ("DUDLEY_FAST_CPU", 0),
        ("CUDAARCHS", 90 if rehearsal else "native"),
    )
    parity = [f"tests/test_{name}.py" for name in PARITY_FILES.split()]
    training = "train", *([data] if data else []), "--steps", 2 if rehearsal else 1000
    checks = [
        Part("parity", (*PYTEST, *workers, *parity, "-k", chosen)),
        sanitized("memcheck"),
        sanitized("racecheck"),
        Part("graph replay", (*PYTEST, "tests/test_graphs.py", "tests/test_gpu_default.py")),
        Part(
            "training",
            (PYTHON, "-m", "dudley_fast", *training, "--out", scratch / "run"),
            (crowded_tuning,),
        ),
        # Fills the compilers' caches on many cores. Its timings, made in a crowd, are thrown away.
        Part(
            "compiling",
            (*PYTEST, *workers, "bench", "--benchmark-disable", *toy, *few),
            (crowded_tuning,),
        ),
    ]
    timing = *PYTEST, "bench", "--rounds=7", *toy, f"--results={scratch / 'benchmarks.json'}"
    return [
        Phase(45, [Part("build", (PYTHON, "setup.py", "build_ext", "--inplace"), building)]),
        Phase(190, checks),
        Phase(190, [Part("benchmarks", timing, (tuning,))]),
        Phase(
            35,
            [
                Part(
                    "profile",
                    (PYTHON, "-m", "bench.kernel_profile", scratch / "profile.json"),
                    (tuning,),
                )
            ],
        ),
    ]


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
    out: Path, plan: list[Phase], scratch: Path, setting: dict[str, Any], patience: float
) -> bool:
    results: dict[str, Any] = {"environment": setting, "parts": {}}
    out.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic()
    for seconds, parts in plan:
        deadline += seconds * patience  # a phase inherits the time that earlier ones left
        limits = [deadline - time.monotonic()] * len(parts)
        with ThreadPoolExecutor(len(parts) or 1) as pool:
            outcomes = pool.map(run_part, parts, limits)
        results["parts"] |= {
            part.name: outcome for part, outcome in zip(parts, outcomes, strict=True)
        }
        timings = read_json(scratch / "benchmarks.json")
        if timings:  # their process started after the build, so it knows whether that took
            setting["cuda_extension"] = timings["environment"]["cuda_extension"]
        results["benchmarks"] = timings.get("benchmarks", [])
        results["profile"] = read_json(scratch / "profile.json")
        results["training"] = read_json(scratch / "run" / "summary.json")
        out.write_text(json.dumps(results, indent=1) + "\n")
    return all(part["status"] == "passed" for part in results["parts"].values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the results file")
    parser.add_argument("--data", type=Path, help="IDX images for the training run")
    parser.add_argument("--commit", help="the commit to record, where the copy has no .git")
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
    with tempfile.TemporaryDirectory() as folder:
        plan = phases(Path(folder), args.rehearse, args.data and args.data.resolve())
        names = [part.name for phase in plan for part in phase.parts]
        if unknown := set(args.only or ()) - set(names):
            parser.error(f"--only takes {names}, not {sorted(unknown)}")
        plan = [
            Phase(limit, [p for p in parts if p.name in (args.only or names)])
            for limit, parts in plan
        ]
        # Two cores run the side-by-side parts far more slowly than a GPU machine's.
        return 0 if report(args.out, plan, Path(folder), setting, 3 if args.rehearse else 1) else 1


if __name__ == "__main__":
    sys.exit(main())

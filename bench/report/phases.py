"""The report's parts, and the time that each may take."""

import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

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
    profile = "bench.report.kernel_profile", scratch / "profile.json", *toy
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

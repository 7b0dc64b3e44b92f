"""Checks a case's variants against eager, then times them in turns."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import _EventType
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from .variants import OURS, WARM_UP_CALLS, Case, Setting, Work

# A guard against timing different work; tests/ holds the tight bounds. Rounding flips activations
# and the signs of Adam's first step, so whole gradients differ by far more than one rounding.
PARITY_LIMITS = {"fp32": 0.01, "tf32": 0.1, "bf16": 0.3}


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_per_call(work: Callable[[], object], calls: int, device: torch.device) -> float:
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait(device)
    return (time.perf_counter() - start) / calls


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that one call holds at a time, beyond what was there before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    changes, events = [], list(profile.profiler.kineto_results.experimental_event_tree())
    while events:
        event = events.pop()
        events += event.children
        if event.tag == _EventType.Allocation:
            changes.append((event.start_time_ns, event.extra_fields.alloc_size))
    held = peak = 0
    for _, size in sorted(changes):
        held += size
        peak = max(peak, held)
    return peak


class FlopCounter(TorchDispatchMode):
    """torch's own counter also tracks modules, which fails under `autograd.grad`."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if formula := flop_registry.get(op.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


@functools.cache
def matmul_rate(setting: Setting) -> float:
    """FLOP a second in a large matrix product at this precision."""
    side = 64 if setting.toy else 8192 if setting.device.type == "cuda" else 1536
    dtype = torch.bfloat16 if setting.precision == "bf16" else torch.float32
    a, b = torch.randn(2, side, side, device=setting.device, dtype=dtype)
    return 2 * side**3 / min(seconds_per_call(lambda: a @ b, 2, setting.device) for _ in range(5))


def first_results(work: Work) -> Tensor:
    torch.manual_seed(0)
    return torch.cat([value.detach().flatten().float() for value in work()])


def settle(work: Work, device: torch.device) -> None:
    """Call `work` until its kernels are tuned, and its graph is captured."""
    for _ in range(WARM_UP_CALLS + 2 if device.type == "cuda" else 0):
        work()


def prepare(
    case: Case, setting: Setting
) -> tuple[dict[str, Work], dict[str, float], dict[str, str]]:
    """The warmed-up variants, their distances from eager, and why each other peer is left out."""
    torch.compiler.reset()
    works, errors, failures, expected = {}, {}, {}, None
    for name, build in case.variants.items():
        try:
            if name == OURS:
                settle(build(), setting.device)  # so that the kernels checked are those timed
            work = build()
            results = first_results(work)
            expected = results if expected is None else expected
            error = math.inf
            if results.shape == expected.shape:
                error = float((results - expected).norm() / expected.norm())
            right = error < PARITY_LIMITS[setting.precision]
            assert right or name in case.inexact, f"{name} is {error:.2g} from eager"
            if "graph" in name:
                settle(work, setting.device)
            elif setting.device.type == "cuda":
                work()
            works[name], errors[name] = work, error
        except Exception as error:
            if setting.toy or not name.startswith("torch.compile"):
                raise
            failures[name] = str(error).strip().partition("\n")[0]
    return works, errors, failures


class Race:
    """Each round times every variant once, so that a noisy machine disturbs them all alike."""

    def __init__(self, case: Case, setting: Setting) -> None:
        self.case, self.setting = case, setting
        self.works, self.errors, self.failures = prepare(case, setting)
        self.first_seconds = {
            name: seconds_per_call(work, 1, setting.device) for name, work in self.works.items()
        }
        self.calls = {name: math.ceil(0.02 / once) for name, once in self.first_seconds.items()}
        self.times: dict[str, list[float]] = {name: [] for name in self.works}

    def rounds_that_fit(self) -> int:
        return max(5, min(21, round(self.case.seconds / sum(self.first_seconds.values()))))

    def time(self, name: str) -> None:
        work, calls = self.works[name], self.calls[name]
        self.times[name].append(seconds_per_call(work, calls, self.setting.device))

    def time_others(self) -> None:
        for name in self.works:
            if name != OURS:
                self.time(name)

    def record(self) -> dict[str, Any]:
        with FlopCounter() as counter:
            self.works.get("eager", list)()
        variants = {
            name: {
                "seconds": statistics.median(times) / self.case.steps.get(name, 1),
                "fastest_seconds": min(times) / self.case.steps.get(name, 1),
                "error": self.errors[name] if self.errors[name] < math.inf else None,
                # A graph allocates at capture, so a replay shows nothing.
                "peak_bytes": None
                if "graph" in name
                else peak_bytes(self.works[name], self.setting.device),
            }
            for name, times in self.times.items()
        }
        return {
            "case": self.case.name,
            "precision": self.setting.precision,
            "images": self.case.images,
            "rounds": len(self.times[OURS]),
            "eager_flop": counter.total,
            "matmul_rate": matmul_rate(self.setting),
            "variants": variants,
            "apart": self.case.apart,
            "failures": self.failures,
        }

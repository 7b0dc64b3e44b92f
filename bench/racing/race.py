"""Checks a case's variants against eager, then times them in turns."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from dudley_fast.measuring import Turns, norm, peak_bytes, relative_error, seconds_per_call

from .variants import OURS, WARM_UP_CALLS, Case, Setting, Work

# A guard against timing different work; tests/ holds the tight bounds. Rounding flips activations
# and the signs of Adam's first step, so whole gradients differ by far more than one rounding.
PARITY_LIMITS = {"fp32": 0.01, "tf32": 0.1, "bf16": 0.3}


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
    a, b = torch.randn(2, side, side, device=setting.device, dtype=setting.dtype)
    times = (seconds_per_call(lambda: a @ b, 2, setting.device, setting.clock) for _ in range(5))
    return 2 * side**3 / min(times)


def first_results(work: Work) -> list[Tensor]:
    torch.manual_seed(0)
    return [value.detach().to(torch.float32, copy=True) for value in work()]


def distance(results: Sequence[Tensor], expected: Sequence[Tensor], each: bool) -> float:
    """Of all results together, or of the worst one. A sum that cancels counts for less there."""
    whole = relative_error(results, expected)
    if not each or not math.isfinite(whole):
        return whole
    least = norm(expected) / 100
    return max(
        norm([a - b]) / max(norm([b]), least) for a, b in zip(results, expected, strict=True)
    )


def settle(work: Work) -> None:
    """Call `work` until its kernels are tuned, its passes are bound, and its graph is captured."""
    for _ in range(WARM_UP_CALLS + 2):
        work()


def prepare(
    case: Case, setting: Setting
) -> tuple[dict[str, Work], dict[str, float], dict[str, str]]:
    """The warmed-up variants, their distances from eager, and why each other peer is left out."""
    torch.compiler.reset()
    works, errors, failures, expected = {}, {}, {}, None
    for name, build in case.variants.items():
        try:
            work = build()
            # So that what is checked is what is timed. Copies share their kernels and bindings.
            if name == OURS or (OURS in name and case.one_layer):
                settle(work if case.stateless else build())
            results = first_results(work)
            expected = results if expected is None else expected
            error = distance(results, expected, case.one_layer)
            right = error < PARITY_LIMITS[setting.precision]
            assert right or name in case.inexact, f"{name} is {error:.2g} from eager"
            if "graph" in name:
                settle(work)
            elif setting.device.type == "cuda":
                work()
            works[name], errors[name] = work, error
        except Exception as error:
            if setting.toy or not name.startswith("torch.compile"):
                raise
            failures[name] = str(error).strip().partition("\n")[0]
    return works, errors, failures


class Race(Turns):
    def __init__(self, case: Case, setting: Setting) -> None:
        self.case, self.setting = case, setting
        works, self.errors, self.failures = prepare(case, setting)
        super().__init__(works, setting.device, case.turn_seconds, setting.clock)

    def time_others(self) -> None:
        for name in self.works:
            if name != OURS:
                self.take(name)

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

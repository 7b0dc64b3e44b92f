"""Runs both copies of a model, and reports on them."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import checks, reference
from ..convert import accelerate
from ..loss import scores_and_r1
from ..measuring import Turns, peak_bytes, relative_error, seconds_per_call
from .step import Step, own_leaf, tensors_in, with_tensors
from .twins import eager_twin, twin

# By then a GPU's kernels are compiled and tuned, and every plan is bound.
WARM_UP_CALLS = 5
TIMED_SECONDS = 1.0


class Cost(NamedTuple):
    seconds: float  # of a warm call
    peak_bytes: int | None  # None on a device that is neither a CPU nor a CUDA GPU
    first_call_seconds: float
    warm_up_seconds: float  # of the first five calls together


class Benchmark(NamedTuple):
    work: str
    eager: Cost
    accelerated: Cost
    output_error: float  # each is relative, from eager's
    gradient_error: float | None  # None where nothing gets a gradient

    @property
    def speed_up(self) -> float:
        return self.eager.seconds / self.accelerated.seconds

    def __str__(self) -> str:
        rows = [["", "ms a call", "peak MB", "first call, s", f"first {WARM_UP_CALLS} calls, s"]]
        for name, cost in (("eager", self.eager), ("accelerated", self.accelerated)):
            memory = "unknown" if cost.peak_bytes is None else f"{cost.peak_bytes / 1e6:.1f}"
            starts = f"{cost.first_call_seconds:.2f}", f"{cost.warm_up_seconds:.2f}"
            rows.append([name, f"{cost.seconds * 1e3:.2f}", memory, *starts])
        lines = ["{:<11}{:>12}{:>10}{:>16}{:>19}".format(*row) for row in rows]
        errors = f"{self.output_error:.1e} in the outputs"
        if self.gradient_error is not None:
            errors += f", {self.gradient_error:.1e} in the gradients"
        verdict = f"{self.speed_up:.2f}x eager's speed. Relative error: {errors}."
        return "\n".join([f"{self.work}:", *lines, verdict])


def benchmark(model: nn.Module, /, *inputs: Any, r1: bool = False, **kwargs: Any) -> Benchmark:
    """Runs copies of `model`, eager and accelerated, forward and backward. Print the result.

    With `r1`, each call also takes the R1 penalty of the first output on the first input.
    """
    device = checked_device(model, (inputs, kwargs))
    checks.one_of("r1", r1, (False, True))
    if r1:
        first: Any = inputs[0] if inputs else None
        checks.batch("with r1, the first positional input", first)
    recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(recording), same_draws(device):
        try:
            models = eager_twin(model), accelerate(twin(model))
            arguments = with_tensors((inputs, kwargs), own_leaf)
        except Exception as error:
            error.add_note("benchmark needs copy.deepcopy to work on the model and its inputs")
            raise
        penalties = (reference.scores_and_r1, scores_and_r1) if r1 else (None, None)
        seeds: dict[Any, Tensor] = {}
        eager, accelerated = (
            Step(each, arguments, penalty, seeds, device)
            for each, penalty in zip(models, penalties, strict=True)
        )
        return compared({"eager": eager, "accelerated": accelerated}, device, r1)


def checked_device(model: nn.Module, arguments: Any) -> torch.device:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if not (given := tensors_in(arguments)):
        raise TypeError("benchmark needs the model's inputs, as in `benchmark(critic, images)`")
    tensors = [*model.parameters(), *model.buffers(), *given]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("model has lazy layers that are not initialised: call it once first")
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    if len(devices) > 1 or torch.device("meta") in devices:
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"model and its inputs must be on one real device, not on {names}")
    return devices.pop() if devices else torch.device("cpu")


@contextmanager
def same_draws(device: torch.device) -> Iterator[None]:
    """Leaves torch's, Python's and NumPy's random generators as they were."""
    pythons, numpys = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def warmed_up(step: Step, device: torch.device) -> tuple[list[float], list[Tensor], list[Tensor]]:
    """The first calls' times, and the outputs and gradients of the next."""
    with same_draws(device):
        times = [seconds_per_call(step, 1, device) for _ in range(WARM_UP_CALLS)]
    with same_draws(device):
        outputs, grads = step()
    filled = [
        torch.zeros_like(leaf) if grad is None else grad.to_dense()
        for leaf, grad in zip(step.leaves, grads, strict=False)
    ]
    return times, [output.detach().clone() for output in outputs], filled


def peak_of(step: Step, device: torch.device) -> int | None:
    if device.type not in ("cpu", "cuda"):
        return None
    # The CPU's profiler warns where older memory is freed, such as the old weight norm's weights.
    held = [list(vars(module).values()) for module in step.model.modules()]
    for leaf in step.leaves:
        leaf.grad = None
    peak = peak_bytes(step, device)
    del held
    return peak


def compared(steps: Mapping[str, Step], device: torch.device, r1: bool) -> Benchmark:
    times, outputs, grads = {}, {}, {}
    for name, step in steps.items():
        try:
            times[name], outputs[name], grads[name] = warmed_up(step, device)
        except Exception as error:
            error.add_note(f"benchmark was running the {name} copy of the model")
            raise
    output_error = relative_error(outputs.pop("accelerated"), outputs.pop("eager"))
    gradient_error = None
    if grads["eager"]:
        gradient_error = relative_error(grads.pop("accelerated"), grads.pop("eager"))
    turns = Turns(steps, device)
    turns.run(turns.rounds_in(TIMED_SECONDS))
    eager, accelerated = (
        Cost(seconds, peak_of(steps[name], device), times[name][0], sum(times[name]))
        for name, seconds in turns.medians().items()
    )
    passes = "Forward" if gradient_error is None else "Forward and backward"
    work = f"{passes}{' with R1' * r1}, on {device}"
    return Benchmark(work, eager, accelerated, output_error, gradient_error)

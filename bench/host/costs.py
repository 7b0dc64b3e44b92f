"""A warm step's costs, read from outside: the profilers, autograd's graph and the driver."""

import cProfile
import pstats
import time
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

import dudley_fast as df
from dudley_fast.measuring import Turns, profiled_events

from ..racing.variants import OURS, WITHOUT_ONEDNN
from .idle_gpu import IdleGpu
from .steps import Step

WARM_UP_CALLS, ROUNDS = 10, 21
BACK_ENDS = {"auto": "GPU, on the stub", "native": "CPU kernels"}


def profile_of(step: Step) -> pstats.Stats:
    with cProfile.Profile() as profile:
        step()
    return pstats.Stats(profile)


def functions(step: Step) -> int:
    """The custom Functions in the step's graph."""
    result = step.forward()
    nodes, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [below for below, _ in node.next_functions]
    return sum(isinstance(node, BackwardCFunction) for node in nodes)


def stock_weight_norms(step: Step) -> int:
    return sum(event.name() == "aten::_weight_norm" for event in profiled_events(step))


def without_onednn(step: Step) -> None:
    torch.backends.mkldnn.enabled = False
    step()
    torch.backends.mkldnn.enabled = True


def costs(ours: Step, eager: Step, backend: str, gpu: IdleGpu) -> dict[str, Any]:
    steps = {"eager": eager, OURS: ours}
    works = {**steps, WITHOUT_ONEDNN: lambda: without_onednn(eager)}
    with df.use_backend(backend):
        for work in [*works.values()] * WARM_UP_CALLS:
            work()
        turns = Turns(works, torch.device("cpu"), 0.01, time.thread_time)
        turns.run(ROUNDS)
        launches, preparing = gpu.launches(ours)
        on_gpu = backend == "auto"
        assert bool(launches) == on_gpu, f"{launches} launches reached the driver"
        return {
            "back_end": BACK_ENDS[backend],
            "seconds": turns.medians(),
            "calls": {name: profile_of(step).total_calls for name, step in steps.items()},
            "functions": functions(ours),
            "launches": launches if on_gpu else None,
            "preparing": preparing + stock_weight_norms(ours) if on_gpu else None,
        }

"""Where the library's time goes, kernel by kernel. On a CPU it lists ops instead.

python -m bench.report.kernel_profile OUT.json
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType

from dudley_fast.measuring import wait

from ..racing.race import settle
from ..racing.variants import OURS, Case, Setting
from ..work import paper

CALLS = 3


def profile(case: Case, device: torch.device) -> list[dict[str, Any]]:
    work = case.variants[OURS]()
    settle(work)
    wait(device)
    with torch.profiler.profile() as profiler:
        for _ in range(CALLS):
            work()
        wait(device)
    on_gpu = device.type == "cuda"
    rows = [
        {
            "kernel": event.key[:100],
            "launches": event.count / CALLS,
            "microseconds": (event.self_device_time_total if on_gpu else event.self_cpu_time_total)
            / CALLS,
        }
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    return sorted(rows, key=lambda row: -row["microseconds"])[:40]


def main(out: Path, toy: bool) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    profiles = {}
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # as in the benchmarks
    for precision in ("tf32", "bf16") if on_gpu else ("fp32",):
        setting = Setting(device, precision, compile=False, toy=toy)
        for case in (
            paper.iteration(setting, **(paper.TOY if toy else {})),
            paper.critic_step(setting, True, **(paper.TOY if toy else paper.LARGE)),
        ):
            profiles[f"{case.name}, {precision}"] = profile(case, device)
            out.write_text(json.dumps(profiles))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="at toy sizes")
    args = parser.parse_args()
    main(args.out, args.rehearse)

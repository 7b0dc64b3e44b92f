"""The hardware, versions and commit that a results file records."""

import platform
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from dudley_fast.backends.choice import chosen_name, why_not
from dudley_fast.doctor import versions


def git(*words: str) -> str:
    done = subprocess.run(
        ["git", *words], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    return done.stdout.strip()


def environment(device: torch.device, commit: str | None = None) -> dict[str, Any]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        capabilities: Sequence[str] = (
            str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()),
            torch.backends.cpu.get_cpu_capability(),
            f"{torch.get_num_threads()} threads",
        )
        hardware = ", ".join(capabilities)
    return {
        "hardware": hardware,
        "device": device.type,
        "backend": chosen_name(),
        "versions": versions(),
        "cuda_extension": why_not("native", device, torch.float32) or "in use",
        "commit": commit or git("describe", "--always", "--dirty") or "unknown",
        "date": time.strftime("%Y-%m-%d"),
    }

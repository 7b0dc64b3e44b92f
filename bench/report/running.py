"""Runs the parts, each in a process with a time limit, and gathers their results."""

import json
import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .phases import Part, Phase

ROOT = Path(__file__).parents[2]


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

"""The command for a GPU machine, rehearsed."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.report.phases import Part, Phase, narrowed, phases
from bench.report.running import report

ROOT = Path(__file__).parents[1]


@pytest.mark.end_to_end
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, run the report itself")
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="its build needs nvcc")
def test_the_whole_flow_rehearsed(tmp_path):
    litter = shutil.ignore_patterns(".*", "*.so", "__pycache__", "build", "runs")
    clone = shutil.copytree(ROOT, tmp_path / "copy", ignore=litter)
    command = (
        sys.executable,
        "-m",
        "bench.report",
        "--rehearse",
        "--commit",
        "abc",
        "--out",
        "toy.json",
    )
    # In what it takes for one of xdist's workers, pytest-benchmark times nothing.
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    subprocess.run(command, cwd=clone, env=environment)
    results = json.loads((clone / "toy.json").read_text())
    assert not {name: part for name, part in results["parts"].items() if part["status"] != "passed"}
    assert list(clone.glob("dudley_fast/_C*.so"))
    assert (len(results["parts"]), len(results["profile"])) == (11, 4)
    records = {record["test"]: record for record in results["benchmarks"]}
    assert len(records) == len(results["benchmarks"]) == 2 * 31
    peers = "eager", "channels-last", "three primitives", "torch.compile", "dudley_fast"
    replayed = (f"{name}, graph" for name in (*peers, "dudley_fast, Triton only"))
    assert set(records["test_whole_iteration[bf16]"]["variants"]) == {*peers, *replayed}
    assert (results["environment"]["commit"], results["training"]["steps"]) == ("abc", 2)
    subprocess.run([sys.executable, "-m", "bench.publish", "toy.json"], cwd=clone, check=True)
    assert "A rehearsal" in (clone / "docs/results-toy.md").read_text()
    assert (clone / "docs/results-toy.png").exists()


def test_a_failing_missing_or_hanging_part_does_not_stop_the_rest(tmp_path):
    commands = {"fails": ("false",), "missing": ("no-such-program",), "hangs": ("sleep", 600)}
    plan = [
        Phase(2, [Part(name, command) for name, command in commands.items()]),
        Phase(60, [Part("last", ("true",))]),
    ]
    results = {"parts": {}, "benchmarks": []}
    assert not report(tmp_path / "out.json", plan, tmp_path, results, patience=1)
    parts = json.loads((tmp_path / "out.json").read_text())["parts"]
    assert [part["status"] for part in parts.values()] == [
        "failed",
        "failed",
        "timed out",
        "passed",
    ]


def test_the_time_limits_add_up_to_under_eight_minutes(tmp_path):
    assert sum(phase.seconds for phase in phases(tmp_path, False, None)) <= 8 * 60 - 20


def test_the_first_five_minutes_hold_parity_the_sanitizers_and_the_headlines(tmp_path):
    first = phases(tmp_path, False, None)[:3]
    assert sum(phase.seconds for phase in first) <= 5 * 60
    names = {part.name for phase in first for part in phase.parts}
    assert names >= {"parity", "memcheck", "racecheck", "headlines"}


def test_a_second_call_gives_all_its_time_to_what_is_left(tmp_path):
    plan = phases(tmp_path, False, None)
    left = narrowed(plan, ["other benchmarks"])
    names = [part.name for phase in left for part in phase.parts]
    assert names == ["build", "compiling other benchmarks", "other benchmarks"]
    assert sum(p.seconds for p in left) == pytest.approx(sum(p.seconds for p in plan), abs=3)


def test_a_second_call_keeps_the_first_ones_results(tmp_path):
    passed = {"status": "passed"}
    first = {"parts": {"profile": passed}, "benchmarks": [{"test": "a"}], "profile": {"step": []}}
    plan = [Phase(60, [Part("last", ("true",))])]
    assert report(tmp_path / "out.json", plan, tmp_path, copy.deepcopy(first), patience=1)
    results = json.loads((tmp_path / "out.json").read_text())
    assert list(results["parts"]) == ["profile", "last"]
    assert (results["benchmarks"], results["profile"]) == (first["benchmarks"], first["profile"])

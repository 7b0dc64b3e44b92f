"""Options and fixtures of `pytest bench/`, and the table that ends it."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from .measure import Race, environment
from .table import LEGEND, results_table
from .variants import OURS, Case, Setting

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
RECORDS = pytest.StashKey[list[dict[str, Any]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.addoption
    add("--results", type=Path, help="write the records to this JSON file, after each case")
    add("--rounds", type=int, help="interleaved rounds for each case (default: 5 to 21)")
    add("--no-compile", action="store_true", help="leave out the torch.compile peers")
    add("--rehearse", action="store_true", help="every case, at toy sizes")


@pytest.fixture(params=["tf32", "bf16"] if DEVICE.type == "cuda" else ["fp32"])
def setting(request: pytest.FixtureRequest) -> Setting:
    torch.manual_seed(0)
    if request.param == "tf32":
        torch.backends.cuda.matmul.fp32_precision = "tf32"  # convs have it by default
    return Setting(DEVICE, request.param, not request.config.getoption("--no-compile"))


@pytest.fixture
def sizes(request: pytest.FixtureRequest) -> dict[str, int]:
    return {"batch": 2} if request.config.getoption("--rehearse") else {}


@pytest.fixture
def gpu_sized(request: pytest.FixtureRequest) -> None:
    if DEVICE.type != "cuda" and not request.config.getoption("--rehearse"):
        pytest.skip("sized for a GPU")


@pytest.fixture
def on_a_cpu() -> None:
    if DEVICE.type != "cpu":
        pytest.skip("for a CPU")


def results_so_far(config: pytest.Config) -> dict[str, Any]:
    return {"environment": environment(DEVICE), "benchmarks": config.stash.get(RECORDS, [])}


@pytest.fixture
def run(
    benchmark: Any, setting: Setting, request: pytest.FixtureRequest
) -> Iterator[Callable[[Case], None]]:
    config = request.config

    def run_case(case: Case) -> None:
        race = Race(case, setting)
        # pytest-benchmark times one function, so the other variants take their turns in its setup.
        rounds = config.getoption("--rounds") or race.rounds_that_fit()
        benchmark.pedantic(lambda: race.time(OURS), setup=race.time_others, rounds=rounds)
        if not all(race.times.values()):  # under --benchmark-disable
            race.time_others()
        record = race.record()
        benchmark.extra_info.update(record, calls_a_round=race.calls[OURS])
        config.stash.setdefault(RECORDS, []).append(record)
        if path := config.getoption("--results"):
            path.write_text(json.dumps(results_so_far(config), indent=1) + "\n")

    yield run_case
    torch.cuda.empty_cache()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> Any:
    outcome = yield
    if config.stash.get(RECORDS, None):
        terminalreporter.section("throughput")
        terminalreporter.write_line(f"{results_table(results_so_far(config))}\n\n{LEGEND}")
    return outcome

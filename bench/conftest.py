"""Options and fixtures of `pytest bench/`, and the table that ends it."""

import gc
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from .environment import environment
from .publish.table import LEGEND, results_table
from .racing.race import Race
from .racing.variants import OURS, Case, Setting
from .work.paper import TOY

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
RECORDS = pytest.StashKey[list[dict[str, Any]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.addoption
    add("--results", type=Path, help="write the records to this JSON file, after each case")
    add("--resume", action="store_true", help="keep that file's records, and skip their cases")
    add("--rounds", type=int, help="interleaved rounds for each case (default: 5 to 21)")
    add("--no-compile", action="store_true", help="leave out the torch.compile peers")
    add("--rehearse", action="store_true", help="every case, at toy sizes")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    path = config.getoption("--results")
    if config.getoption("--resume") and path and path.exists():
        config.stash[RECORDS] = json.loads(path.read_text())["benchmarks"]
        done = {record["test"] for record in config.stash[RECORDS]}
        for item in items:
            if item.name in done:
                item.add_marker(pytest.mark.skip("already in the results file"))


# For the session, so that all cases have one precision before any has the second.
@pytest.fixture(scope="session", params=["tf32", "bf16"] if DEVICE.type == "cuda" else ["fp32"])
def precision(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def setting(precision: str, request: pytest.FixtureRequest) -> Setting:
    torch.manual_seed(0)
    if precision == "tf32":
        torch.backends.cuda.matmul.fp32_precision = "tf32"  # convs have it by default
    toy = request.config.getoption("--rehearse")
    return Setting(DEVICE, precision, not request.config.getoption("--no-compile"), toy)


@pytest.fixture
def sizes(setting: Setting) -> dict[str, int]:
    return TOY if setting.toy else {}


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
        if benchmark.disabled:  # it only compiles and checks
            return
        record = {"test": request.node.name, **race.record()}
        benchmark.extra_info.update(record, calls_a_round=race.calls[OURS])
        config.stash.setdefault(RECORDS, []).append(record)
        if path := config.getoption("--results"):
            draft = path.with_suffix(".draft")  # a time limit may end this process at any point
            draft.write_text(json.dumps(results_so_far(config), indent=1) + "\n")
            draft.replace(path)

    gc.freeze()  # each graph's capture goes through all other objects, which takes a second
    yield run_case
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> Any:
    outcome = yield
    # The report keeps the end of the output, where this table would hide any failure.
    if config.stash.get(RECORDS, None) and not config.getoption("--benchmark-quiet"):
        terminalreporter.section("throughput")
        terminalreporter.write_line(f"{results_table(results_so_far(config))}\n\n{LEGEND}")
    return outcome

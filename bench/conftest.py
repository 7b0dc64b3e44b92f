"""Options and fixtures of `pytest bench/`, and the tables that end it."""

import dataclasses
import gc
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from .environment import environment
from .publish.table import SECTIONS, results_tables
from .racing.race import Race
from .racing.variants import OURS, Case, Setting
from .work.paper import TOY

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
PRECISIONS = ["tf32", "bf16"] if DEVICE.type == "cuda" else ["fp32"]
RESULTS = pytest.StashKey[dict[str, Any]]()
# Each library reads its own at its first op. Our kernels follow torch's.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

Keep = Callable[[str, dict[str, Any]], None]


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.addoption
    add("--results", type=Path, help="write the records to this JSON file, after each case")
    add("--resume", action="store_true", help="keep that file's records, and skip their cases")
    add("--rounds", type=int, help="interleaved rounds for each case (default: 5 to 21)")
    add("--no-compile", action="store_true", help="leave out the torch.compile peers")
    add("--rehearse", action="store_true", help="every case, at toy sizes")
    add("--cpu-time", action="store_true", help="one thread and its CPU time, for a busy machine")
    add("--avx2", action="store_true", help="hold PyTorch and our kernels to AVX2")
    add("--sweep", type=int, metavar="N", help="time N drawn layers, and nothing else")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--only", type=lambda text: text.split(","), default=[], help="the sweep's filters")
    add("--worst", type=int, default=10, metavar="N", help="list the N worst drawn layers")


def pytest_configure(config: pytest.Config) -> None:
    option = config.getoption
    if option("--sweep") is not None and option("--sweep") < 1:
        raise pytest.UsageError("--sweep takes a number of layers, of at least 1")
    if not option("--sweep") and (option("--seed") or option("--only")):
        raise pytest.UsageError("--seed and --only need --sweep=N")
    if option("--avx2"):
        os.environ.update(AVX2)
        if (capability := torch.backends.cpu.get_cpu_capability()) != "AVX2":
            raise pytest.UsageError(f"--avx2: torch has already chosen {capability}")
    if option("--cpu-time"):
        if DEVICE.type != "cpu":
            raise pytest.UsageError("--cpu-time would miss the GPU's work")
        torch.set_num_threads(1)
    path = option("--results")
    stored = json.loads(path.read_text()) if option("--resume") and path and path.exists() else {}
    manner = {"cpu_time": option("--cpu-time"), "rehearsal": option("--rehearse")}
    config.stash[RESULTS] = {
        "environment": environment(DEVICE) | manner,
        **{section: stored.get(section, []) for section in SECTIONS},
    }


def records(config: pytest.Config) -> list[dict[str, Any]]:
    return [record for section in SECTIONS for record in config.stash[RESULTS][section]]


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--sweep"):
        items[:] = [item for item in items if item.name.startswith("test_drawn_layer")]
    done = {record["test"] for record in records(config)}
    for item in items:
        if item.name in done:
            item.add_marker(pytest.mark.skip("already in the results file"))


# For the session, so that all cases have one precision before any has the second.
@pytest.fixture(scope="session", params=PRECISIONS)
def precision(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def first_setting(request: pytest.FixtureRequest) -> Setting:
    """In float32, which on a GPU is TF32."""
    option = request.config.getoption
    torch.manual_seed(0)
    if DEVICE.type == "cuda":
        torch.backends.cuda.matmul.fp32_precision = "tf32"  # convs have it by default
    clock = time.thread_time if option("--cpu-time") else time.perf_counter
    return Setting(DEVICE, PRECISIONS[0], not option("--no-compile"), option("--rehearse"), clock)


@pytest.fixture
def setting(first_setting: Setting, precision: str) -> Setting:
    return dataclasses.replace(first_setting, precision=precision)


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


@pytest.fixture
def keep(request: pytest.FixtureRequest) -> Keep:
    """Adds a record to a section of the results."""
    results = request.config.stash[RESULTS]

    def add(section: str, record: dict[str, Any]) -> None:
        results[section].append({"test": request.node.name, **record})
        if path := request.config.getoption("--results"):
            draft = path.with_suffix(".draft")  # a time limit may end this process at any point
            draft.write_text(json.dumps(results, indent=1) + "\n")
            draft.replace(path)

    return add


@pytest.fixture
def run(
    benchmark: Any, setting: Setting, keep: Keep, request: pytest.FixtureRequest
) -> Iterator[Callable[[Case], None]]:
    def run_case(case: Case) -> None:
        race = Race(case, setting)
        # pytest-benchmark times one function, so the other variants take their turns in its setup.
        rounds = request.config.getoption("--rounds") or race.rounds_in(case.seconds)
        benchmark.pedantic(lambda: race.take(OURS), setup=race.time_others, rounds=rounds)
        if benchmark.disabled:  # it only compiles and checks
            return
        record = race.record()
        benchmark.extra_info.update(record, calls_a_round=race.calls[OURS])
        keep("benchmarks", record)

    gc.freeze()  # each graph's capture goes through all other objects, which takes a second
    yield run_case
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> Any:
    outcome = yield
    # The report keeps the end of the output, where these tables would hide any failure.
    if records(config) and not config.getoption("--benchmark-quiet"):
        terminalreporter.section("throughput")
        tables = results_tables(config.stash[RESULTS], config.getoption("--worst"))
        terminalreporter.write_line(tables)
    return outcome

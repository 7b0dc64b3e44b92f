"""The figures in the docs are those of the results files."""

import json
from pathlib import Path

import pytest

from bench import floors
from bench.publish.blocks import END, PAPER, START, headlines, pages_with_blocks, with_block
from bench.publish.page import page
from bench.racing.variants import ON_ATEN, OURS

ROOT = Path(__file__).parents[1]
RESULTS = {path.stem: json.loads(path.read_text()) for path in ROOT.glob("bench/results/*.json")}


def test_the_page_of_floors_is_current():
    assert (ROOT / "docs/floors.md").read_text() == floors.page()


@pytest.mark.parametrize("name", sorted(name for name in RESULTS if "benchmarks" in RESULTS[name]))
def test_each_results_page_is_current(name):
    assert (ROOT / f"docs/results-{name}.md").read_text() == page(RESULTS[name], name)


def test_the_readme_and_the_page_of_codebases_are_current():
    pages = pages_with_blocks(ROOT)
    assert ROOT / "README.md" in pages
    for path, text in pages.items():
        assert path.read_text() == text, "run `python -m bench.publish`"


def made_up_results():
    def seconds(ours):
        return {"eager": 12, "channels-last": 8, OURS: ours, ON_ATEN: 16}

    variants = {name: {"seconds": value} for name, value in seconds(4).items()}
    return {
        "environment": {"hardware": "a CPU", "versions": {"torch": "2"}},
        "benchmarks": [{"test": test, "variants": variants} for test in PAPER],
        "layers": [{"seconds": seconds(ours)} for ours in (1, 16)],
    }


def test_a_headline_has_the_mean_and_the_worst_against_each_peer():
    codebases = {"models": [{"seconds": {"eager": eager, OURS: 2}} for eager in (1, 16)]}
    lines = headlines(made_up_results(), codebases).splitlines()[2:6]
    step, _, layers, public = ([cell.strip() for cell in line.split("|")[2:5]] for line in lines)
    assert step == ["3.00x", "2.00x", "0.50x"]
    assert layers == ["3.00x; worst 0.75x", "2.00x; worst 0.50x", "0.50x; worst 0.50x"]
    assert public == ["2.00x; worst 0.50x", "", ""]


@pytest.mark.parametrize("setting", [{"rehearsal": True}, {"backend": "aten"}])
def test_other_runs_give_no_headlines(setting):
    results = made_up_results()
    results["environment"] |= setting
    with pytest.raises(ValueError, match="whole, plain"):
        headlines(results, None)


def test_only_the_text_between_the_markers_is_replaced(tmp_path):
    (path := tmp_path / "page.md").write_text(f"before\n{START}\nold\n{END}\nafter\n")
    assert with_block(path, r"\1") == f"before\n{START}\n\n\\1\n\n{END}\nafter\n"
    path.write_text("before\nafter\n")
    with pytest.raises(ValueError, match="must have the lines"):
        with_block(path, "new")

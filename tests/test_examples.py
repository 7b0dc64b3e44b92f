"""Each example runs for a few steps, on the fused ops."""

import difflib
import math
import re
import runpy
from pathlib import Path

import pytest

from dudley_fast.capture import graph

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", "--steps", "3"])

    def run(name):
        runpy.run_path(f"{EXAMPLES}/{name}.py")
        return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    return run


@pytest.mark.parametrize(
    "name", ["relativistic", "wgan_gp", "lazy_r1", "audio", "lightning_module"]
)
def test_an_example_trains(name, run_example, monkeypatch):
    if name == "lightning_module":
        pytest.importorskip("lightning")
    closed_forms, call = [], graph.Program.__call__

    def noted(program, *inputs):
        closed_forms.append(program.finding.closed_form)
        return call(program, *inputs)

    monkeypatch.setattr(graph.Program, "__call__", noted)
    losses = run_example(name)
    assert len(set(losses)) == 3
    assert all(map(math.isfinite, losses))
    assert closed_forms
    assert any(closed_forms) == (name != "audio")


def test_wgan_gp_survives_an_input_gradient_of_zero(run_example, monkeypatch):
    def zeroed(head):
        for parameter in head.parameters():
            parameter.detach().zero_()

    monkeypatch.setattr("torch.nn.Linear.reset_parameters", zeroed)
    losses = run_example("wgan_gp")
    assert losses[0] == pytest.approx(10)
    assert all(map(math.isfinite, losses))


def test_the_dcgan_changes_two_lines_and_keeps_its_losses(run_example):
    before, after = run_example("dcgan_before"), run_example("dcgan_after")
    assert len(after) == 3
    assert after == pytest.approx(before, rel=0.01)
    texts = [
        (EXAMPLES / f"dcgan_{when}.py").read_text().splitlines() for when in ("before", "after")
    ]
    added = [line[2:].strip() for line in difflib.ndiff(*texts) if line.startswith("+ ")]
    assert list(filter(None, added)) == [
        "import dudley_fast as df",
        "critic = df.accelerate(Discriminator().to(DEVICE))",
        "scores, r1 = df.scores_and_r1(critic, real)",
    ]

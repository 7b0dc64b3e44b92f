"""What the first release wrote still opens, and goes on as it would have there."""

import io
import json
import lzma
import zipfile
from pathlib import Path

import pytest
import torch

import dudley_fast as df

from .support.command import cli
from .support.files import USERS_FILES, write
from .support.stored import MODELS, STORED, critic_step, new_parts, trained_weights

CLOSE = {"rtol": 1e-5, "atol": 2e-5}  # a step of Adam moves a weight by 1e-3


@pytest.fixture(scope="module")
def stored():
    data = lzma.decompress((STORED / "models.pt.xz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_critic_loss_and_optimiser_take_the_same_next_step(name, stored):
    images, models = stored
    critic, *others = torch.load(io.BytesIO(models[name]["pickled"]), weights_only=False)
    torch.testing.assert_close(critic_step(critic, *others, images), models[name]["next"], **CLOSE)
    assert df.explain(critic, images[0]).closed_form == (name != "layers")  # accelerated or not
    torch.save(critic, io.BytesIO())


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize("name", MODELS)
def test_state_dicts_load_strictly_and_take_the_same_next_step(name, stored):
    (images, models), parts = stored, new_parts(name)
    for part, state in zip(parts, models[name]["states"], strict=True):
        part.load_state_dict(state)
        assert list(part.state_dict()) == list(state)
    torch.testing.assert_close(critic_step(*parts, images), models[name]["next"], **CLOSE)


@pytest.fixture
def old_run(data):
    with zipfile.ZipFile(STORED / "run.zip") as archive:
        archive.extractall()
    return Path("run")


def test_a_run_resumes(old_run, data):
    assert cli("train", data, "--out", old_run, "--steps", 3, "--resume") == 0
    expected = json.loads(Path("step-3.json").read_text())
    torch.testing.assert_close(trained_weights(old_run), expected, **CLOSE)
    assert {path.name for path in old_run.glob("samples-*")} == {
        f"samples-00000{step}.png" for step in (1, 2, 3)
    }


def test_a_run_gets_the_scores_that_it_had(old_run, data, monkeypatch):
    monkeypatch.setattr("dudley_fast.train.evaluate.PARZEN_SAMPLES", 16_000)
    assert cli("eval", old_run, data) == 0
    rows = list(map(json.loads, (old_run / "scores.jsonl").read_text().splitlines()))
    old, new = ({row["score"]: row["value"] for row in r} for r in (rows[: len(rows) // 2], rows))
    for name in ("parzen", "dudley_distance", "lipschitz_upper"):
        assert new[name] == pytest.approx(old[name], rel=1e-3)
    assert cli("sample", old_run) == 0


def test_overwriting_a_run_deletes_its_files_and_no_others(old_run, data):
    (events,) = old_run.glob("events.*")
    write(old_run, USERS_FILES)
    assert cli("train", data, "--out", old_run, "--steps=1", "--set=width=1", "--overwrite") == 0
    assert {name: (old_run / name).read_bytes() for name in USERS_FILES} == USERS_FILES
    for gone in (events.name, "samples-000002.png", "scores.jsonl"):
        assert not (old_run / gone).exists()

"""The `dudley-fast` command."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from dudley_fast.backends.aten import AtenBackend
from dudley_fast.cli import main
from dudley_fast.metrics import parzen_score
from dudley_fast.train import run as run_module
from dudley_fast.train.data import load_images

from .test_data import IMAGES, TRAIN, idx, write


def cli(*words):
    return main([str(word) for word in words])


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(run_module, "BATCH_SIZE", 4)
    monkeypatch.setattr(run_module, "PARZEN_SAMPLES", 70)
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "digits", {TRAIN: idx(IMAGES), "t10k-images-idx3-ubyte": idx(IMAGES)})


@pytest.fixture
def run(data, tmp_path):
    assert cli("train", data, "--steps", 2, "--seed", 3, "--device", "cpu") == 0
    return tmp_path / "runs" / "digits"


def test_train_leaves_a_checkpoint_pictures_and_a_score(capsys, run):
    names = {"checkpoint.pt", "real.png", "samples-000002.png", "summary.json"}
    assert {path.name for path in run.iterdir()} == names
    assert np.isfinite(json.loads((run / "summary.json").read_text())["parzen_score"])
    printed = capsys.readouterr()
    assert "Parzen score" in printed.out
    assert "images/s" in printed.err


def test_checkpoint_format_1_has_its_documented_contents(run):
    state = torch.load(run / "checkpoint.pt", weights_only=True)
    assert [state.pop(key) for key in ("format", "step", "seed", "frame")] == [1, 2, 3, [1, 6, 7]]
    assert set(state) == {
        *("fingerprint", "cpu_random", "cuda_random", "objective", "generator", "critic"),
        *("generator_optimiser", "critic_optimiser"),
    }
    assert list(state["critic"]) == [
        *(f"{index}.{name}" for index in range(4) for name in ("bias", "weight_g", "weight_v")),
        *(f"{index}.{name}" for index in (5, 7) for name in ("weight", "bias")),
    ]
    convs = [key for key, value in state["generator"].items() if value.ndim == 4]
    assert convs == ["2.weight", "5.weight", "8.weight", "11.weight"]


def test_resuming_is_exact(run, data):
    assert cli("train", data, "--steps", 4, "--resume", "--device", "cpu") == 0
    assert cli("train", data, "--steps", 4, "--seed", 3, "--out", "whole", "--device", "cpu") == 0
    resumed, whole = (torch.load(f"{folder}/checkpoint.pt") for folder in (run, "whole"))
    for part in ("generator", "critic", "objective"):
        torch.testing.assert_close(resumed[part], whole[part], rtol=0, atol=0)


def test_samples_come_at_the_datas_size_and_follow_the_seed(run):
    for name, count, seed in (
        ("a.npz", 70, 1),
        ("new/b.NPZ", 3, 1),
        ("c.npz", 3, 2),
        ("d.png", 5, 1),
    ):
        assert cli("sample", run, "--count", count, "--seed", seed, "--out", name) == 0
    a, b, c = (np.load(name)["images"] for name in ("a.npz", "new/b.NPZ", "c.npz"))
    assert (a.shape, a.dtype) == ((70, 6, 7, 1), np.uint8)
    assert np.array_equal(a[:3], b)
    assert not np.array_equal(b, c)
    grid = np.asarray(Image.open("d.png"))
    assert grid.shape == (2 * 8, 3 * 9)
    assert np.array_equal(grid[9:15, 1:8], a[3, ..., 0])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train digits", "holds a run already"),
        ("train nowhere", "nowhere does not exist"),
        ("train digits --resume --out new", "not a run"),
        ("train digits --resume --steps 1", "has taken 2 already"),
        ("train digits --resume --seed 4", "started with 3"),
        ("train other --resume --out runs/digits", "other images"),
        ("train digits --out runs/digits/real.png", "must be a folder"),
        ("sample digits", "not a run"),
        ("sample runs/digits/real.png", "damaged"),
        ("sample runs/digits --out a.jpg", ".png or .npz"),
        ("sample runs/digits --count 999999999", "past the limit"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(words, message, run, tmp_path, capsys):
    write(tmp_path / "other", {TRAIN: idx(IMAGES + 1)})
    before = (run / "checkpoint.pt").read_bytes()
    capsys.readouterr()
    assert cli(*words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (run / "checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize("fault", ["diverged", "No space left"])
def test_a_failing_run_keeps_its_last_checkpoint(fault, run, data, monkeypatch, capsys):
    def full_disk(*args):
        raise OSError("No space left on device")

    if fault == "diverged":
        monkeypatch.setattr(AtenBackend, "tangent_seed", lambda self, x, *rest: x * torch.nan)
    else:
        monkeypatch.setattr("os.fsync", full_disk)
    assert cli("train", data, "--steps", 3, "--resume", "--device", "cpu") == 1
    assert fault in capsys.readouterr().err
    assert torch.load(run / "checkpoint.pt")["step"] == 2


def test_doctor_explains_each_back_end_and_notices_a_wrong_one(capsys, monkeypatch):
    assert cli("doctor") == 0
    report = capsys.readouterr().out
    assert f"torch {torch.__version__}" in report
    assert "aten    works" in report
    assert "native  works" in report
    monkeypatch.setattr("dudley_fast.doctor.NAMES", ["aten"])
    monkeypatch.setattr(AtenBackend, "tangent_seed", lambda self, x, *rest: x)
    assert cli("doctor") == 1
    assert "WRONG" in capsys.readouterr().out


def test_real_digits_have_their_known_parzen_score(mnist):
    train, test = load_images(mnist)
    score = parzen_score(train[:16_000] / 255, train[-1000:] / 255, test[::5] / 255)
    assert score.nats == pytest.approx(261, abs=4)


@pytest.mark.end_to_end
def test_the_default_recipe_learns_mnist(mnist, tmp_path):
    assert cli("train", mnist, "--steps", 1000, "--out", tmp_path) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["parzen_score"] >= 130

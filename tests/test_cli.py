"""The `dudley-fast` command."""

import errno
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dudley_fast.backends.aten.backend import AtenBackend
from dudley_fast.backends.cpu.backend import CpuBackend

from .support.command import assert_same_run, cli
from .support.files import COLOUR, GREY, TRAIN, idx, pictures, write


def test_train_leaves_a_checkpoint_pictures_and_a_score(capsys, run):
    names = {"checkpoint.pt", "real.png", "samples-000002.png", "summary.json"}
    assert {path.name for path in run.iterdir()} >= names | {"curves.png", "metrics.jsonl"}
    logged = {}
    for line in (run / "metrics.jsonl").read_text().splitlines():
        logged |= json.loads(line)
    board = EventAccumulator(str(run)).Reload()
    for name in ("gap", "r1", "variance", "multiplier", "critic_grad_norm", "lipschitz_upper"):
        assert board.Scalars(name)[-1].value == pytest.approx(logged[name], rel=1e-5)
    assert np.isfinite(json.loads((run / "summary.json").read_text())["parzen_score"])
    printed = capsys.readouterr()
    assert "Parzen score" in printed.out
    assert "images/s" in printed.err


def test_checkpoint_format_1_has_its_documented_contents(run):
    state = torch.load(run / "checkpoint.pt", weights_only=True)
    assert [state.pop(key) for key in ("format", "step", "seed", "frame")] == [1, 2, 3, [1, 6, 7]]
    assert set(state) == {
        *("recipe", "size", "images", "fingerprint", "random", "objective", "generator", "critic"),
        *("generator_optimiser", "critic_optimiser", "average"),
    }
    assert list(state["critic"]) == [
        *(f"{index}.{name}" for index in range(4) for name in ("bias", "weight_g", "weight_v")),
        *(f"{index}.{name}" for index in (5, 7) for name in ("weight", "bias")),
    ]
    convs = [key for key, value in state["generator"].items() if value.ndim == 4]
    assert convs == ["2.weight", "5.weight", "8.weight", "11.weight"]


@pytest.mark.parametrize(
    "options",
    [
        "--set average=0",
        "--recipe default",
        "--recipe wgan-gp --set critic_steps=2",
        "--recipe gan",
        "--recipe 10r1-1dv --set mapper_depth=1",
    ],
)
def test_resuming_is_exact(options, data, monkeypatch):
    monkeypatch.setattr("dudley_fast.train.records.MEASURED_SAMPLES", 4)
    options = *options.split(), "--set", "batch_size=4", "--set", "width=2", "--seed", 3
    assert cli("train", data, "--out", "parts", "--steps", 2, *options) == 0
    assert cli("train", data, "--out", "parts", "--steps", 4, "--resume") == 0
    assert cli("train", data, "--out", "whole", "--steps", 4, *options) == 0
    assert_same_run("parts", "whole")


def test_a_run_without_an_average_resumes_so_under_the_default_recipe(data, capsys):
    options = "--recipe=default", "--set=batch_size=4", "--set=width=1"
    assert cli("train", data, "--out=r", "--steps=1", *options, "--set=average=0") == 0
    assert cli("train", data, "--out=r", "--steps=2", *options, "--resume") == 0
    assert "goes on without one" in capsys.readouterr().out
    state = torch.load("r/checkpoint.pt")
    assert (state["step"], state["recipe"]["average"], "average" in state) == (2, 0, False)
    assert cli("train", data, "--out=r", "--steps=3", "--resume", "--set=average=0.5") == 1


def test_a_folder_of_fewer_pictures_than_a_batch_and_overwriting(data, tmp_path):
    folder = write(tmp_path / "few", pictures(COLOUR[:2]))
    for steps, more in ((2, []), (1, ["--overwrite"])):
        assert cli("train", folder, "--out", "r", "--steps", steps, "--set", "width=2", *more) == 0
        (tmp_path / "r/mine.txt").touch()
    assert [path.name for path in sorted(tmp_path.glob("r/s*"))] == [
        "samples-000001.png",
        "summary.json",
    ]
    assert cli("sample", "r", "--out", "a.npz") == 0
    assert np.load("a.npz")["images"].shape == (64, 6, 7, 3)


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
        ("train digits --resume --set lr=0.5", "lr is 0.5, but the run was started with 0.001"),
        ("train digits --overwrite --set rate=1", "no such setting"),
        ("train digits --overwrite --set beta1=1", "beta1 must be at least 0 and below 1"),
        ("train digits --overwrite --set bound=sigmoid", "one of linear, tanh, softplus, none"),
        ("train digits --overwrite --set mapper_depth=2", "a setting of model=stylegan2"),
        ("train nowhere --overwrite --out runs/digits", "nowhere does not exist"),
        ("train digits --overwrite --set lr=1e300", "lr must be at least 0 and below 1e+30"),
        ("train digits --out digits", "holds some of the training data"),
        ("train . --out other", "holds some of the training data"),
        ("eval runs/digits", "not trained on the drawn shapes"),
        ("eval runs/digits narrow", "the data's are (1, 6, 5)"),
        ("eval runs/digits digits --inception nowhere.pth", "nowhere.pth is not a file"),
        ("sample digits", "not a run"),
        ("sample runs/digits/real.png", "damaged"),
        ("sample runs/digits --out a.jpg", ".png or .npz"),
        ("sample runs/digits --count 999999999", "past the limit"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(words, message, run, tmp_path, capsys):
    write(tmp_path / "other", {TRAIN: idx(GREY + 1)})
    write(tmp_path / "narrow", {TRAIN: idx(GREY[..., :5])})
    before = (run / "checkpoint.pt").read_bytes()
    capsys.readouterr()
    assert cli(*words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (run / "checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize("fault", ["diverged", "No space left", "left on device. The last good"])
def test_a_failing_run_keeps_its_last_checkpoint(fault, run, data, monkeypatch, capsys):
    def full_disk(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "diverged":
        monkeypatch.setattr(CpuBackend, "tangent_seed", lambda self, x, *rest: x * torch.nan)
    else:
        writer = "os.fsync" if fault == "No space left" else "dudley_fast.train.board.Board.append"
        monkeypatch.setattr(writer, full_disk)
    assert cli("train", data, "--steps", 3, "--resume") == 1
    assert fault in capsys.readouterr().err
    assert torch.load(run / "checkpoint.pt")["step"] == 2


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: torch.empty(2**55),
        lambda: np.empty(2**55),
        mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")),
    ],
)
def test_running_out_of_memory_gets_advice_and_keeps_the_old_run(exhaust, run, monkeypatch, capsys):
    before = {path: path.read_bytes() for path in run.iterdir()}
    monkeypatch.setattr("dudley_fast.train.Trainer.step", lambda *_: exhaust())
    assert cli("train", "digits", "--overwrite", "--set", "width=1") == 1
    assert "out of memory; free some, or choose a smaller batch_size" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_resuming_loads_the_checkpoint_once(run, data):
    with mock.patch("torch.load", wraps=torch.load) as load:
        assert cli("train", data, "--steps", 3, "--resume") == 0
    assert load.call_count == 1


def test_help_and_doctor_load_none_of_the_trainers_dependencies():
    program = (
        "import sys; from dudley_fast import cli, doctor; doctor.NAMES = ['aten']; "
        "cli.parser().format_help(); assert cli.main(['doctor']) == 0; print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "dudley_fast.doctor" in loaded
    assert not loaded & {"PIL", "matplotlib", "tensorboard", "dudley_fast.train.loop"}
    assert not loaded & {"lmdb", "pyarrow", "torch_fidelity", "transformers"}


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


@pytest.mark.end_to_end
def test_the_default_recipe_learns_mnist(mnist, tmp_path):
    assert cli("train", mnist, "--steps", 1000, "--out", tmp_path) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["parzen_score"] >= 155

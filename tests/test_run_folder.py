"""A run deletes and replaces only what a run wrote."""

from pathlib import Path

import pytest
import torch

from dudley_fast.train import records

from .support.command import cli
from .support.files import GREY, USERS_FILES, pictures, saved, write


@pytest.fixture(autouse=True)
def _quick_curves(monkeypatch):
    monkeypatch.setattr(records, "draw_curves", lambda rows, weights, path: path.write_text("ours"))


def train(out, steps, *more, data="digits"):
    small = "--set=width=1", "--set=batch_size=2"
    return cli("train", data, "--out", out, "--steps", steps, *small, *more)


def contents(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    "files",
    [
        {"checkpoint.pt": b"mine"},
        {"checkpoint.pt": saved(lambda file: torch.save({"format": 1, "step": 9}, file))},
        {"metrics.jsonl": b'{"step": 1, "loss": 0.5}\n'},
        {"summary.json": b'{"steps": 9}'},
        {"real.png": b"mine"},
        {"curves.png": b"mine"},
        {"samples-000001.png": b"mine"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_anothers_file_with_a_runs_name_is_never_written_over(files, data, capsys):
    write(Path("mine"), files)
    for flags in ([], ["--overwrite"]):
        assert train("mine", 1, *flags) == 1
        message = capsys.readouterr().err
        assert f"holds {next(iter(files))}, which" in message
        assert "--overwrite" not in message
    assert contents("mine") == files


def test_overwriting_deletes_all_of_the_run_and_nothing_else(data):
    mine = USERS_FILES | {"scores.jsonl": b'{"step": 1, "score": 5}\n'}
    write(Path("run"), mine)
    assert train("run", 3, "--save-every=2") == 0
    first = contents("run")
    assert train("run", 1, "--overwrite") == 0
    second = contents("run")
    assert mine.items() <= second.items()
    events, *gone = sorted(first.keys() - second.keys())
    assert events.startswith("events.")
    assert gone == ["samples-000002.png", "samples-000003.png"]


def test_a_grid_that_the_user_saved_for_a_logged_step_stays(data):
    assert train("run", 11) == 0
    assert cli("sample", "run", "--out", "run/samples-000010.png") == 0
    assert train("run", 10, "--overwrite") == 1
    assert train("run", 1, "--overwrite") == 0
    assert sorted(name for name in contents("run") if "samples" in name) == [
        "samples-000001.png",
        "samples-000010.png",
    ]


def test_resuming_from_an_earlier_checkpoint_and_after_a_torn_line(data):
    assert train("run", 1) == 0
    earlier = contents("run")["checkpoint.pt"]
    assert train("run", 3, "--resume") == 0
    torn = contents("run")["metrics.jsonl"] + b'\0\0\xff\n{"step": 4, "lo'
    write(Path("run"), {"checkpoint.pt": earlier, "metrics.jsonl": torn})
    for steps in (2, 3):
        assert train("run", steps, "--resume") == 0
    assert [row["step"] for row in records.read_metrics(Path("run")) if "loss" in row] == [1, 2, 3]


def test_resuming_when_the_only_line_is_torn(data):
    assert train("run", 1) == 0
    write(Path("run"), {"metrics.jsonl": b'{"step": 1, "lo'})
    assert train("run", 2, "--resume") == 0


@pytest.mark.parametrize(("images", "out"), [("a", "a/runs/first"), ("a/b", "a")])
def test_a_run_within_its_data_or_around_it_resumes(images, out, data):
    write(Path(images), pictures(GREY))
    assert train(out, 1, data=images) == 0
    assert cli("sample", out, "--out", f"{out}/mine.npz") == 0
    assert train(out, 2, "--resume", data=images) == 0
    assert train(out, 1, "--overwrite", data=images) == 0

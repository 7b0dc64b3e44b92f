"""Drawn layers against the best PyTorch: a small fixed draw, or with `--sweep` any other."""

import dataclasses

import pytest
import torch

from .racing.race import Race
from .racing.variants import ON_ATEN, OURS, on_backend
from .sweep.trials import DROP_IN, draw_trials
from .sweep.work import case_of


def pytest_generate_tests(metafunc):
    option, draw = metafunc.config.getoption, DROP_IN
    if option("--sweep"):
        draw = {"count": option("--sweep"), "seed": option("--seed"), "words": option("--only")}
    try:
        trials = draw_trials(**draw)
    except ValueError as error:
        pytest.exit(f"--only: {error}", pytest.ExitCode.USAGE_ERROR)
    metafunc.parametrize("trial", trials, ids=lambda trial: trial.name)
    metafunc.parametrize("seed", [draw["seed"]], ids="seed{}".format)


def test_drawn_layer(trial, seed, first_setting, keep, request):
    setting, option = first_setting, request.config.getoption
    if not option("--sweep"):
        request.getfixturevalue("on_a_cpu")
    if trial.precision == "bf16":
        setting = dataclasses.replace(setting, precision="bf16")
    torch.manual_seed(seed)
    case = case_of(trial, setting)
    if not option("--sweep"):
        case.variants[ON_ATEN] = lambda: on_backend("aten", case.variants[OURS]())
    race = Race(case, setting)
    race.run(option("--rounds") or race.rounds_in(case.seconds))
    described = {"seed": seed, "number": trial.number, "layer": case.name, "tags": trial.tags}
    keep("layers", described | {"seconds": race.medians()})

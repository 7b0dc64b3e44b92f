"""Each case checks its variants against eager PyTorch, and then times them."""

import pytest

from . import cases, other_critics
from .families import FAMILIES

HEADLINE_FAMILIES = "R3GAN", "HiFi-GAN multi-period"


@pytest.mark.headline
def test_whole_iteration(run, setting, sizes):
    run(cases.iteration(setting, **sizes))


@pytest.mark.headline
@pytest.mark.parametrize("with_r1", [True, False], ids=["r1", "plain"])
def test_critic_step(with_r1, run, setting, sizes):
    run(cases.critic_step(setting, with_r1, **sizes))


@pytest.mark.parametrize(
    "with_r1", [pytest.param(True, marks=pytest.mark.headline), False], ids=["r1", "plain"]
)
def test_large_critic_step(with_r1, gpu_sized, run, setting, sizes):
    run(cases.critic_step(setting, with_r1, **(sizes or cases.LARGE)))


def test_head(run, setting):
    run(cases.head(setting))


@pytest.mark.headline
def test_layer(run, setting):
    run(cases.layer("Dudley 64-128", setting))


@pytest.mark.headline
@pytest.mark.parametrize("name", list(cases.LAYERS)[1:])
def test_other_critics_layer(name, gpu_sized, run, setting):
    run(cases.layer(name, setting))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.headline] * (name in HEADLINE_FAMILIES))
        for name in reversed(FAMILIES)
        if "no deviation" not in name
    ],
)
def test_family(name, run, setting):
    run(other_critics.family_step(name, setting))


def test_exact_lazy_and_finite_difference_r1(run, setting):
    run(other_critics.r1_methods(setting))


def test_threads_and_batch_size(on_a_cpu, run, setting, sizes):
    run(cases.scaling(setting, **sizes))


def test_loading_and_certifying(on_a_cpu, run, setting, tmp_path, monkeypatch):
    monkeypatch.setenv("DUDLEY_FAST_CACHE", str(tmp_path))
    run(cases.chores(setting, tmp_path, 2 if setting.toy else 64))

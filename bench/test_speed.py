"""Each case checks its variants against eager PyTorch, and then times them."""

import pytest

from .families import FAMILIES
from .work import critics, generators, paper, variance

HEADLINE_FAMILIES = "R3GAN", "HiFi-GAN multi-period"


@pytest.mark.headline
def test_whole_iteration(run, setting, sizes):
    run(paper.iteration(setting, **sizes))


@pytest.mark.headline
@pytest.mark.parametrize("with_r1", [True, False], ids=["r1", "plain"])
def test_critic_step(with_r1, run, setting, sizes):
    run(paper.critic_step(setting, with_r1, **sizes))


@pytest.mark.parametrize(
    "with_r1", [pytest.param(True, marks=pytest.mark.headline), False], ids=["r1", "plain"]
)
def test_large_critic_step(with_r1, gpu_sized, run, setting, sizes):
    run(paper.critic_step(setting, with_r1, **(sizes or paper.LARGE)))


def test_head(run, setting):
    run(paper.head(setting))


@pytest.mark.headline
def test_layer(run, setting):
    run(paper.layer("Dudley 64-128", setting))


@pytest.mark.headline
@pytest.mark.parametrize("name", list(paper.LAYERS)[1:])
def test_other_critics_layer(name, gpu_sized, run, setting):
    run(paper.layer(name, setting))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.headline] * (name in HEADLINE_FAMILIES))
        for name in reversed(FAMILIES)
        if "no deviation" not in name
    ],
)
def test_family(name, run, setting):
    run(critics.family_step(name, setting))


@pytest.mark.parametrize("name", generators.GENERATORS)
def test_generator(name, run, setting):
    run(generators.generator_step(name, setting))


def test_the_variance_papers_iteration(run, setting):
    run(variance.iteration(setting))


def test_exact_lazy_and_finite_difference_r1(run, setting):
    run(critics.r1_methods(setting))


def test_threads_and_batch_size(on_a_cpu, run, setting, sizes):
    run(paper.scaling(setting, **sizes))


def test_loading_and_certifying(on_a_cpu, run, setting, tmp_path, monkeypatch):
    monkeypatch.setenv("DUDLEY_FAST_CACHE", str(tmp_path))
    run(paper.chores(setting, tmp_path, 2 if setting.toy else 64))

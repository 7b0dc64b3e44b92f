"""Each recipe's step against the same method in plain PyTorch, and `fit` on users' own parts."""

import copy
import gc
import json
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

import dudley_fast as df
from dudley_fast.train import RECIPES, Recipe, RunError, Trainer, fit, pace, records
from dudley_fast.train.data import Frame
from dudley_fast.train.randomness import seed_all
from dudley_fast.train.recipes import overridden
from dudley_fast.train.saved_run import networks

from .support import cases, plain
from .support.command import assert_same_run


def plain_iteration(recipe, generator, critic, images):
    def adam(model):
        betas = float(recipe.beta1), recipe.beta2
        return torch.optim.Adam(
            model.parameters(), recipe.lr, betas, weight_decay=recipe.weight_decay
        )

    optimiser, multiplier = adam(critic), 1
    settings = {name: getattr(recipe, name) for name in ("bound", "norm", "dv_weight", "r1_weight")}
    *noises, last_noise = torch.randn(recipe.critic_steps + 1, 4, 5, dtype=torch.float64)
    for real, noise in zip(images.split(4), noises, strict=True):
        fake = generator(noise).detach()
        (scores, r1), fake_scores = plain.scores_and_r1(critic, real), critic(fake)
        loss, _, penalty, _, _ = plain.head(
            scores, fake_scores, r1, multiplier=multiplier, **settings
        )
        if recipe.loss == "logistic":
            loss = -scores.sigmoid().log().mean() - (1 - fake_scores.sigmoid()).log().mean()
        if recipe.gp_weight:
            between = real + torch.rand(4, 1, 1, 1, dtype=torch.float64) * (fake - real)
            loss = loss + 10 * (plain.scores_and_r1(critic, between)[1].sqrt() - 1).square().mean()
        optimiser.zero_grad()
        loss.backward()
        size = torch.cat([p.grad.flatten() for p in critic.parameters()]).norm()
        for parameter in critic.parameters():
            parameter.grad.clamp_(-(limit := recipe.grad_clip or torch.inf), limit)
            parameter.grad *= min(1, (recipe.grad_norm or torch.inf) / size)
        optimiser.step()
        for parameter in critic.parameters():
            parameter.data.clamp_(-(limit := recipe.weight_clip or torch.inf), limit)
        multiplier += 0.01 * penalty.item()
    bound = "softplus" if recipe.loss == "logistic" else recipe.bound
    return loss, plain.grads(
        -plain.bounded(critic(generator(last_noise)), bound).mean(), generator.parameters()
    )


@pytest.mark.parametrize("name", [*RECIPES, "three critic steps"])
def test_a_recipes_step_is_the_method_that_it_names(name):
    recipe = RECIPES.get(name) or Recipe(critic_steps=3)
    generator, critic = cases.tiny_generator().double(), cases.tiny_critic().double()
    twins = plain.twin(generator), plain.twin(critic)
    images = 30 * torch.randn(
        4 * recipe.critic_steps, 3, 8, 8, dtype=torch.float64
    )  # so that clips bite
    torch.manual_seed(1)
    terms = Trainer(generator, critic, recipe, latent_size=5).step(images)
    torch.manual_seed(1)
    loss, generator_grads = plain_iteration(recipe, *twins, images)
    ours = [terms.loss, *(p.grad for p in (*critic.parameters(), *generator.parameters()))]
    truths = [loss, *(p.grad for p in twins[1].parameters()), *generator_grads]
    plain.assert_close(ours, truths, 1e-5)  # the logistic loss is float32's


@pytest.mark.parametrize("name", ["gan", "wgan-gp", "dudley-linear-batch-norm", "10r1-1dv"])
def test_a_recipes_own_networks_train_in_bf16(name):
    recipe = replace(RECIPES[name], width=2, precision="bf16")
    generator, critic, latent_size = networks(recipe, Frame(3, 32, 32))
    kinds = {type(module) for module in critic.modules()}
    assert (nn.BatchNorm2d in kinds, df.WNConv2d in kinds) == (recipe.batch_norm, "dudley" in name)
    terms = Trainer(generator, critic, recipe, latent_size=latent_size).step(
        torch.rand(2, 3, 32, 32)
    )
    assert terms.loss.isfinite()
    assert all(p.grad.isfinite().all() for p in (*generator.parameters(), *critic.parameters()))


def test_stylegan2_has_the_four_pass_critic_and_a_slow_mapper():
    generator, critic = (
        df.models.stylegan2_generator(128, 3, 1, 4),
        df.models.stylegan2_critic(128, 3, 1, 4),
    )
    images = generator(torch.randn(2, 512))
    assert images.shape == (2, 3, 128, 128)
    assert df.explain(critic, images).closed_form
    layers = generator.mapper[3], generator.level[0].style
    before = [(layer.weight * layer.scale).detach() for layer in layers]
    critic(images).sum().backward()
    torch.optim.Adam(generator.parameters(), 0.1, eps=1e-30).step()
    slow, usual = (
        (layer.weight * layer.scale - old).abs().max()
        for layer, old in zip(layers, before, strict=True)
    )
    assert (slow / usual).item() == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("depth", [0, 2])
def test_a_recipe_sets_the_mappers_depth(depth):
    recipe = overridden(RECIPES["10r1-1dv"], ["width=1", f"mapper_depth={depth}"])
    assert len(networks(recipe, Frame(1, 32, 32))[0].mapper) == depth


def test_a_modulated_conv_equals_one_with_a_weight_for_each_sample():
    layer = df.models.stylegan2.ModulatedConv(3, 4).double()
    x, w = torch.randn(2, 3, 5, 5).double(), torch.randn(2, 512).double()
    for k, style in enumerate(layer.style(w) + 1):
        weight = layer.conv.weight * style[:, None, None]
        y = F.conv2d(x[k], plain.normalised(weight, 1), padding=1)
        plain.assert_close([layer(x, w)[k]], [F.leaky_relu(y, 0.2) * 2**0.5], 1e-6)


def test_the_average_follows_the_generator():
    trainer = Trainer(
        cases.tiny_generator(), cases.tiny_critic(), Recipe(average=0.2), latent_size=5
    )
    expected = copy.deepcopy(trainer.generator.state_dict())
    for decay in (0.1, 2 / 11, 0.2):
        trainer.step(torch.randn(4, 3, 8, 8))
        for name in ("2.weight", "3.running_var"):
            expected[name].lerp_(trainer.generator.state_dict()[name], 1 - decay)
            torch.testing.assert_close(trainer.sampler.state_dict()[name], expected[name])


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
def test_the_default_averages_a_generator_that_deepcopy_refuses():
    generator = nn.utils.weight_norm(nn.Linear(3, 2))
    trainer, noise = Trainer(generator, nn.Linear(2, 1), latent_size=3), torch.randn(4, 3)
    before = generator(noise)
    trainer.step(torch.randn(4, 2))
    assert trainer.sampler is not generator
    expected = before.lerp(generator(noise), 0.9)
    torch.testing.assert_close(trainer.sampler(noise), expected, rtol=0, atol=2e-5)


def test_the_papers_recipes_and_their_baselines_do_not_average():
    assert [name for name, recipe in RECIPES.items() if recipe.average] == ["default"]


def test_every_setting_can_be_typed():
    for recipe in RECIPES.values():
        assert (
            overridden(Recipe(), [f"{name}={value}" for name, value in vars(recipe).items()])
            == recipe
        )


class Points(Dataset):
    """Labelled points in the plane, augmented by all three global generators."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        noise = torch.randn(2) + random.gauss() + np.random.randn()
        return torch.tensor([index / 3, 1.0]) + 0.1 * noise, "label"


def own_trainer(activation=nn.ReLU, **options):
    seed_all(0)
    generator, critic = (
        nn.Linear(3, 2),
        nn.Sequential(nn.Linear(2, 8), activation(), nn.Linear(8, 1)),
    )
    recipe = Recipe(batch_size=4, lr_decay=0.5, average=0.9)
    return Trainer(generator, critic, recipe, latent_size=3, **options)


def test_fit_resumes_exactly_on_any_networks_and_dataset(tmp_path):
    fit(own_trainer(), Points(), tmp_path / "whole", 7)
    fit(own_trainer(), Points(), tmp_path / "parts", 3)
    fit(own_trainer(), Points(), tmp_path / "parts", 7, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    rows = list(map(json.loads, (tmp_path / "parts/metrics.jsonl").read_text().splitlines()))
    assert [row["lr"] for row in rows if "lr" in row] == [1e-3 / 2, 1e-3 / 16]  # in epochs 1 and 4
    assert [row["step"] for row in rows if "lipschitz_upper" in row] == [3, 7]
    with pytest.raises(RunError, match="holds a run already"):
        fit(own_trainer(), Points(), tmp_path / "parts", 9)


def test_fit_goes_on_where_a_critic_has_no_bound(tmp_path, capsys):
    fit(own_trainer(lambda: nn.Softmax(1)), Points(), tmp_path, 2, workers=1)
    assert "No Lipschitz measures for this critic: softmax" in capsys.readouterr().out
    assert (tmp_path / "curves.png").exists()


@pytest.mark.parametrize(
    ("start_up", "seconds", "expected"),
    [
        (None, [70, 1, 3, 2], 4 * 3 / 6),  # a CPU's own
        (4, [70, 5, 4, 30, 1, 3, 2], 4 * 3 / 6),
        (4, [70, 5, 4, 30], 4 / 4),
        (4, [80], 4 / 80),
    ],
)
def test_the_rate_leaves_out_start_up_and_pictures(
    start_up, seconds, expected, tmp_path, monkeypatch, capsys
):
    spent, step = [], Trainer.step
    monkeypatch.setattr(pace, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(records.Records, "picture", lambda self: spent.append(1000))
    monkeypatch.setattr(
        Trainer, "step", lambda self, x: spent.append(seconds[self.steps]) or step(self, x)
    )
    if start_up:
        monkeypatch.setattr(Trainer, "start_up_steps", start_up)
    assert fit(own_trainer(), Points(), tmp_path, len(seconds), save_every=3) == expected
    assert records.read_metrics(tmp_path)[-1]["images_per_second"] == expected
    assert f"{expected:.0f} images/s" in capsys.readouterr().err


@pytest.mark.parametrize("graph", [True, False])
def test_a_dropped_trainer_is_freed_without_the_garbage_collector(graph, tmp_path):
    own_trainer()  # the first optimiser imports Dynamo, which keeps the callers' frames
    gc.disable()
    try:
        trainer = own_trainer(graph=graph)
        fit(trainer, Points(), tmp_path, 1)
        fit(trainer, Points(), tmp_path, 2, resume=True)
        parts = [weakref.ref(p) for p in (trainer, trainer.run_iteration, trainer.critic_optimiser)]
        del trainer
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()


def test_a_copy_of_a_trainer_trains_its_own_networks():
    trainer = own_trainer()
    trainer.step(torch.randn(4, 2))
    twin, before = copy.deepcopy(trainer), trainer.generator.weight.clone()
    twin.step(torch.randn(4, 2))
    assert torch.equal(trainer.generator.weight, before)
    assert not torch.equal(twin.generator.weight, before)

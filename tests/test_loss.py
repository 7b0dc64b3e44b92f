"""`DudleyLoss` and the functional heads, on the aten back end."""

import math

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import dudley_fast as df
from dudley_fast.backends.aten.backend import AtenBackend

from .support import cases, plain

BOUNDS = ["linear", "tanh", "softplus", None]


@pytest.mark.parametrize(("size", "channels"), [(32, 1), (64, 3), (128, 3)])
def test_the_papers_whole_step_matches_pytorch_in_float64(size, channels):
    critic = cases.shaken(df.models.dudley_critic(size, channels)).double()
    generator = df.models.dudley_generator(size, channels).double()
    real, noise = torch.randn(2, channels, size, size).double(), torch.randn(3, 100).double()
    critic_twin, generator_twin = plain.twin(critic), plain.twin(generator)
    fake, fake_twin = generator(noise), generator_twin(noise)

    objective = df.DudleyLoss()
    loss = objective.critic(critic, real, fake).loss
    truth = plain.critic_loss(critic_twin, real, fake_twin.detach())
    assert "ScoresAndR1" in cases.graph_nodes(loss)
    plain.assert_close(
        [loss, *plain.grads(loss, critic.parameters())],
        [truth, *plain.grads(truth, critic_twin.parameters())],
    )
    plain.assert_close(
        plain.grads(objective.generator(critic, fake), generator.parameters()),
        plain.grads(-critic_twin(fake_twin).mean(), generator_twin.parameters()),
    )


def test_the_networks_have_the_papers_widths():
    def widths(model):
        return [module.out_channels for module in model if hasattr(module, "out_channels")]

    assert widths(df.models.dudley_critic(32)) == [32, 64, 128, 100]
    assert widths(df.models.dudley_critic(128)) == [32, 64, 128, 256, 512, 100]
    assert widths(df.models.dudley_generator(64)) == [256, 128, 64, 32, 3]


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize("norm", ["rms", "l2"])
@pytest.mark.parametrize("r1_weight", [0.0, 3.0])
@pytest.mark.parametrize("path", ["apart", "joined", "general"])
def test_every_setting_matches_the_formulas(bound, norm, r1_weight, path, monkeypatch):
    critic = cases.tiny_critic().double()
    if path == "general":
        critic.insert(1, nn.BatchNorm2d(8).double())
    monkeypatch.setattr("dudley_fast.loss.r1.joins", lambda *_: path == "joined")
    twin = plain.twin(critic)
    real, fake = torch.randn(7, 3, 8, 8, dtype=torch.float64).split([4, 3])
    real = real.clone().requires_grad_()
    settings = {"bound": bound, "gamma": 0.3, "multiplier": 1.3, "dv_weight": 0.7, "norm": norm}
    terms = df.DudleyLoss(**settings, r1_weight=r1_weight).critic(critic, real, fake)
    scores, r1 = plain.scores_and_r1(twin, real)
    truths = plain.head(scores, twin(fake), r1 * bool(r1_weight), **settings, r1_weight=r1_weight)
    plain.assert_close(terms, truths)
    plain.assert_close(
        plain.grads(terms.loss, [real, *critic.parameters()]),
        plain.grads(truths[0], [real, *twin.parameters()]),
    )


def test_a_worked_example():
    real, fake, r1 = torch.tensor([[1.0, 3.0], [-1.0, -5.0], [2.0, 4.0]])
    terms = df.functional.critic_loss(real, fake, r1, multiplier=2)
    assert [term.item() for term in terms] == [-5 + 2 * 6.25 + 5 + 3, 5, 6.25, 5, 3]
    loss = df.functional.generator_loss(torch.zeros(2), bound="softplus")
    assert loss.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("bound", BOUNDS)
def test_gradcheck_and_gradgradcheck(bound):
    inputs = [torch.randn(count, dtype=torch.float64, requires_grad=True) for count in (4, 3, 4)]

    def heads(real, fake, r1):
        terms = df.functional.critic_loss(real, fake, r1, bound=bound)
        return torch.stack([*terms, df.functional.generator_loss(fake, bound=bound)])

    assert gradcheck(heads, inputs)
    assert gradgradcheck(heads, inputs)


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize("case", ["one sample", "zero scores", "constant scores", "zero filters"])
def test_degenerate_batches_have_finite_gradients(bound, case):
    critic = cases.tiny_critic()
    real, fake = torch.randn(2, 1 if case == "one sample" else 3, 3, 8, 8)
    if case.endswith("scores"):
        critic[-1].weight.data.zero_()
        critic[-1].bias.data.fill_(0 if case == "zero scores" else 0.5)
    if case == "zero filters":
        critic[1].weight_v.data.zero_()
    terms = df.DudleyLoss(bound).critic(critic, real, fake)
    assert all(
        value.isfinite().all() for value in (*terms, *plain.grads(terms.loss, critic.parameters()))
    )


def test_the_multiplier_rises_by_the_penalty_and_is_saved():
    objective, critic = df.DudleyLoss("tanh", multiplier_lr=0.5), cases.tiny_critic()
    terms = objective.critic(critic, *torch.randn(2, 3, 3, 8, 8))
    before = plain.grads(terms.loss, critic.parameters(), retain_graph=True)
    objective.update_multiplier(terms)
    objective.update_multiplier(terms._replace(bound_penalty=torch.tensor(math.inf)))
    objective.update_multiplier(terms._replace(bound_penalty=torch.tensor(math.nan)))
    restored = df.DudleyLoss()
    restored.load_state_dict(objective.state_dict())
    assert restored.multiplier.item() == 10 + 0.5 * terms.bound_penalty.item()
    plain.assert_close(plain.grads(terms.loss, critic.parameters()), before)


@df.use_backend("aten")
def test_one_fake_batch_serves_both_losses_and_each_trains_its_own_network(monkeypatch):
    objective, critic, generator = df.DudleyLoss(), cases.tiny_critic(), cases.tiny_generator()
    fake = generator(torch.randn(4, 5))
    objective.critic(critic, torch.randn(4, 3, 8, 8), fake).loss.backward()
    assert all(parameter.grad is None for parameter in generator.parameters())

    weight_grads, original = [], AtenBackend.weight_grad

    def counted(*args, **kwargs):
        weight_grads.append(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(AtenBackend, "weight_grad", counted)
    objective.generator(critic, fake).backward(inputs=list(generator.parameters()))
    assert len(weight_grads) == 3  # the generator's own
    assert all(parameter.grad.norm() > 0 for parameter in generator.parameters())

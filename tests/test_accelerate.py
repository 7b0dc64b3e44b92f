"""`accelerate` on Sequential critics and generators: nothing changes but the ops."""

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.nn.utils.parametrizations import weight_norm

import dudley_fast as df
from dudley_fast.convert.copying import copied

from .support import cases, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def stock_critic(normalise):
    return nn.Sequential(
        nn.Sequential(normalise(nn.Conv2d(3, 4, 4, 2, 1)), nn.LeakyReLU(0.2, inplace=True)),
        normalise(nn.Conv2d(4, 6, 3, padding="same")),
        nn.LeakyReLU(0.2),
        nn.Dropout(0.25, inplace=True),
        nn.Flatten(),
        normalise(nn.Linear(96, 1)),
    )


@pytest.mark.parametrize("normalise", [weight_norm, nn.utils.weight_norm, lambda layer: layer])
@pytest.mark.parametrize("training", [False, True])
def test_parameters_keys_and_results_stay(normalise, training):
    critic = cases.shaken(stock_critic(normalise)).double()
    fast = copied(critic.train(training))
    parameters = list(map(id, fast.parameters()))
    assert list(map(id, df.accelerate(fast).parameters())) == parameters
    assert list(fast.state_dict()) == list(critic.state_dict())
    x = torch.randn(3, 3, 8, 8, dtype=torch.float64)

    def step(model, function):
        torch.manual_seed(1)
        scores, r1 = function(model, x)
        return [scores, r1, *plain.grads(scores.sum(), model.parameters())]

    ours = step(fast, df.scores_and_r1)
    assert ("LinearisedGradient" if training else "ScoresAndR1") in cases.graph_nodes(ours[0])
    assert "Stack" not in cases.graph_nodes(critic(x))
    plain.assert_close(ours, step(critic, plain.scores_and_r1))


def test_the_old_weight_norms_weight_stays_current():
    critic = df.accelerate(stock_critic(nn.utils.weight_norm))
    critic[1].weight_g.data.fill_(3)
    critic(torch.randn(2, 3, 8, 8))
    torch.testing.assert_close(critic[1].weight.flatten(1).norm(dim=1), torch.full((6,), 3.0))


def test_hooks_added_later_see_what_they_would_in_eager():
    critic, seen = df.accelerate(stock_critic(weight_norm)).eval(), []
    x = torch.randn(2, 3, 8, 8)
    critic[1].register_forward_hook(lambda module, inputs, output: seen.append(output.view(2, -1)))
    critic.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    df.scores_and_r1(critic, x)
    assert [value.shape for value in seen] == [x.shape, (2, 96)]
    assert seen[1].min() < -0.3  # before the activation


def test_slices_and_unbatched_inputs_work():
    critic = cases.tiny_critic()
    x = torch.randn(3, 8, 8)
    torch.testing.assert_close(critic[:2](x), plain.twin(critic[:2])(x))


def test_export_gives_the_same_scores():
    critic, x = cases.tiny_critic(), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(torch.export.export(critic, (x,)).module()(x), critic(x))


def odd_generator():
    return df.accelerate(
        nn.Sequential(
            nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2, bias=False),
            nn.BatchNorm2d(6, eps=0.1, momentum=0.3),
            nn.LeakyReLU(0.2, inplace=True),
            nn.ConvTranspose2d(6, 5, (2, 3), (1, 2), dilation=2, bias=False),
            nn.BatchNorm2d(5),
            nn.ReLU(),
            nn.ConvTranspose2d(5, 2, 2),
        )
    )


@pytest.mark.parametrize(
    ("make", "shape"), [(cases.tiny_generator, (3, 5)), (odd_generator, (1, 4, 2, 3))]
)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_generators_trunk_is_fused_and_matches_pytorch(make, shape, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("dudley_fast.autograd.upsampling.MOST_VALUES_AS_ONE", 0)
    generator = make().double()
    for parameter in generator.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    twin, noise = plain.twin(generator), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    for training in (True, True, False):
        images, truth = generator.train(training)(noise), twin.train(training)(noise)
        assert ("Upsampling" if training and not is_large else "Normalise") in cases.graph_nodes(
            images
        )
        assert images.stride() == truth.stride()
        plain.assert_close(
            [images, *plain.grads(images.sin().sum(), [noise, *generator.parameters()])],
            [truth, *plain.grads(truth.sin().sum(), [noise, *twin.parameters()])],
        )
        plain.assert_close(*([b.double() for b in model.buffers()] for model in (generator, twin)))


def test_a_generators_trunk_passes_gradcheck_and_gradgradcheck():
    generator = cases.tiny_generator(width=1).double()
    names, parameters = zip(*generator.named_parameters(), strict=True)
    inputs = (torch.randn(3, 5, dtype=torch.float64, requires_grad=True), *parameters)

    def function(noise, *parameters):
        return functional_call(generator, dict(zip(names, parameters, strict=True)), noise)

    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)

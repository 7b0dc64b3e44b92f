"""`scores_and_r1`: the closed form, the general path, and which critics get which."""

import random

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dudley_fast as df
from dudley_fast.dispatch import scores_and_r1_of_plan
from dudley_fast.plan.geometry import Geometry
from dudley_fast.plan.plans import Output, plan_of
from dudley_fast.plan.steps import ConvStep

from .support import cases, plain


def any_loss(scores, r1):
    f = scores.flatten().tanh()
    return f.square().mean() - f.sum() + ((1 + f) * (r1 + 0.1).sqrt()).sum()


def results(function, critic, x, loss=any_loss):
    scores, r1 = function(critic, x)
    return [scores, r1, *plain.grads(loss(scores, r1), [x, *critic.parameters()])]


def is_closed_form(critic, x):
    return "ScoresAndR1" in cases.graph_nodes(df.scores_and_r1(critic, x)[1])


@pytest.fixture
def critic():
    return cases.tiny_critic().double()


@pytest.fixture
def x():
    return torch.randn(3, 3, 8, 8, dtype=torch.float64, requires_grad=True)


def random_chain(seed):
    dice = random.Random(seed)
    axes, channels = dice.choice((1, 2, 2)), dice.choice((1, 2, 4))
    x = torch.randn(dice.randint(1, 4), channels, *[dice.randint(6, 11) for _ in range(axes)])
    modules = []
    for _ in range(dice.randint(0, 3)):
        outputs, groups = dice.choice((2, 4, 6)), dice.choice((1, 2 - channels % 2))
        shape = (
            channels,
            outputs,
            dice.randint(1, 3),
            dice.randint(1, 2),
            2,
            dice.randint(1, 2),
            groups,
        )
        fused, stock = (df.WNConv1d, nn.Conv1d) if axes == 1 else (df.WNConv2d, nn.Conv2d)
        bias, channels = dice.random() < 0.7, outputs
        modules += dice.choice(
            [
                [fused(*shape, bias, negative_slope=0.3)],
                [stock(*shape, bias), nn.Identity(), nn.ReLU()],
                [nn.Sequential(stock(*shape, bias), nn.LeakyReLU(0.1, inplace=True))],
                [fused(*shape, bias)],
            ]
        )
    features = nn.Sequential(*modules)(x)[0].numel()
    ending = dice.choice([[], [nn.LeakyReLU(0.5)], [nn.Flatten(0)]])
    head = [nn.Flatten(), df.WNLinear(features, 5, negative_slope=0.2), nn.Linear(5, 1), *ending]
    return cases.shaken(nn.Sequential(*modules, *head)).double(), x.double().requires_grad_()


@pytest.mark.parametrize("seed", range(30))
def test_random_chains_take_the_closed_form_and_match_autograd(seed):
    critic, x = random_chain(seed)
    assert is_closed_form(critic, x)
    truths = results(plain.scores_and_r1, plain.twin(critic), x)
    plain.assert_close(results(df.scores_and_r1, critic, x), truths)
    plain.assert_close(results(plain.scores_and_r1, df.accelerate(critic), x), truths)


def test_gradcheck_and_gradgradcheck():
    shapes = (3, 2, 4, 4), (3, 2, 3, 3), (3,), (3,), (1, 3, 2, 2), (1,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    first = ConvStep(Geometry(2, 3, 3, 3), 0.2, normed=True, biased=True)
    plan = plan_of((first, ConvStep(Geometry(3, 1, 2, 2), None, False, True)), (Output(1),))

    def function(x, *parameters):
        return scores_and_r1_of_plan(plan, x, parameters, 2)

    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked(module):
    module.register_forward_hook(lambda module, inputs, output: output.tanh())
    return module


MIDDLES = {
    "batch norm": lambda: nn.BatchNorm2d(4),
    "smooth": nn.SiLU,
    "negative slope": lambda: nn.LeakyReLU(-0.5),
    "subclass": lambda: Doubled(4, 4, 1),
    "hook": lambda: hooked(nn.Conv2d(4, 4, 1)),
    "hooked block": lambda: hooked(nn.Sequential(nn.Conv2d(4, 4, 1))),
    "reflection": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    "other norm axis": lambda: weight_norm(nn.Conv2d(4, 4, 1), dim=1),
    "spectral norm": lambda: spectral_norm(nn.Conv2d(4, 4, 1)),
    "dropout": lambda: nn.Dropout(0.3),
    "linear on the last axis": lambda: nn.Linear(4, 4),
}


@pytest.mark.parametrize("name", [*MIDDLES, "logit map"])
def test_only_chains_are_taken_for_chains_and_all_match_autograd(name, x):
    middle = [MIDDLES[name]()] if name in MIDDLES else []
    first, last = df.WNConv2d(3, 4, 4, 2, 1), df.WNConv2d(4, 1, 4 if middle else 3)
    critic = df.accelerate(cases.shaken(nn.Sequential(first, *middle, nn.ReLU(), last)).double())
    assert is_closed_form(critic, x) == (name in ("subclass", "other norm axis", "spectral norm"))
    twin = plain.twin(critic)
    if name == "hooked block":
        hooked(twin[1])

    def seeded(function, model):
        torch.manual_seed(1)
        return results(
            function, model, x, lambda scores, r1: scores.sin().sum() + r1.square().sum()
        )

    plain.assert_close(seeded(df.scores_and_r1, critic), seeded(plain.scores_and_r1, twin))


@pytest.mark.parametrize("function", [df.scores_and_r1, plain.scores_and_r1])
def test_a_penalty_alone_gives_the_biases_zeros_as_eager_does(function, critic, x):
    twin = plain.twin(critic)
    function(critic, x)[1].sum().backward()
    plain.scores_and_r1(twin, x)[1].sum().backward()
    pairs = zip(critic.parameters(), twin.parameters(), strict=True)
    plain.assert_close(
        *zip(*[(a.grad, b.grad) for a, b in pairs if b.grad is not None], strict=True)
    )


def test_retain_graph_and_accumulation(critic, x):
    truths = results(plain.scores_and_r1, plain.twin(critic), x, lambda h, q: h.sum() + 3 * q.sum())
    scores, r1 = df.scores_and_r1(critic, x)
    r1.sum().backward(retain_graph=True)
    scores.sum().backward(retain_graph=True)
    (2 * r1.sum()).backward()
    plain.assert_close([tensor.grad for tensor in (x, *critic.parameters())], truths[2:])
    with pytest.raises(RuntimeError, match="second time"):
        scores.sum().backward()


@pytest.mark.parametrize("index", range(13))
def test_frozen_parameters_do_not_disturb_the_others(critic, x, index):
    truth = results(plain.scores_and_r1, plain.twin(critic), x)[3 + index]
    parameter = list(critic.requires_grad_(False).parameters())[index].requires_grad_()
    for function in (df.scores_and_r1, plain.scores_and_r1):
        plain.assert_close(
            plain.grads(any_loss(*function(critic, x.detach())), [parameter]), [truth]
        )


def test_a_layer_used_twice_and_an_input_made_by_the_critic(x):
    shared = df.WNConv2d(3, 3, 3, padding=1, negative_slope=0.2)
    critic = cases.shaken(nn.Sequential(shared, shared, df.WNConv2d(3, 1, 8))).double()

    def second_order(function, model):
        loss = any_loss(*function(model, model[0](x)))
        first = plain.grads(loss, model.parameters(), create_graph=True)
        return [
            *first,
            *plain.grads(sum(grad.square().sum() for grad in first), model.parameters()),
        ]

    twin = plain.twin(critic)
    plain.assert_close(
        second_order(df.scores_and_r1, critic), second_order(plain.scores_and_r1, twin)
    )


@pytest.mark.parametrize("wrap", [lambda critic: critic, lambda critic: lambda x: critic(x)])
def test_no_grad_gives_the_values(wrap, critic, x):
    with torch.no_grad():
        values = df.scores_and_r1(wrap(critic), x)
    assert not any(value.requires_grad for value in values)
    plain.assert_close(values, plain.scores_and_r1(plain.twin(critic), x))


def test_checkpointing_gives_the_same_gradients(critic, x):
    def checkpointed(critic, x):
        return checkpoint(df.scores_and_r1, critic, x, use_reentrant=False)

    def inside(critic, x):
        return df.scores_and_r1(lambda x: checkpoint(critic, x, use_reentrant=False), x)

    for function in (checkpointed, inside):
        plain.assert_close(results(function, critic, x), results(df.scores_and_r1, critic, x))


def test_an_update_before_backward_is_noticed(critic, x):
    _, r1 = df.scores_and_r1(critic, x)
    with torch.no_grad():
        critic[1].weight_v.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        r1.sum().backward()


def test_the_closed_form_takes_four_passes_where_autograd_takes_six():
    class MiddleLayerPasses(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution.default:
                self.count += {6, 7} <= {*args[0].shape, *args[1].shape}
            elif func is torch.ops.aten.convolution_backward.default and args[2].shape[:2] == (
                7,
                6,
            ):
                self.count += sum(args[-1][:2])
            return func(*args, **(kwargs or {}))

    convs = [nn.Conv2d(5, 6, 1), nn.ReLU(), nn.Conv2d(6, 7, 1), nn.ReLU(), nn.Conv2d(7, 1, 3)]
    critic, counts = nn.Sequential(*convs), []
    for function in (df.scores_and_r1, plain.scores_and_r1):
        with MiddleLayerPasses() as passes:
            any_loss(*function(critic, torch.randn(2, 5, 3, 3))).backward()
        counts.append(passes.count)
    assert counts == [4, 6]

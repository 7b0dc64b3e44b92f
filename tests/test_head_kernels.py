"""The fused loss heads."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import dudley_fast as df

from .support import plain

BOUNDS = ["linear", "tanh", "softplus", None]


def results(head, inputs, weights, **settings):
    terms = torch.stack(list(head(*inputs, **settings)))
    return [terms, *plain.grads((terms * weights.to(terms)).sum(), inputs)]


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize("norm", ["rms", "l2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_critics_head_takes_one_launch_each_way(bound, norm, dtype, device, launches):
    settings = {"bound": bound, "norm": norm, "gamma": 0.25, "dv_weight": 0.5, "r1_weight": 3.0}
    real, fake = (
        (3 * torch.randn(150, 2)).to(device, dtype)[:, :1],
        torch.randn(7).to(device, dtype),
    )
    inputs = [each.requires_grad_() for each in (real, fake, torch.rand(150).to(device))]
    weights = torch.randn(5)
    ours = results(df.functional.critic_loss, inputs, weights, **settings)
    assert launches == ["critic_head", "critic_head_backward"]
    truths = results(plain.head, [each.double() for each in inputs], weights, **settings)
    for value, truth in zip(ours, truths, strict=True):
        assert plain.error(value, truth) < torch.finfo(value.dtype).eps


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize("norm", ["rms", "l2"])
@pytest.mark.parametrize("size", [0, 3, 1e4])
def test_the_cpus_head(bound, norm, size):
    settings = {"bound": bound, "norm": norm, "gamma": 0.25, "dv_weight": 0.5, "r1_weight": 3.0}
    scores = (size * torch.randn(150, 2))[:, :1], size * torch.randn(7)
    inputs, weights = [each.requires_grad_() for each in (*scores, torch.rand(150))], torch.randn(5)
    terms = df.functional.critic_loss(*inputs, **settings)
    assert terms.loss.grad_fn.name() == "CriticHeadBackward"
    terms.loss.add_(1)
    ours = results(df.functional.critic_loss, inputs, weights, **settings)
    exact = [each.double() for each in inputs]
    truths = results(df.functional.critic_loss, exact, weights, **settings)
    torch.testing.assert_close(ours, truths, rtol=1e-6, atol=1e-9, check_dtype=False)
    assert df.functional.critic_loss(scores[0] * torch.nan, scores[1], **settings).loss.isnan()


def test_the_cpus_head_leaves_what_it_cannot_read_to_pytorch():
    real, fake, r1 = torch.rand(3, 5)
    expected = df.functional.critic_loss(real, fake, r1).loss
    wrapped = df.functional.critic_loss(real, TwoTensor(fake, fake), r1).loss
    torch.testing.assert_close(wrapped.a, expected)
    wide = df.functional.critic_loss(real, fake, r1.double()).loss
    torch.testing.assert_close(wide.float(), expected)
    assert df.functional.critic_loss(1e30 * real, fake).loss.isinf()


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_generators_head(bound, create_graph, device, launches):
    fake = (3 * torch.randn(131, 1)).to(device).requires_grad_()
    loss, truth = (
        df.functional.generator_loss(fake, bound=bound),
        -plain.bounded(fake.double(), bound).mean(),
    )
    plain.assert_close(
        [loss, *plain.grads(3 * loss, [fake], create_graph=create_graph)],
        [truth, *plain.grads(3 * truth, [fake])],
        tolerance=1e-6,
    )
    assert launches == ["generator_head", "generator_head_backward"][: 2 - create_graph]


@pytest.mark.parametrize("bound", BOUNDS)
def test_the_second_order_uses_the_multiplier_of_the_forward_pass(bound, device):
    inputs = [torch.randn(5).to(device).requires_grad_() for _ in range(3)]
    multiplier = torch.tensor(2.0, device=device, dtype=torch.float64)

    def second_order(loss):
        first = plain.grads(loss.square(), inputs, create_graph=True)
        return plain.grads(sum(grad.square().sum() for grad in first), inputs)

    loss = df.functional.critic_loss(*inputs, bound=bound, multiplier=multiplier).loss
    multiplier += 5
    truth = plain.head(*(each.double() for each in inputs), bound=bound, multiplier=2)[0]
    plain.assert_close(second_order(loss), second_order(truth), tolerance=1e-5)


@pytest.mark.parametrize("bound", BOUNDS)
@pytest.mark.parametrize(("value", "count"), [(0.0, 1), (0.0, 3), (0.7, 3), (-1e4, 2), (1e4, 2)])
def test_constant_scores_match_the_aten_head(bound, value, count, device):
    inputs = [torch.full((count,), value, device=device, requires_grad=True) for _ in range(2)]
    ours = results(df.functional.critic_loss, inputs, torch.ones(5), bound=bound)
    with df.use_backend("aten"):
        truths = results(df.functional.critic_loss, inputs, torch.ones(5), bound=bound)
    assert all(each.isfinite().all() for each in ours)
    torch.testing.assert_close(ours, truths)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("bound", BOUNDS)
def test_nan_scores_give_a_nan_loss(bound, device):
    scores = torch.tensor([1.0, torch.nan], device=device)
    assert df.functional.critic_loss(scores, scores, bound=bound).loss.isnan()

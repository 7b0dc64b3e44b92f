"""R1's closed form holds in a region of the critic, and the calls that reach it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_leaves

import dudley_fast as df
from dudley_fast.backends.aten.backend import AtenBackend

from .support import cases, plain
from .support.critics import images, pair


class Conditional(nn.Module):
    """`end(self, features, labels)` gives the outputs from each layer's features."""

    def __init__(self, end, between=lambda x: x):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 3)
        self.second = parametrizations.spectral_norm(nn.Conv2d(4, 4, 3))
        self.head, self.embed = nn.Linear(4, 1), nn.Embedding(4, 4)
        self.end, self.between = end, between

    def forward(self, x, labels):
        a = self.between(F.leaky_relu(self.first(x), 0.2))
        b = F.leaky_relu(self.second(a), 0.2)
        return self.end(self, [a, b, b.mean((2, 3))], labels)


def rows(labels):
    return torch.LongTensor(range(labels.size(0))).to(labels.device)


def asks_for_the_device(m, f, y):
    if f[0].is_cuda or f[0].is_xpu:
        raise NotImplementedError
    return m.head(f[2]) + torch.zeros(1).to(f[0])


def projection(m, f, y):
    scores = m.head(f[2]).squeeze(1) + (m.embed(y) * f[2]).sum(1)
    return scores, {"h": f[2], "embedding": F.normalize(m.embed.weight @ f[2].T), "labels": y}


CLOSED = {
    "picked by arange": lambda m, f, y: f[2][torch.arange(len(y)), y],
    "picked by a list": lambda m, f, y: f[2][rows(y), y],
    "gathered": lambda m, f, y: f[2].gather(1, y[:, None]),
    "clamped": lambda m, f, y: m.head(f[1].clamp(-0.02, 0.1).mean((2, 3))),
    "clamped in place": lambda m, f, y: m.head(F.hardtanh(f[2] + 0.1, 0.1, 0.2, True)),
    "relu6": lambda m, f, y: m.head(F.relu6(90 * f[1]).mean((2, 3))).clamp_min(-0.5),
    "addmm": lambda m, f, y: torch.addmm(m.head.bias[None], f[2], m.head.weight.t(), beta=2),
    "bmm": lambda m, f, y: torch.bmm(m.embed(y)[:, None], f[2][..., None]),
    "device": asks_for_the_device,
    "sigmoid": lambda m, f, y: m.head(f[2]).sigmoid_().view(-1),
    "centred": lambda m, f, y: (s := m.head(f[2])).square() - s.mean(),
    "widened": lambda m, f, y: F.linear(m.head(f[2]), m.embed.weight[:, :1]).tanh(),
    "features": lambda m, f, y: (m.head(f[2]).tanh(), f),
    "projection": projection,
}
GENERAL = {
    "rows by label": lambda m, f, y: f[2][y % 3, y],
    "rows reversed": lambda m, f, y: f[2][torch.arange(len(y)).flip(0), y],
    "rows from one": lambda m, f, y: f[2][torch.arange(-1, len(y) - 1), y],
    "rows overwritten": lambda m, f, y: f[2][torch.arange(len(y)).mul_(0), y],
    "gathered across": lambda m, f, y: m.head(f[2].gather(0, (y[:, None] % 3).expand(3, 4))),
    "learnt bound": lambda m, f, y: m.head(f[2].clamp(max=m.embed.weight[0] * 0.1)),
    "features in the score": lambda m, f, y: m.head(f[2]).tanh() + f[0].std(),
    "sums of clamps": lambda m, f, y: F.relu6(f[1]).mean((1, 2, 3)),
    "feature read early": lambda m, f, y: (f[0].sin(), m.head(f[2]))[::-1],
}


def results(scores_and_r1, model, x, labels, uses_features):
    torch.manual_seed(1)
    kept = []

    def critic(x):
        scores, *features = tree_leaves(model(x, labels))
        kept.extend(each for each in features if each.is_floating_point())
        return scores

    scores, r1 = scores_and_r1(critic, x)
    loss = F.softplus(scores).sum() + (r1 + 0.1).sqrt().sum()
    loss = loss + sum(each.sin().sum() for each in kept if uses_features)
    inputs = [x, *model.parameters()]
    grads = plain.grads(loss, inputs, create_graph=True)
    second = plain.grads(sum(grad.square().sum() for grad in grads), inputs, retain_graph=True)
    return r1, [scores, r1, *kept, *plain.grads(loss, inputs), *second, *model.buffers()]


def takes_the_closed_form(model, uses_features=True):
    """Also asserts that all is as in eager."""
    fast, twin = pair(model)
    x, labels = images(3), torch.tensor([2, 0, 3])
    r1, ours = results(df.scores_and_r1, fast, x, labels, uses_features)
    plain.assert_close(ours, results(plain.scores_and_r1, twin, x, labels, uses_features)[1])
    return "LinearisedGradient" in cases.graph_nodes(r1)


@pytest.mark.parametrize("name", [*CLOSED, *GENERAL])
def test_the_closed_form_is_taken_where_it_holds(name):
    assert takes_the_closed_form(Conditional((CLOSED | GENERAL)[name])) == (name in CLOSED)


def test_features_behind_dropout_are_not_drawn_again():
    assert not takes_the_closed_form(Conditional(CLOSED["features"], nn.Dropout(0.3)))
    assert takes_the_closed_form(Conditional(CLOSED["sigmoid"], nn.Dropout(0.3)))


def test_values_on_a_clamps_bound_count_as_in_eager():
    def on_the_bounds(x):
        return F.hardtanh(F.relu(x).clamp(0, 0.25).clamp_max(0.25), 0, 0.25) + x.clamp(max=0.0)

    assert takes_the_closed_form(Conditional(CLOSED["sigmoid"], on_the_bounds))


def test_features_that_get_no_gradient_cost_no_pass(monkeypatch):
    passes = []
    for name in ("conv", "input_grad", "weight_grad"):
        run = getattr(AtenBackend, name)
        monkeypatch.setattr(AtenBackend, name, lambda *a, run=run: passes.append(run) or run(*a))
    model, _ = pair(Conditional(CLOSED["features"]))
    scores, r1, features = df.scores_and_r1(model, images(3).detach(), None, has_aux=True)
    (scores.sum() + r1.sum()).backward()
    assert len(features) == 3
    assert len(passes) == 4 * 3 - 1  # nothing reads the last layer's tangent


def test_features_are_computed_again_under_the_calls_autocast():
    def gradient(model, scores_and_r1):
        with torch.autocast("cpu", torch.bfloat16):
            features = scores_and_r1(model)
        return plain.grads(features[1].float().sum(), [model.first.bias])[0]

    fast, twin = (model.float().eval() for model in pair(Conditional(CLOSED["features"])))
    x = torch.randn(3, 3, 8, 8)
    ours = gradient(fast, lambda model: df.scores_and_r1(model, x, None, has_aux=True)[2])
    assert plain.error(ours, gradient(twin, lambda model: model(x, None)[1])) < 0.02


def test_a_hook_on_the_scores_gradient_counts_in_r1():
    def critic_of(model):
        def critic(x):
            scores = model(x, labels)
            scores.register_hook(lambda grad: 2 * grad)
            return scores

        return critic

    (fast, twin), labels = pair(Conditional(CLOSED["gathered"])), torch.tensor([2, 0, 3])
    x = images(3)
    ours = df.scores_and_r1(critic_of(fast), x)
    assert "LinearisedGradient" in cases.graph_nodes(ours[1])
    plain.assert_close(ours, plain.scores_and_r1(critic_of(twin), x))


def test_further_arguments_and_aux_reach_and_leave_the_critic():
    fast, twin = (model.eval() for model in pair(Conditional(projection)))
    x, labels = images(3), torch.tensor([2, 0, 3])
    truths = plain.scores_and_r1(lambda x: twin(x, labels)[0], x)
    for args, kwargs in (((labels,), {}), ((), {"labels": labels})):
        *ours, aux = df.scores_and_r1(fast, x, *args, has_aux=True, **kwargs)
        plain.assert_close([*ours, aux["h"]], [*truths, twin(x, labels)[1]["h"]])
        assert aux["h"].requires_grad
    with torch.no_grad():
        assert not df.scores_and_r1(fast, x, labels, has_aux=True)[2]["h"].requires_grad


def test_the_error_for_a_list_of_scores_shows_a_join_that_works():
    def critic(x):
        return [x.mean((2, 3)), 2 * x]

    with pytest.raises(TypeError, match="not list") as error:
        df.scores_and_r1(critic, images(3))
    joined = eval(str(error.value).split("`")[1], {"torch": torch, "critic": critic})
    assert df.scores_and_r1(joined, images(3))[0].shape == (3, 3 + 3 * 64)
    with pytest.raises(TypeError, match=r"pair \(scores, aux\), not a Tensor"):
        df.scores_and_r1(joined, images(3), has_aux=True)

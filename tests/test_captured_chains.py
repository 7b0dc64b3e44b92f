"""A custom module whose graph is one chain gets what a Sequential does, if Python cannot tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import dudley_fast as df

from .support import cases, plain
from .support.critics import images, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


class Custom(nn.Module):
    def __init__(self, body, norm=lambda layer: layer):
        super().__init__()
        self.conv, self.head = norm(nn.Conv2d(3, 4, 3, 2)), nn.Linear(36, 1)
        self.body, self.calls = body, 0

    def forward(self, x):
        return self.body(self, x)


def by_view(m, x):
    x = F.dropout(F.leaky_relu(m.conv(x), 0.2, True), 0.5, False)
    return m.head(x.view(x.size(0), -1)).view(-1)


def equalised(m, x):
    x = F.conv2d(x, m.conv.weight * 0.7, m.conv.bias, 2)
    return m.head(x.flatten(1).relu() * 1.4)


def counts(m, x):
    m.calls += 1
    return by_view(m, x) * (m.calls % 2 + 1)


def stores(m, x):
    m.last = by_view(m, x)
    return m.last


def by_batch(m, x):
    return m.head(F.leaky_relu(m.conv(x), 0.2 if len(x) > 2 else 0.5).flatten(1))


def decays(m, x):
    m.head.bias.data.mul_(0.9)
    return by_view(m, x)


def hooked():
    model = Custom(by_view)
    model.register_forward_hook(lambda module, inputs, y: y.sin())
    return model


# Whether R1 takes the one Function, and whether real and fake may go through it together.
CRITICS = {
    "a view": (lambda: Custom(by_view, nn.utils.weight_norm), True, True),
    "gains": (lambda: Custom(equalised), True, True),
    "a spectral norm": (lambda: Custom(by_view, parametrizations.spectral_norm), True, False),
    "a counter": (lambda: Custom(counts), True, False),
    "a branch on the batch": (lambda: Custom(by_batch), True, False),
    "stored scores": (lambda: Custom(stores), False, False),
    "a hook": (hooked, False, False),
}


@pytest.mark.parametrize("name", CRITICS)
def test_the_critics_loss(name, monkeypatch):
    monkeypatch.setattr("dudley_fast.loss.r1.joins", lambda *_: True)
    build, is_direct, is_joined = CRITICS[name]
    (fast, twin), real, fake = pair(build()), images(3).detach(), images(2).detach()
    loss, truth = df.DudleyLoss().critic(fast, real, fake).loss, plain.critic_loss(twin, real, fake)
    nodes = cases.graph_nodes(loss)
    assert ("ScoresAndR1" in nodes, "Stack" not in nodes) == (is_direct, is_joined)
    plain.assert_close(
        [loss, *plain.grads(loss, fast.parameters()), *fast.buffers()],
        [truth, *plain.grads(truth, twin.parameters()), *twin.buffers()],
    )
    assert fast.calls == twin.calls
    if name == "stored scores":
        plain.assert_close([fast.last], [twin.last])


@pytest.mark.parametrize("body", [by_view, decays])
def test_scores_keep_their_shape_at_any_batch_size(body):
    fast, twin = pair(Custom(body))
    for batch in (3, 4, 1):
        x = images(batch)
        ours, truths = df.scores_and_r1(fast, x), plain.scores_and_r1(twin, x)
        assert body is decays or "ScoresAndR1" in cases.graph_nodes(ours[1])
        grads = [plain.grads(scores.sin().sum(), [x])[0] for scores, _ in (ours, truths)]
        plain.assert_close([*ours, grads[0]], [*truths, grads[1]])


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(df.WNConv1d(2, 2, 3, negative_slope=0.2) for _ in range(2))
        self.head = df.WNLinear(8, 1)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x.flatten(1))


def test_our_own_one_dimensional_layers_make_a_chain():
    (fast, twin), x = pair(Sequences()), torch.randn(3, 2, 8, dtype=torch.float64)
    ours = df.scores_and_r1(fast, x)
    assert "ScoresAndR1" in cases.graph_nodes(ours[1])
    plain.assert_close(ours, plain.scores_and_r1(twin, x))


def test_residual_blocks_with_blurs_are_one_chain():
    fast = cases.shaken(df.models.stylegan2_critic(32, 3, 2, 4)).double()
    twin, x = df.restore(copy.deepcopy(fast)), torch.randn(2, 3, 32, 32, dtype=torch.float64)
    found = []
    for model, library in (twin, plain), (fast, df):
        scores, r1 = library.scores_and_r1(model, x.requires_grad_())
        loss = scores.sin().sum() + r1.sum()
        found.append([scores, r1, *plain.grads(loss, [x, *model.parameters()], retain_graph=True)])
    plain.assert_close(*found)
    assert "ScoresAndR1" in cases.graph_nodes(loss)

"""Known layers in a row need no capture, are recognised once, and every later change counts."""

import copy
import cProfile
import gc
import pickle
import pstats
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import dudley_fast as df
from dudley_fast.capture.written import reading, writing, written_chain
from dudley_fast.convert.copying import copied

from .support import cases, plain
from .support.critics import compare, images, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

NORMS = [
    nn.utils.weight_norm,
    parametrizations.weight_norm,
    nn.utils.spectral_norm,
    parametrizations.spectral_norm,
]


def chain(norm=lambda layer: layer):
    return nn.Sequential(
        nn.Sequential(norm(nn.Conv2d(3, 4, 3, padding=1)), nn.LeakyReLU(0.2)),
        nn.Conv2d(4, 2, 3, padding=1),
        nn.Dropout(0.5).eval(),
        nn.Flatten(),
        nn.ReLU(),
        norm(nn.Linear(128, 1)),
    )


def test_sequentials_load_neither_dynamo_nor_triton():
    program = """
import sys, torch, dudley_fast as df
from torch import nn
critic, generator = df.models.dudley_critic(32, width=2), df.models.dudley_generator(32, width=2)
nn.utils.parametrizations.spectral_norm(critic[-1])
nn.utils.weight_norm(critic[-3])
fake = generator(torch.randn(2, 100))
df.DudleyLoss().critic(critic, fake.detach(), fake).loss.backward()
assert (scores := critic(fake)).grad_fn.name() == "StackBackward"
assert not {"torch._dynamo", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)


@pytest.mark.parametrize("norm", NORMS)
def test_a_chain_under_any_norm_is_one_function(norm):
    (fast, twin), x = pair(chain(norm)), images()
    compare(fast, twin, x)
    ours, truths = df.scores_and_r1(fast, x), plain.scores_and_r1(twin, x)
    plain.assert_close(ours, truths)
    assert "ScoresAndR1" in cases.graph_nodes(ours[1])
    assert cases.graph_nodes(fast(x)).count("Stack") == 1


def test_new_batch_sizes_and_lengths_are_not_rewritten(monkeypatch):
    layers = nn.Conv1d(1, 2, 3, 2), nn.ReLU(), nn.Conv1d(2, 1, 3), nn.Flatten()
    fast, twin = pair(nn.Sequential(*layers))
    fast(images(2, (1, 20)))
    monkeypatch.setattr(writing, "Program", None)
    monkeypatch.setattr(reading, "MAX_INPUT_FORMS", 4)
    for batch, length in zip(range(2, 12), range(21, 31), strict=True):
        x = images(batch, (1, length))
        plain.assert_close([y := fast(x)], [twin(x)])
        assert "Stack" in cases.graph_nodes(y)
    assert len(reading.readings[id(fast)].stretches) <= 4


def test_a_warm_call_runs_no_python_for_each_layer():
    def calls(depth):
        critic = nn.Sequential(*(df.WNLinear(1, 1, negative_slope=0.2) for _ in range(depth)))
        x, profile = torch.ones(2, 1), cProfile.Profile()
        written_chain(critic, x)
        assert profile.runcall(written_chain, critic, x)
        return pstats.Stats(profile).total_calls

    assert calls(2) == calls(9) < 50


def move_a_layer_out(m):
    m.insert(1, m[0].pop(1))
    m[0].register_forward_hook(lambda module, inputs, y: y - 1)


EDITS = {
    "a slope": lambda m: setattr(m[0][1], "negative_slope", 0.7),
    "a slope below zero": lambda m: setattr(m[0][1], "negative_slope", -0.7),
    "a padding mode": lambda m: setattr(m[1], "padding_mode", "circular"),
    "a list in place": lambda m: [each.__setitem__(0, 2) for each in (m[1].padding, m[1].dilation)],
    "a mode": lambda m: m[2].train(),
    "a removed bias": lambda m: setattr(m[1], "bias", None),
    "a new bias": lambda m: setattr(m[1], "bias", nn.Parameter(m[1].bias.detach() + 1)),
    "a plain attribute": lambda m: vars(m[1]).update(bias=m[1].bias.detach() + 1),
    "a new layer": lambda m: m[0].append(nn.ReLU()),
    "another layer": lambda m: m.__setitem__(4, nn.LeakyReLU(0.5)),
    "another class": lambda m: setattr(m[4], "__class__", nn.Tanh),
    "a moved layer": move_a_layer_out,
    "a hook": lambda m: m[4].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
    "a hook on the whole": lambda m: m.register_forward_hook(lambda _, inputs, y: y.sin()),
    "a hook in another's place": lambda m: m[5]._forward_pre_hooks.update(
        dict.fromkeys(m[5]._forward_pre_hooks, lambda layer, _: vars(layer).update(weight=ONES))
    ),
    "a removed norm": lambda m: nn.utils.remove_weight_norm(m[5]).weight.data.add_(1),
    "a new norm": lambda m: parametrizations.spectral_norm(m[1]),
}
ONES = torch.ones(1, 128, dtype=torch.float64)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_after_the_first_call_counts(name):
    model, x = chain(nn.utils.weight_norm).double(), images()
    model[1].padding, model[1].dilation = [1, 1], [1, 1]
    twin, (before, _) = copied(model), df.scores_and_r1(model, x)
    results = []
    for each, function in ((model, df.scores_and_r1), (twin, plain.scores_and_r1)):
        torch.manual_seed(1)
        EDITS[name](each)
        results.append(function(each, x))
    plain.assert_close(*results)
    assert not torch.allclose(results[1][0], before)


class Meddler(nn.Module):
    def forward(self, x):
        print(end="")
        self.later[0].negative_slope += 0.1
        return x


def test_a_layer_that_an_earlier_one_edits_during_the_call():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), Meddler(), nn.Conv2d(4, 4, 3), nn.LeakyReLU(0.2))
    model[1].later = [model[3]]
    assert "Stack" in compare(*pair(model), images())


@pytest.mark.parametrize("norm", NORMS)
def test_recognition_leaves_nothing_in_the_model_and_keeps_nothing_alive(norm):
    model = chain(norm)
    keys = [set(vars(module)) for module in model.modules()]
    df.scores_and_r1(model, torch.randn(2, 3, 8, 8))
    assert [set(vars(module)) for module in model.modules()] == keys
    if norm is nn.utils.weight_norm:
        assert b"dudley_fast" not in pickle.dumps(copy.deepcopy(model)) + pickle.dumps(model)
    key, members = id(model), list(map(weakref.ref, [*model.modules(), *model.parameters()]))
    assert key in reading.readings
    del model
    gc.collect()
    assert key not in reading.readings
    assert all(member() is None for member in members)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("wrap", [torch.jit.script, lambda m: torch.compile(m, backend="eager")])
def test_a_scripted_or_compiled_member(wrap):
    (fast, twin), x = pair(chain()), images()
    fast[4] = wrap(fast[4])
    for _ in range(2):
        plain.assert_close([fast(x), *df.scores_and_r1(fast, x)[:1]], [twin(x)] * 2)

"""A line that cannot be captured runs as it is, and what lies around it is fused."""

import copy
import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import dudley_fast as df
from dudley_fast.capture.request import input_gradient_to_follow

from .support import cases, plain
from .support.critics import Around, Cube, compare, images, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


class Looped(nn.Module):
    """`step` runs in a loop, between two fused stretches."""

    def __init__(self, step, **members):
        super().__init__()
        self.step = step
        self.convs = nn.ModuleList(nn.utils.weight_norm(nn.Conv2d(3, 3, 3)) for _ in range(2))
        self.last, self.head = nn.Conv2d(3, 3, 3), nn.Linear(12, 1)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        features = []
        for conv in self.convs:
            y = conv(x)
            x = F.leaky_relu(y, 0.2)
            x = self.step(self, x)
            features.append(x)
        x = F.leaky_relu(self.last(x), 0.1)
        return self.head(x.flatten(1)), features


def custom_function(m, x):
    return Cube.apply(x)


def item(m, x):
    return x * 2 if x.mean().item() > 0 else x


def branch(m, x):
    return x if x.sum() > 0 else -x


def spectrogram(m, x):
    return x * 2 if torch.jit.isinstance(True, bool) else x


def recurrent(m, x):
    return m.gru(x.flatten(2).transpose(1, 2))[0].transpose(1, 2).reshape(x.shape)


def checkpointed(m, x):
    return checkpoint(torch.sin, x, use_reentrant=False)


STEPS = {
    custom_function: "it calls Cube, a custom autograd Function",
    item: "it branches on a tensor's values",
    branch: "it branches on a tensor's values",
    spectrogram: "it calls torch.jit.isinstance, which Dynamo does not trace",
    recurrent: "it calls GRU, a recurrent layer",
    checkpointed: "it calls a checkpoint",
}


def heard(model, x):
    with input_gradient_to_follow(findings := []):
        model(x)
    return [finding for _, finding in findings]


def fused_work(model, x):
    layers = df.explain(model, x).layers
    return {layer.name: layer.work for layer in layers if layer.why_not_fused is None}


@pytest.mark.parametrize("step", STEPS)
def test_a_break_in_a_loop_costs_only_its_own_line(step):
    members = {"gru": nn.GRU(3, 3, batch_first=True)} if step is recurrent else {}
    (fast, twin), x = pair(Looped(step, **members)), images()
    findings = heard(fast, x)
    assert [layer[:3] for finding in findings for layer in finding.layers] == [
        ("convs.0", "weight norm + conv2d + bias + LeakyReLU(0.2)", None),
        ("convs.1", "weight norm + conv2d + bias + LeakyReLU(0.2)", None),
        ("last", "conv2d + bias + LeakyReLU(0.1)", None),
        ("head", "linear + bias", None),
    ]
    place = __file__, inspect.getsourcelines(step)[1] + 1, STEPS[step]
    assert {each for finding in findings for each in finding.breaks} == {place}
    assert "Convolution" not in " ".join(compare(fast, twin, x))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        return self.b(x).relu()


class Nested(Base):
    def forward(self, x):
        return F.conv2d(input=Cube.apply(self.a(x).relu()), weight=self.b.weight).sum(1) + x.mean()


class Jumps(Base):
    def forward(self, x, *, rounds=4):
        total = count = 0
        while count < rounds:
            count += 1
            if count == 2:
                carried = x.sin()
                continue
            x = self.a(x).relu()
            if x.abs().sum().item() > 0 and count == 3:
                x = x + carried.cos()
                break
            total = total + x.mean()
        else:
            return x
        if count > 5:
            unused = x.cos()
        x = super().forward(x) + total
        return unused if count > 5 else x


class Contexts(Base):
    @torch.enable_grad()
    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().mean()
            shift = scale.item()
            scale = scale.sqrt()
        try:
            x = x.view(7, 7)
        except RuntimeError:
            x = x.flip(2)
        parts = [self.a(x * factor).relu() for factor in (scale,)]
        return self.finish(x=parts[0] + shift)

    def finish(self, x):
        x = Cube.apply(x)
        return self.b(x).relu()


def with_a_closure(gain):
    class Closed(Base):
        def forward(self, x):
            x = self.a(x).relu()
            x = Cube.apply(x)
            return self.b(x * gain).relu()

    return Closed()


@pytest.mark.parametrize("build", [Nested, Jumps, Contexts, lambda: with_a_closure(0.5)])
def test_pythons_constructs_around_a_break(build):
    (fast, twin), x = pair(build()), images()
    works = [layer.work for finding in heard(fast, x) for layer in finding.layers]
    assert works[0] == "conv2d + bias + ReLU"
    assert works[-1] == ("conv2d" if build is Nested else "conv2d + bias + ReLU")
    assert "Convolution" not in " ".join(compare(fast, twin, x))


class LateBinding(Base):
    def forward(self, x):
        y = self.a(x).relu()
        later = lambda: self.b(y)  # noqa: E731
        y = Cube.apply(y)
        return later()


class Private(Base):
    __gain = 3

    def forward(self, x):
        return self.b(Cube.apply(self.a(x))) * self.__gain


class ByType(Base):
    def forward(self, x):
        for layer in self.children():
            x = Cube.apply(layer(x)) if type(layer) is nn.Conv2d else x
        return x


def without_source():
    namespace = {"Cube": Cube}
    exec("def forward(self, x): return self.b(Cube.apply(self.a(x)))", namespace)
    return type("Typed", (Base,), {"forward": namespace["forward"]})()


def hooked():
    model = without_source()
    model.a.register_forward_hook(lambda module, inputs, y: y.sin())
    parametrizations.spectral_norm(model.b)
    return model


class OwnCall(Base):
    def _call_impl(self, x):
        return super()._call_impl(x).sin()


def with_its_own_call():
    model = without_source()
    model.b = OwnCall()
    return model


@pytest.mark.parametrize(
    "build", [LateBinding, Private, ByType, without_source, hooked, with_its_own_call]
)
def test_stock_layers_reach_the_fused_ops_where_no_piece_can_be_cut(build):
    fast, twin = pair(build())
    nodes = compare(fast, twin, images())
    assert "Stack" in nodes
    assert "Convolution" not in " ".join(nodes)


def test_a_file_that_was_edited_since_its_import_is_not_trusted(tmp_path):
    text = "def forward(self, x):\n    x = self.a(x) * 2\n    return Cube.apply(x)\n"
    exec(compile(text, path := str(tmp_path / "edited.py"), "exec"), namespace := {"Cube": Cube})
    Path(path).write_text(text.replace("2", "3"))
    compare(*pair(type("Edited", (Base,), {"forward": namespace["forward"]})()), images())


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(1, 3, 1, 1))
        self.register_buffer("ready", torch.tensor(0, dtype=torch.uint8))

    def forward(self, x):
        if self.training and self.ready.item() == 0:
            self.shift.data.copy_(-x.detach().mean((0, 2, 3), keepdim=True))
            self.ready.fill_(1)
        return x + self.shift


def test_a_break_in_training_leaves_eval_whole_and_copies_clean():
    layers = nn.Conv2d(4, 3, 3), ActNorm(), nn.LeakyReLU(0.2), nn.Conv2d(3, 4, 3), nn.ReLU()
    (fast, twin), x = pair(Around(through_main, main=nn.Sequential(*layers))), images()
    fast.conv = twin.conv = None
    assert "Convolution" not in " ".join(compare(fast, twin, x))
    assert set(fused_work(fast, x)) == {"first", "main.0", "main.3", "head"}
    assert b"dudley_fast" not in pickle.dumps(fast.main)
    replica = copy.deepcopy(fast)
    replica.main[0].weight.data.zero_()
    assert not torch.allclose(replica(x), fast(x))
    assert len(heard(fast.eval(), x)) == 1
    assert "LinearisedGradient" in compare(fast, twin.eval(), x)


def through_main(m, x):
    return m.main(x)


def test_a_split_model_can_be_checkpointed_compiled_and_replicated():
    (fast, twin), x = pair(Looped(custom_function)), images()

    def gradients(model, call):
        return plain.grads(call(x)[0].sum(), [x, *model.parameters()])

    truth = gradients(twin, twin)
    plain.assert_close(gradients(fast, lambda x: checkpoint(fast, x, use_reentrant=False)), truth)
    plain.assert_close(gradients(fast, torch.compile(fast, backend="eager")), truth)
    fast._replicate_for_data_parallel()
    replica = fast.last._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros_like(fast.last.weight), None
    assert not replica(x).any()


def test_an_error_after_a_break_names_the_users_line():
    with pytest.raises(RuntimeError, match="mat1 and mat2") as error:
        df.accelerate(Looped(item))(torch.randn(2, 3, 9, 9))
    assert any("return self.head(" in str(entry.statement) for entry in error.traceback)


def test_numpy_scalars_are_constants_that_may_change():
    def middle(m, x):
        gain = float(m.gain * np.sqrt(0.5))
        x = F.leaky_relu(m.conv(x), 0.2)
        return x * gain if gain != 1 else x

    models, x = pair(Around(middle)), images()
    for gain in (np.sqrt(3), np.float32(0.25), np.float32(0.5), np.int64(3)):
        for model in models:
            model.gain = gain
        assert "LinearisedGradient" in compare(*models, x)
    assert fused_work(models[0], x)["conv"] == "conv2d + bias + LeakyReLU(0.2) + gain"
    assert "Stack" in cases.graph_nodes(models[0](x))

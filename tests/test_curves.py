"""ELU and tanh on the CPU kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dudley_fast as df
from dudley_fast.convert.copying import copied

from .support import cases, cpu, plain
from .support.critics import Cube


@pytest.mark.parametrize("build", cpu.BUILDS)
def test_each_value_is_within_a_few_roundings(build):
    backend, sizes = cpu.backend_of(build), torch.logspace(-30, 3, 200_003)
    edges = torch.tensor([0, torch.inf, torch.nan, 3e38])
    x = torch.cat([sizes, -sizes, edges, -edges])
    for ours, truth in (
        (backend.elu(x, 0.7), F.elu(x.double(), 0.7)),
        (backend.tanh(x), x.double().tanh()),
    ):
        torch.testing.assert_close(ours.double(), truth, rtol=3e-7, atol=0, equal_nan=True)
    assert backend.tanh(x).nan_to_num().abs().max() == 1


class Curved(nn.Module):
    def __init__(self, curve):
        super().__init__()
        self.first, self.last, self.curve = nn.Conv1d(8, 16, 3), nn.Conv1d(16, 8, 3), curve

    def forward(self, x):
        return self.last(self.curve(self.first(x)))


class Cubed(nn.Module):
    def forward(self, x):
        return Cube.apply(x)


def through_a_view(y):
    F.elu(y[:, :12], inplace=True)
    return y


def written_later(y):
    return F.elu(y).mul_(2)


# With the autograd node of ours that each gives, if any.
CURVES = {
    "ELU": (nn.ELU(0.5), "FastElu"),
    "ELU in place": (nn.ELU(inplace=True), "FastElu"),
    "ELU, written to later": (written_later, "FastElu"),
    "ELU of a transpose": (lambda y: F.elu(y.mT).mT, "FastElu"),
    "tanh": (torch.tanh, "FastTanh"),
    "ELU beside a graph break": (nn.Sequential(Cubed(), nn.ELU()), "FastElu"),
    "ELU through a view": (through_a_view, None),
    "a negative alpha": (nn.ELU(-0.5), None),
    "tanh of a slice": (lambda y: y[..., 1:].tanh(), "FastTanh"),
    "tanh in float64": (lambda y: y.double().tanh().float(), None),
}


@pytest.mark.parametrize("name", CURVES)
def test_in_a_model(name):
    curve, node = CURVES[name]
    twin, x, found = Curved(curve), torch.randn(2, 8, 1500, requires_grad=True), []
    for model in df.accelerate(copied(twin)), twin:
        with df.use_backend("native"):
            y = model(x)
        (dx,) = plain.grads(y.sin().sum(), [x], create_graph=True)
        found.append([y, dx, *plain.grads(dx.square().sum(), [x, *model.parameters()])])
    plain.assert_close(*found, 1e-4)
    assert {"FastElu", "FastTanh"} & set(cases.graph_nodes(found[0][0])) == {node} - {None}


def test_an_elu_beside_a_graph_break_keeps_its_hooks_and_can_be_restored():
    model, seen = df.accelerate(Curved(nn.Sequential(Cubed(), elu := nn.ELU()))), []
    x = torch.randn(2, 8, 1500)
    with df.use_backend("native"):
        assert "FastElu" in cases.graph_nodes(model(x))
        with elu.register_forward_hook(lambda *_: seen.append(1)):
            model(x)
        assert seen == [1]
        assert "FastElu" not in cases.graph_nodes(df.restore(model)(x))

"""Constant factors on weights and biases, as of an equalised learning rate, inside the steps."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dudley_fast as df
from dudley_fast.convert.copying import copied
from dudley_fast.models.stylegan2 import ScaledLayer

from .support import cases, plain

pytestmark = pytest.mark.usefixtures("in_functions")


class Equalised(nn.Module):
    def __init__(self, smooth):
        super().__init__()
        self.first, self.smooth = ScaledLayer(3, 8, 3, rate=0.5), smooth
        self.rising = nn.ConvTranspose2d(8, 8, 2, 2)
        self.head = ScaledLayer(8 * 8 * 8, 1, rate=2)

    def forward(self, x):
        x = F.conv_transpose2d(self.first(x), self.rising.weight / -3, 2 * self.rising.bias, 2)
        return self.head((x.tanh() if self.smooth else F.leaky_relu(x)).flatten(1))


def pair(smooth, dtype, device="cpu"):
    twin = cases.shaken(Equalised(smooth)).to(device, dtype)
    x = torch.randn(2, 3, 4, 4, dtype=dtype, device=device, requires_grad=True)
    return df.accelerate(copied(twin)), twin, x


def penalised(api, model, x):
    scores, r1 = api.scores_and_r1(model, x)
    return [scores, r1, *plain.grads(scores.sin().sum() + r1.sum(), [x, *model.parameters()])]


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("api", [df, plain])
def test_no_product_is_left_and_r1_is_eagers(api, smooth, dtype, tolerance):
    fast, twin, x = pair(smooth, dtype)
    for _ in range(5):
        plain.assert_close(penalised(api, fast, x), penalised(plain, twin, x), tolerance)
    assert not {"MulBackward0", "DivBackward0"} & set(cases.graph_nodes(fast(x)))


@pytest.mark.parametrize("smooth", [False, True])
def test_on_the_gpu_kernels(smooth, device, native, launches):
    fast, twin, x = pair(smooth, torch.float32, device)
    plain.assert_close(penalised(df, fast, x), penalised(plain, twin, x), 1e-4)
    assert "conv_weight_grad" in launches


def test_higher_orders_and_batched_gradients():
    fast, twin, x = pair(True, torch.float64)
    found = []
    for model in (fast, twin):
        leaves = [x, *model.parameters()]
        batched = torch.autograd.grad(
            model(x), leaves, torch.eye(2)[..., None].to(x), is_grads_batched=True
        )
        loss = model(x).sum()
        for wanted in (leaves, leaves[:1], leaves):
            grads = plain.grads(loss, wanted, create_graph=True)
            loss = sum(grad.sin().sum() for grad in grads)
        found.append([*batched, *grads])
    plain.assert_close(*found)


@pytest.mark.parametrize("backend", ["native", "aten"])
def test_gradients_after_a_step_are_those_of_the_old_weights(backend):
    fast, twin, x = pair(True, torch.float32)
    with df.use_backend(backend):
        loss = fast(x).sum()
    with torch.no_grad():
        for parameter in fast.parameters():
            parameter.neg_()
    truths = plain.grads(twin(x).sum(), [x, *twin.parameters()])
    plain.assert_close(plain.grads(loss, [x, *fast.parameters()]), truths, 1e-4)

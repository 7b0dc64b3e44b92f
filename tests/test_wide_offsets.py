"""Tensors of more than 2^31 elements. The interpreter runs only the programs at their far end."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from dudley_fast.backends import backend_for
from dudley_fast.backends.gpu.kernels import conv_weight_grad
from dudley_fast.backends.gpu.kernels.epilogue import apply_epilogue
from dudley_fast.plan.geometry import Geometry
from dudley_fast.specs import Epilogue, Layer

from .support import interpreter, plain

GEOMETRY = Geometry(16, 16, 1, 2, 1, 1, 0, 1, 1, 2)
BATCH = 2**31 // (16 * 8 * 8) + 2


@pytest.fixture
def huge(device):
    """Makes images whose last sample lies past 2^31. On the CPU, no other pages are touched."""

    def make():
        tensor = torch.empty(BATCH, 8, 8, 16, dtype=torch.float16, device=device).movedim(3, 1)
        (tensor if tensor.is_cuda else tensor[-4:]).zero_()
        tensor[-1] = torch.randn(16, 8, 8)
        return tensor

    on_cpu = device.type == "cpu"
    with interpreter.last_programs_only(2) if on_cpu else contextlib.nullcontext():
        yield make


def test_the_convs(huge, launches, monkeypatch):
    x, dy = huge(), huge()
    w, backend = torch.randn(GEOMETRY.weight_shape).to(x), backend_for(x)
    (filters,) = backend.prepare([Layer(GEOMETRY, None, w)], x.dtype)
    x64, dy64, w64 = x[-1:].double(), dy[-1:].double(), w.double()
    options = {"padding": GEOMETRY.padding, "dilation": GEOMETRY.dilation}

    y, mask, *_ = backend.conv(
        x, filters, GEOMETRY, Epilogue(slope=0.5, keep_mask=True, planar=True)
    )
    assert plain.error(y[-1:], F.leaky_relu(F.conv2d(x64, w64, **options), 0.5)) < 1e-3
    gates = torch.where(y[-1:] > 0, 1, 0.5)
    del y
    gating = Epilogue(slope=0.5, mask=mask)
    dx = backend.input_grad(dy, filters, GEOMETRY, (8, 8), gating).values[-1:].clone()
    assert plain.error(dx, gates * conv2d_input(x64.shape, w64, dy64, **options)) < 1e-3
    assert plain.error(apply_epilogue(dy, gating).values[-1:], gates * dy64) < 1e-3

    monkeypatch.setattr(conv_weight_grad, "split_length", lambda *_: 64)
    partials = backend.weight_grad(x, dy, GEOMETRY, with_bias=True)
    assert plain.error(partials.weight[-1], conv2d_weight(x64, w.shape, dy64, **options)) < 1e-5
    assert plain.error(partials.bias[-1], dy64.sum((0, 2, 3))) < 1e-5
    assert {"conv_forward", "conv_input_grad", "conv_weight_grad", "epilogue"} <= set(launches)


def test_the_ends_of_r1(huge):
    x, g = huge(), huge()
    c, e = torch.rand(2, BATCH, device=x.device)
    backend = backend_for(x)
    assert plain.error(backend.squared_norms(g)[-1], g[-1].double().square().sum()) < 1e-6
    truth = c[-1] * x[-1].double() + 2 * e[-1] * g[-1].double()
    assert plain.error(backend.tangent_seed(x, g, c, e)[-1], truth) < 1e-3

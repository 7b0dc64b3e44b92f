"""Where a Function would gain nothing on aten, eager's own calls run, with our layers' promises."""

import pytest
import torch
from torch import nn

import dudley_fast as df
from dudley_fast.convert.copying import copied

from .support import cases, plain

LAYERS = {
    "1d": (lambda **o: df.WNConv1d(4, 6, 3, 2, 1, groups=2, **o), (2, 4, 9)),
    "2d": (lambda **o: df.WNConv2d(4, 6, 3, dilation=2, bias=False, **o), (2, 4, 7, 6)),
    "transposed 1d": (lambda **o: df.WNConvTranspose1d(4, 6, 3, 2, 1, **o), (2, 4, 5)),
    "transposed 2d": (lambda **o: df.WNConvTranspose2d(4, 6, 3, 2, (0, 1), **o), (2, 4, 3, 3)),
    "linear": (lambda **o: df.WNLinear(4, 6, **o), (3, 4)),
}


@pytest.fixture(autouse=True)
def _on_aten():
    with df.use_backend("aten"):
        yield


def runs_as_eager(y):
    return not {"Stack", "Normalise"} & set(cases.graph_nodes(y))


def three_orders(layer, x):
    """The result is written to, as that of our layers may be."""
    leaves = [x.detach().requires_grad_(), *layer.parameters()]
    found = [layer(leaves[0]).mul_(2)]
    loss = found[0].sin().sum()
    for _ in range(3):
        found += (grads := plain.grads(loss, leaves, create_graph=True))
        loss = sum(grad.div(10).sin().sum() for grad in grads)
    return found


@pytest.mark.parametrize("zero_filter", [False, True])
@pytest.mark.parametrize("slope", [None, 0.0, 0.2])
@pytest.mark.parametrize("name", LAYERS)
def test_a_small_layer_gives_what_its_function_gives(name, slope, zero_filter):
    build, shape = LAYERS[name]
    layer, x = build(negative_slope=slope), torch.randn(shape) / 4
    layer.weight_v.data[1] *= not zero_filter
    found, truths = three_orders(layer, x), three_orders(copied(layer).double(), x.double())
    assert runs_as_eager(found[0])
    assert not runs_as_eager(truths[0])
    assert all(each.isfinite().all() for each in found)
    compared = -3 if zero_filter else None  # its norm's curvature is a matter of convention
    plain.assert_close(found[:compared], truths[:compared], 1e-4)
    with torch.no_grad():
        plain.assert_close([2 * layer(x)], truths[:1], 1e-5)


@pytest.mark.parametrize("of_weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("of_input", [torch.contiguous_format, torch.channels_last])
def test_the_result_and_the_gradient_have_the_inputs_format(of_input, of_weights):
    layer = df.WNConv2d(4, 6, 3, negative_slope=0.2).to(memory_format=of_weights)
    x = torch.randn(2, 4, 5, 5).to(memory_format=of_input).requires_grad_()
    y = layer(x)
    assert runs_as_eager(y)
    assert all(t.is_contiguous(memory_format=of_input) for t in (y, *plain.grads(y.sum(), [x])))


def test_a_function_serves_where_a_penalty_would_be_slow_or_fail_without_it():
    large, x = nn.Sequential(nn.Conv2d(64, 64, 3)), torch.randn(4, 64, 20, 20)
    assert not runs_as_eager(df.WNConv2d(64, 64, 3, groups=8)(x[:1, :, :3, :3]))
    assert not runs_as_eager(df.WNConvTranspose2d(64, 1, 3, 2, 1, 1)(x[:1, :, :3, :3]))
    assert not runs_as_eager(df.accelerate(large)(x.requires_grad_()))


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm2d(4), nn.BatchNorm2d(4, momentum=None), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_normalised_model_runs_as_in_eager(norm, layout):
    twin = nn.Sequential(nn.Conv2d(3, 4, 3), copied(norm), nn.ReLU())
    fast, x = df.accelerate(copied(twin)), torch.randn(2, 3, 6, 6).to(memory_format=layout)
    y, truth = fast(x), twin(x)
    assert runs_as_eager(y)
    assert y.stride() == truth.stride()
    found, truths = (
        [out, *plain.grads(out.sin().sum(), model.parameters()), *model.buffers()]
        for out, model in ((y, fast), (truth, twin))
    )
    torch.testing.assert_close(found, truths, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ((24, 32, 3, 1, (4, 1), (4, 1)), (8, 24, 16, 64)),
        ((8, 34, 3, 1, (2, 1), (2, 1), 2), (1, 8, 5, 31)),
        ((64, 32, (1, 7), 2, (0, 15), (1, 5)), (8, 64, 1, 64)),
        ((34, 64, (1, 11), 3, (0, 20), (1, 4)), (8, 34, 1, 129)),
    ],
)
def test_weight_gradients_that_onednn_gets_wrong_are_right(options, shape, dtype):
    layer = df.WNConv2d(*options)
    x, twin = torch.randn(shape).to(memory_format=torch.channels_last), copied(layer).double()
    with torch.autocast("cpu", dtype, dtype != torch.float32):
        y = layer(x)
    dy = torch.randn_like(y)
    truths = plain.grads(twin(x.double()), twin.parameters(), dy.double())
    plain.assert_close(plain.grads(y, layer.parameters(), dy), truths, 0.02)


@pytest.mark.parametrize(
    ("options", "shape", "dtype"),
    [
        ((1, 32, 3, (1, 3), 1), (3, 1, 5, 3), torch.float32),
        ((32, 3, 3, (2, 4), 1), (4, 32, 4, 2), torch.bfloat16),
    ],
)
def test_a_stride_that_barely_fits_the_image(options, shape, dtype):
    """oneDNN reads memory that it never wrote, so that is filled first."""
    layer = df.WNConv2d(*options).to(memory_format=torch.channels_last)
    truth, x = plain.twin(layer, torch.float64), torch.randn(shape)
    x = x.as_strided(shape, (x[0].numel(), 1, shape[1] * shape[3], shape[1]))
    for _ in range(10):
        [torch.full((size,), 1e30) for size in (100, 300, 1000, 3000, 9000)]
        with df.use_backend("aten"), torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            y = layer(x)
        found = [
            [each, *plain.grads(each.sin().sum(), model.parameters())]
            for each, model in ((y.float(), layer), (truth(x.double()), truth))
        ]
        plain.assert_close(*found, 1e-5 if dtype == torch.float32 else 5e-2)

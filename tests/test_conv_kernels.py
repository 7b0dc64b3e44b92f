"""The three conv kernels and their epilogue: every tile, on seeded random geometries."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from dudley_fast.backends import backend_for
from dudley_fast.backends.gpu.kernels.conv_weight_grad import bias_grad
from dudley_fast.backends.gpu.kernels.epilogue import apply_epilogue
from dudley_fast.backends.gpu.kernels.indexing import divisor
from dudley_fast.backends.gpu.kernels.tiles import ALL_TILES
from dudley_fast.layout import channels_last
from dudley_fast.plan.geometry import Geometry
from dudley_fast.specs import Epilogue, Layer

from .support import cases, plain

# A few roundings. Operands are exact in their dtype, except that TF32 rounds them.
LIMITS = {"ieee": 1e-6, "tf32": 6e-4, "bf16": 4e-3, "fp16": 5e-4}
CONFIGURATIONS = [
    (name, tile) for name in LIMITS for tile in ALL_TILES.get(name, ALL_TILES["half"])
]


def label(value):
    return value if isinstance(value, str) else "x".join(map(str, value[:3]))


def check_passes(geometry, shape, name, tile, device, planar):
    dtype, size = cases.DTYPES[name], shape[2:]
    out_shape = (shape[0], geometry.out_channels, *geometry.output_size(size))
    shapes = shape, geometry.weight_shape, out_shape, (geometry.out_channels,)
    x, w, dy, bias = (torch.randn(each).to(device, dtype) for each in shapes)
    scale = torch.randn(len(x)).to(device)
    x = x if planar else channels_last(x)
    backend = backend_for(x)
    (filters,) = backend.prepare([Layer(geometry, None, w)], dtype)
    options = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
    x64, w64, dy64, bias64 = (tensor.double() for tensor in (x, w, dy, bias))
    scale64 = scale.double().view(-1, 1, 1, 1)

    activation = Epilogue(bias=bias, slope=0.2, keep_mask=True, planar=planar)
    y, mask, *_ = backend.conv(x, filters, geometry, activation, tile)
    z = F.conv2d(x64, w64, None, *options)
    assert plain.error(y, F.leaky_relu(z + bias64.view(-1, 1, 1), 0.2)) < LIMITS[name]

    tangent = Epilogue(bias=bias, sample_scale=scale, slope=0.5, mask=mask)
    truth = (z + scale64 * bias64.view(-1, 1, 1)) * torch.where(y > 0, 1, 0.5)
    assert (
        plain.error(backend.conv(x, filters, geometry, tangent, tile).values, truth) < LIMITS[name]
    )

    signs = apply_epilogue(x, Epilogue(slope=1.0, keep_mask=True)).mask
    gating = Epilogue(slope=0.25, mask=signs, moments=True, planar=planar)
    dx, _, moments, *_ = backend.input_grad(dy, filters, geometry, size, gating, tile)
    truth = conv2d_input(shape, w64, dy64, *options) * torch.where(x > 0, 1, 0.25)
    assert plain.error(dx, truth) < LIMITS[name]
    sums = torch.stack([dx.double(), dx.double().square()]).sum((1, 3, 4))
    assert plain.error(moments.sum(1), sums) < 1e-6

    tile = None if tile and tile.slices > 1 else tile  # the weight gradient splits otherwise
    partials = backend.weight_grad(x, dy, geometry, True, scale, tile=tile)
    truth = conv2d_weight(x64, w.shape, dy64, *options)
    assert plain.error(partials.weight.sum(0), truth) < LIMITS["tf32" if name == "tf32" else "ieee"]
    assert plain.error(partials.bias.sum(0), (scale64 * dy64).sum((0, 2, 3))) < 1e-5
    u, delta = x.flip(1).contiguous(), dy.flip(2)
    both = backend.weight_grad(x, dy, geometry, True, scale, (u, delta), tile)
    truth += conv2d_weight(u.double(), w.shape, delta.double(), *options)
    assert plain.error(both.weight.sum(0), truth) < LIMITS["tf32" if name == "tf32" else "ieee"]
    assert plain.error(both.bias.sum(0), partials.bias.sum(0)) < 1e-5
    return len(partials.weight)


@pytest.mark.parametrize(("name", "tile"), CONFIGURATIONS, ids=label)
def test_random_geometries(name, tile, device, precision, launches):
    precision("tf32" if name == "tf32" else "ieee")
    for trial in range(2):
        seed = 2 * CONFIGURATIONS.index((name, tile)) + trial
        geometry, (batch, *sample) = cases.random_conv(seed)
        # A handful of values would measure one rounding's luck, and their own cancellation.
        values = geometry.out_channels * math.prod(geometry.output_size(sample[1:]))
        shape = max(batch, 16 // values), *sample
        check_passes(geometry, shape, name, tile, device, planar=trial == 0)
    assert {"conv_forward", "conv_input_grad", "conv_weight_grad"} <= set(launches)


@pytest.mark.parametrize(("name", "tile"), [c for c in CONFIGURATIONS if c[0] != "fp16"], ids=label)
def test_several_tiles_each_way_with_ragged_edges(name, tile, device, precision):
    precision("tf32" if name == "tf32" else "ieee")
    # Inputs that fill whole steps, which makes the tap a scalar, and outputs that do not.
    aligned, ragged = 2 * max(tile.depth, tile.rows // 2), tile.columns + 8
    shape = (tile.rows // 12 + 1, aligned, 3, 5)
    check_passes(Geometry(aligned, ragged, 1, 2), shape, name, tile, device, planar=False)
    turned = Geometry(ragged, tile.depth, 2, 1, 2, 1)
    check_passes(turned, (2, ragged, 5, 3), name, tile, device, planar=False)


@pytest.mark.parametrize(
    ("geometry", "shape", "planar"),
    [
        (Geometry(3, 8, 4, 4, 2, 2, 1, 1), (2, 3, 6, 6), True),
        (Geometry(8, 5, 2, 3), (3, 8, 2, 3), False),
        (Geometry(5, 8, 2, 2, 2, 2), (3, 5, 2, 2), True),
        (Geometry(8, 8, 3, 3, 1, 1, 1, 1, groups=8), (1, 8, 3, 3), False),
        (Geometry(2, 3, 1, 1, 3, 2, 2, 0), (2, 2, 4, 4), False),
        (Geometry(2, 3, 3, 3, 2, 4, 1, 3, 2, 6), (1, 2, 7, 9), False),
    ],
    ids=["first layer", "covering", "covering, planar", "depthwise", "skipping", "shared factors"],
)
def test_special_geometries(geometry, shape, planar, device):
    check_passes(geometry, shape, "ieee", None, device, planar)


@pytest.mark.parametrize("name", ["ieee", "bf16"])
def test_the_weight_gradient_is_split_over_many_pixels(name, device):
    assert check_passes(Geometry(2, 3, 2, 1), (3, 2, 15, 14), name, None, device, False) > 1


def test_the_bias_gradient_alone(device, launches):
    dy, scale = torch.randn(3, 37, 10, 10).to(device), torch.randn(3).to(device)
    partials = bias_grad(dy, scale)
    assert len(partials) > 1
    assert (
        plain.error(partials.sum(0), (dy.double() * scale.view(3, 1, 1, 1)).sum((0, 2, 3))) < 1e-6
    )
    assert launches == ["bias_grad"]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_tf32_is_unbiased_and_keeps_nan_and_infinity(device, precision):
    precision("tf32")
    geometry = Geometry(32, 8)
    x, w = torch.rand(4, 32, 4, 4).to(device), torch.rand(8, 32, 1, 1).to(device)
    x[0, 0, 0, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    x[0, 0, 0, 1] = torch.inf
    backend = backend_for(x)
    (filters,) = backend.prepare([Layer(geometry, None, w)], x.dtype)
    y = backend.conv(x, filters, geometry, Epilogue()).values
    assert y[0, :, 0, 0].isnan().all()
    assert y[0, :, 0, 1].isposinf().all()
    ratios = y[1:] / F.conv2d(x[1:].double(), w.double())
    assert ratios.std() > 1e-5
    assert abs(ratios.mean() - 1) < 1e-4  # truncation would give 7e-4


@pytest.mark.filterwarnings("ignore:invalid value")
def test_relu_selects_as_torch_does(device, launches):
    x = torch.tensor([-torch.inf, -1, 0, 1, torch.inf, torch.nan, 2, -2], device=device)
    x = x.view(1, 8, 1, 1).requires_grad_()
    dy, truth = torch.full_like(x, torch.inf), F.relu(x)
    y, mask, *_ = apply_epilogue(x.detach(), Epilogue(slope=0.0, keep_mask=True))
    torch.testing.assert_close(y, truth, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(backend_for(x).gate(dy, mask, 0.0), plain.grads(truth, [x], dy)[0])
    assert launches == ["epilogue"] * 2


def test_division_by_a_reciprocal_is_exact():
    dice = random.Random(0)
    sizes = [*range(2, 70), *(2**k + d for k in range(7, 31) for d in (-1, 0, 1)), 2**31 - 1]
    for size in sizes + [dice.randrange(2, 2**31) for _ in range(200)]:
        _, factor, shift = divisor(size)
        assert -(2**31) <= factor < 0
        last = (2**31 - 1) // size * size
        for index in (0, size - 1, size, last - 1, last, 2**31 - 1):
            assert (index * (factor % 2**32)) >> (32 + shift) == index // size


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU checks with compute-sanitizer")
def test_the_interpreter_catches_an_overrun():
    x = torch.randn(2, 8, 2, 2)
    with pytest.raises(Exception, match="out of bounds"):
        apply_epilogue(x, Epilogue(bias=torch.randn(7)))

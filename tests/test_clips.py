"""3-D convs, as a drop-in layer and in captured critics."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import dudley_fast as df
from dudley_fast.measuring import profiled_events

from .support import cases, plain
from .test_layers import derivatives

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:only 0%")


class Plain(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = copy.deepcopy(layer).double()

    def forward(self, x):
        m = self.layer
        options = m.stride, m.padding, m.dilation, m.groups
        y = F.conv3d(x.double(), plain.normalised(m.weight_v, m.weight_g), m.bias, *options)
        return plain.activated(y, m.negative_slope)


def drawn(seed):
    dice = random.Random(seed)
    groups = dice.choice((1, 1, 2))
    channels = [groups * dice.choice((8, 9) if groups > 1 else (1, 3, 8)) for _ in range(2)]
    kernel, stride, padding, dilation = (
        dice.choices(each, k=3) for each in ((1, 2, 3), (1, 2, 3), (0, 1), (1, 1, 2))
    )
    kernel[2] = 2  # a normalised filter of one number has no gradient
    stride, padding = (1, "same") if seed % 5 == 4 else (stride, padding)
    options = kernel, stride, padding, dilation, groups, seed % 7 > 0
    layer = cases.shaken(
        df.WNConv3d(*channels, *options, negative_slope=(0.2, None, 0.0)[seed % 3])
    )
    x = torch.randn(dice.randint(1, 2), channels[0], *(dice.randint(5, 6) for _ in range(3)))
    if seed % 4 == 3:
        return layer.to(memory_format=torch.channels_last_3d), x.to(
            memory_format=torch.channels_last_3d
        )
    return layer, x


@pytest.mark.parametrize("seed", range(16))
def test_a_layer_matches_pytorch_to_the_third_order(seed):
    layer, x = drawn(seed)
    truth, x = Plain(layer), x.requires_grad_()
    for _ in range(3):  # the last is a replay
        with df.use_backend("native"):
            plain.assert_close(derivatives(layer, x, 1), derivatives(truth, x, 1), 1e-4)
    x = x.detach().double().requires_grad_()
    plain.assert_close(derivatives(layer.double(), x, 3), derivatives(truth, x, 3))
    assert "Stack" in cases.graph_nodes(layer(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    "options",
    [((3, 1, 1), (2, 1, 1), (2, 0, 0), (2, 1, 1)), ((1, 3, 2), (1, 2, 1), (0, 1, 1), 1)],
    ids=["along time", "frame by frame"],
)
def test_a_conv_that_needs_no_windows_runs_on_the_cpu_kernels(options, groups, layout):
    layer = cases.shaken(df.WNConv3d(16, 32, *options, groups, negative_slope=0.2))
    x = torch.randn(2, 16, 5, 3, 4).to(memory_format=layout).requires_grad_()
    with df.use_backend("native"):
        for _ in range(5):  # the last is a replay
            plain.assert_close(derivatives(layer, x, 2), derivatives(Plain(layer), x, 2), 1e-4)
        ops = {event.name() for event in profiled_events(lambda: derivatives(layer, x, 2))}
        assert layer(x).is_contiguous(memory_format=layout)
    assert not [name for name in ops if "conv" in name]


def test_a_wide_layer_is_folded_on_the_cpu_kernels():
    layer, x = df.WNConv3d(3, 64, 4, 2, 1), torch.randn(1, 3, 4, 4, 4)
    assert "Stack" in cases.graph_nodes(layer(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert "Stack" not in cases.graph_nodes(y := layer(x))
    assert y.dtype == torch.bfloat16


def test_cudnn_runs_between_our_kernels(device, launches):
    layer = cases.shaken(df.WNConv3d(2, 4, 3, 2, 1, negative_slope=0.2)).to(device)
    x = torch.randn(2, 2, 3, 4, 3, device=device, requires_grad=True)
    plain.assert_close(derivatives(layer, x, 1), derivatives(Plain(layer), x, 1), 1e-4)
    assert {"weight_norm", "epilogue", "weight_norm_backward"} <= set(launches)


@pytest.mark.parametrize(
    ("shape", "options", "layout"),
    [
        ((2, 4, 4, 5, 6), {"padding": 1, "padding_mode": "replicate"}, torch.contiguous_format),
        ((2, 4, 4, 5, 6), {"stride": (2, 1, 1)}, torch.channels_last_3d),
        ((4, 4, 5, 6), {"padding": "valid"}, torch.contiguous_format),
        ((2, 4, 4, 5, 6), {"groups": 2}, torch.contiguous_format),
        ((0, 4, 4, 5, 6), {}, torch.contiguous_format),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_layer_is_a_drop_in_from_the_same_seed(shape, options, layout, backend, monkeypatch):
    monkeypatch.setenv("DUDLEY_FAST_BACKEND", backend)
    torch.manual_seed(1)
    layer = df.WNConv3d(4, 6, 3, **options)
    torch.manual_seed(1)
    stock, x = (
        weight_norm(nn.Conv3d(4, 6, 3, **options)),
        torch.randn(shape).to(memory_format=layout),
    )
    torch.testing.assert_close(layer(x), stock(x), check_stride=x.numel() > 0)
    layer.load_state_dict(cases.shaken(stock).state_dict())
    folded, compiled = df.fold(layer), torch.compile(layer, backend="eager", fullgraph=True)
    assert type(folded) is nn.Conv3d
    torch.testing.assert_close(
        [layer(x).relu_(), folded(x), compiled(x)], [stock(x).relu(), *[stock(x)] * 2]
    )


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 2, 2, 4, 4), "2 frames"),
        ((1, 5, 4, 4, 4), "5 channels.*takes 2"),
        ((1, 2, 4, 2, 4), "too small"),
        ((2, 4, 4), "5 dimensions"),
    ],
)
def test_errors_name_their_cause(shape, message):
    with pytest.raises(ValueError, match=message):
        df.WNConv3d(2, 32, 3)(torch.ones(shape))


class Critic(nn.Module):
    def __init__(self, width, norm=nn.Identity):
        super().__init__()
        self.first = weight_norm(nn.Conv3d(2, width, 3, 2, 1))
        self.block, self.norm = nn.Conv3d(width, width, (1, 3, 3), 1, (0, 1, 1)), norm(width)
        self.main = df.WNConv3d(width, width, (2, 1, 1), negative_slope=0.1)
        self.side, self.head = nn.Conv3d(width, width, (2, 1, 1)), nn.Linear(12 * width, 1)

    def forward(self, x):
        x = F.leaky_relu(self.first(x), 0.2, True)
        features = F.leaky_relu(self.norm(x + self.block(x)), 0.1)
        x = (self.main(features) + self.side(features)) / 2
        return self.head(x.flatten(1)), features


def check_critic(twin, x, tolerance, calls):
    fast = df.accelerate(copy.deepcopy(twin))
    for batch in [*[2] * calls, 3]:
        clips, found = torch.randn_like(x[:batch]).requires_grad_(), []
        *ours, features = df.scores_and_r1(fast, clips, has_aux=True)
        theirs = plain.scores_and_r1(lambda x: twin(x)[0], clips)
        for model, (h, q) in (fast, ours), (twin, theirs):
            loss = h.sin().sum() + q.sum() + model(clips)[1].square().sum()
            grads = plain.grads(loss, [clips, *model.parameters()])
            found.append([h, q, torch.cat([g.flatten() for g in grads])])
            found[-1] += [buffer.double() for buffer in model.buffers()]
        plain.assert_close(*found, tolerance)
        assert features.stride() == twin(clips)[1].stride() == fast(clips)[1].stride()
    return df.explain(fast, x, has_aux=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("auto", torch.float64), ("native", torch.float32), ("aten", torch.float32)],
)
def test_a_captured_critic_keeps_the_closed_form_and_its_features_formats(backend, dtype, layout):
    x = torch.randn(3, 2, 5, 4, 6).to(dtype, memory_format=layout)
    with df.use_backend(backend):
        found = check_critic(Critic(8).to(dtype), x, 1e-9 if dtype.itemsize == 8 else 1e-4, 3)
    assert (found.closed_form, found.fused_share) == (True, 1)
    assert found.layers[0].work == "weight norm + conv3d + bias + LeakyReLU(0.2)"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("norm", [nn.BatchNorm3d, nn.InstanceNorm3d, partial(nn.GroupNorm, 2)])
def test_the_norms_of_clips_are_fused(norm, dtype):
    x = torch.randn(3, 2, 5, 4, 6, dtype=dtype)
    found = check_critic(Critic(8, norm).to(dtype), x, 1e-9 if dtype.itemsize == 8 else 1e-4, 3)
    assert "Norm + LeakyReLU(0.1)" in found.layers[1].work


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm3d])
def test_a_critic_on_the_gpu_kernels(norm, device, launches):
    check_critic(Critic(4, norm).to(device), torch.randn(3, 2, 5, 4, 6, device=device), 1e-4, 0)
    assert "epilogue" in launches
    assert ("normalise_tangent" in launches) == (norm is nn.BatchNorm3d)


def test_bfloat16_weight_gradients_on_fewer_frames_than_taps():
    """oneDNN's own are wrong."""
    layer, x = df.WNConv3d(32, 16, 4, 1, (2, 1, 1)), torch.randn(4, 32, 3, 12, 4)
    truth = Plain(layer)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    dy = torch.randn_like(y)
    truths = plain.grads(truth(x), truth.parameters(), dy.double())
    plain.assert_close(plain.grads(y, layer.parameters(), dy), truths, 3e-2)

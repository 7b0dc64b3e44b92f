"""Transposed convs, as drop-in layers and as steps of a plan."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import dudley_fast as df
from dudley_fast import dispatch
from dudley_fast.plan.geometry import Geometry
from dudley_fast.plan.plans import Output, plan_of
from dudley_fast.plan.steps import ConvStep

from .support import cases, plain
from .test_layers import derivatives


class Plain(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = copy.deepcopy(layer).double()

    def forward(self, x):
        m, conv = self.layer, F.conv_transpose1d if self.layer.axes == 1 else F.conv_transpose2d
        options = m.stride, m.padding, m.output_padding, m.groups, m.dilation
        y = conv(x.double(), plain.normalised(m.weight_v, m.weight_g), m.bias, *options)
        return plain.activated(y, m.negative_slope)


def drawn(seed, widths):
    dice = random.Random(seed)
    axes, groups = 1 + seed % 2, dice.choice((1, 1, 2))
    channels = [groups * dice.choice(widths) for _ in range(2)]
    kernel, stride, dilation = (
        dice.choices(each, k=axes) for each in ((2, 3, 4), (1, 2, 3), (1, 2))
    )
    extra = [dice.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    kind = df.WNConvTranspose1d if axes == 1 else df.WNConvTranspose2d
    options = kernel, stride, dice.randint(0, 1), extra, groups, seed % 5 > 0, dilation
    layer = cases.shaken(kind(*channels, *options, negative_slope=(0.2, None, 0.0)[seed % 3]))
    x = torch.randn(2, channels[0], *(dice.randint(3, 6) for _ in range(axes)))
    return layer, x.to(memory_format=torch.channels_last) if seed % 4 == 3 else x


@pytest.mark.parametrize("seed", range(24))
def test_layers_match_pytorch_to_the_third_order(seed):
    layer, x = drawn(seed, (1, 2, 5))
    layer, x = layer.double(), x.double().requires_grad_()
    for orders in (1, 2 if any(layer.output_padding) else 3):  # torch has no third there
        plain.assert_close(derivatives(layer, x, orders), derivatives(Plain(layer), x, orders))


def check_in_float32(layer, x, calls):
    for _ in range(calls):
        x = torch.randn_like(x).requires_grad_()
        values, truths = (derivatives(model, x, 1) for model in (layer, Plain(layer)))
        plain.assert_close(values, truths, 1e-4)
    return values[0]


@pytest.mark.parametrize("seed", range(16))
def test_on_the_cpu_kernels(seed):
    layer, x = drawn(seed, (3, 16, 24))
    with df.use_backend("native"):
        y = check_in_float32(layer, x, calls=4)
    pads = zip(layer.output_padding, layer.stride, strict=True)
    assert ("Stack" in cases.graph_nodes(y)) == all(extra < stride for extra, stride in pads)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3)])
def test_on_the_gpu_kernels(shape, device, launches):
    layer = cases.shaken(df.WNConvTranspose2d(3, 8, 3, 2, negative_slope=0.2)).to(device)
    check_in_float32(layer, torch.randn(2, 3, *shape, device=device), calls=1)
    assert {"conv_input_grad", "conv_forward", "conv_weight_grad", "bias_grad"} <= set(launches)


@pytest.mark.parametrize("closed_form", [True, False])
def test_r1_through_a_transposed_step(closed_form):
    steps = (
        ConvStep(Geometry(4, 3, 3, 3, 2, 2), 0.2, True, True, (1, 0)),
        ConvStep(Geometry(4, 1, 6, 5), None, False, True),
    )
    plan, shapes = plan_of(steps, (Output(1, 1),)), ((3, 4, 3, 3), (3, 1, 1, 1), 4, (1, 4, 6, 5), 1)
    x, *parameters = inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 3, 2, 2), *shapes)
    ]

    def eager(x):
        v, g, bias, *last = parameters
        y = F.conv_transpose2d(x, plain.normalised(v, g), bias, 2, 0, (1, 0))
        return F.conv2d(F.leaky_relu(y, 0.2), *last).flatten()

    ours = dispatch.scores_and_r1_of_plan(plan, x, parameters, 2)
    if not closed_form:
        ours = plain.scores_and_r1(lambda x: dispatch.run_plan(plan, x, parameters)[0], x)
    plain.assert_close(
        *(
            [h, q, *plain.grads(h.sin().sum() + q.sqrt().sum(), inputs)]
            for h, q in (ours, plain.scores_and_r1(eager, x))
        )
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "shape", "size"),
    [
        (df.WNConvTranspose2d, nn.ConvTranspose2d, (2, 4, 3, 5), None),
        (df.WNConvTranspose2d, nn.ConvTranspose2d, (4, 3, 5), (5, 10)),
        (df.WNConvTranspose1d, nn.ConvTranspose1d, (2, 4, 5), (2, 6, 9)),
        (df.WNConvTranspose1d, nn.ConvTranspose1d, (0, 4, 5), None),
    ],
)
def test_a_layer_is_a_drop_in_from_the_same_seed(ours, theirs, shape, size):
    arguments = 4, 6, 3, 2, 1, 1, 2, True, 1, "zeros", "cpu", torch.float64
    torch.manual_seed(1)
    layer = ours(*arguments)
    torch.manual_seed(1)
    stock, x = weight_norm(theirs(*arguments)), torch.randn(shape, dtype=torch.float64)
    torch.testing.assert_close(layer(x, size), stock(x, size))
    layer.load_state_dict(cases.shaken(stock).state_dict())
    folded, compiled = df.fold(layer), torch.compile(layer, backend="eager", fullgraph=True)
    assert type(folded) is theirs
    torch.testing.assert_close([layer(x), folded(x), compiled(x)], [stock(x)] * 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: df.WNConvTranspose1d(2, 2, 3, 2, output_padding=2), "output_padding"),
        (lambda: df.WNConvTranspose1d(2, 2, 3, padding="same"), "padding"),
        (lambda: df.WNConvTranspose1d(2, 2, 3, padding_mode="reflect"), "padding_mode"),
        (lambda: df.WNConvTranspose1d(2, 3, 3)(torch.ones(1, 3, 4)), "3 channels.*takes 2"),
        (lambda: df.WNConvTranspose1d(2, 3, 3)(torch.ones(1, 2, 4), [9]), "output_size"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

"""Critics written as functions of a few layers, random ones, and their comparison with eager."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_leaves

import dudley_fast as df
from dudley_fast.convert.copying import copied

from . import cases, plain


class Around(nn.Module):
    """`middle(self, x)` between a first conv and a head. It gets N x 4 x 6 x 6 values."""

    def __init__(self, middle, **members):
        super().__init__()
        self.first = parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
        self.conv, self.head = nn.Conv2d(4, 4, 3, padding=1), nn.Linear(4, 1)
        self.middle = middle
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        x = self.middle(self, F.leaky_relu(self.first(x), 0.2))
        return self.head(F.leaky_relu(x, 0.3).mean((2, 3)))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        return 3 * ctx.saved_tensors[0] ** 2 * dy


def pair(model):
    """An accelerated float64 model, and its eager twin."""
    model = cases.shaken(model).double()
    twin = copied(model)
    return df.accelerate(model), twin


def images(batch=3, shape=(3, 8, 8)):
    return torch.randn(batch, *shape, dtype=torch.float64, requires_grad=True)


def logits(output):
    return output[0] if isinstance(output, tuple) else output


def everything(scores_and_r1, model, x):
    """Outputs, R1, their gradients, and the buffers afterwards."""
    torch.manual_seed(1)
    inputs = [x, *(p for p in model.parameters() if p.requires_grad)]
    outputs = tree_leaves(model(x))
    first_order = plain.grads(sum(value.sin().sum() for value in outputs), inputs)
    scores, r1 = scores_and_r1(lambda x: logits(model(x)), x)
    loss = F.softplus(scores).sum() + (r1 + 0.1).sqrt().sum()
    buffers = [buffer.double() for buffer in model.buffers()]
    return outputs, r1, [scores, r1, *first_order, *plain.grads(loss, inputs), *buffers]


def compare(fast, twin, x):
    """Asserts that all is as in eager. Returns the autograd nodes behind the output and R1."""
    outputs, r1, ours = everything(df.scores_and_r1, fast, x)
    true_outputs, _, truths = everything(plain.scores_and_r1, twin, x)
    plain.assert_close([*outputs, *ours], [*true_outputs, *truths])
    for value, truth in zip(outputs, true_outputs, strict=True):
        assert value.is_contiguous() == truth.is_contiguous()
    return set(cases.graph_nodes(outputs[0])) | set(cases.graph_nodes(r1))


def overwrite_a_view(m, x):
    y = m.conv(x)
    y[:, :2].mul_(2)
    return y


def add_in_place(m, x):
    y = m.conv(x)
    y += x
    return y.relu_()


def pad_and_scale(m, x):
    x = F.pad(x, (1, 1, 1, 1), "reflect")
    return F.leaky_relu(F.conv2d(x, m.conv.weight * 0.7) + m.conv.bias[:, None, None], 0.1) * 1.4


def blur_as_rows(m, x):
    batch, channels, height, width = x.shape
    rows = F.conv2d(x.reshape(-1, 1, height, width), m.conv.weight[:1, :1], m.conv.bias[:1], 1, 1)
    return rows.view(batch, channels, height, width)


def minibatch_deviation(m, x):
    return x + (x.var(0, unbiased=False) + 1e-3).sqrt().mean()


# Steps that keep N x 4 x H x W, and whether each allows the closed form.
STEPS = [
    (lambda m, x: F.leaky_relu(m.conv(x), 0.2, True), True),
    (lambda m, x: (m.conv(F.relu(x)) + x) / math.sqrt(2), True),
    (lambda m, x: 0.5 - m.conv(x).abs(), True),
    (lambda m, x: F.interpolate(F.avg_pool2d(m.conv(x), 2), scale_factor=2, mode="bilinear"), True),
    (lambda m, x: F.max_pool2d(m.conv(x), 3, 1, 1), True),
    (lambda m, x: torch.cat(m.conv(x).chunk(2, 1)[::-1], 1), True),
    (lambda m, x: m.conv(x).transpose(2, 3), True),
    (lambda m, x: F.dropout(m.conv(x), 0.3), True),
    (add_in_place, True),
    (pad_and_scale, True),
    (blur_as_rows, True),
    (overwrite_a_view, False),
    (minibatch_deviation, False),
    (lambda m, x: F.silu(m.conv(x)), False),
    (lambda m, x: m.conv(x) * x, False),
    (lambda m, x: m.conv(x).flip(0), False),
]


class Step(nn.Module):
    def __init__(self, function, conv):
        super().__init__()
        self.function, self.conv = function, conv

    def forward(self, x):
        return self.function(self, x)


def random_critic(seed):
    """A critic, and whether it qualifies for the closed form."""
    dice = random.Random(seed)
    chosen = dice.choices(STEPS, [3 if linear else 1 for _, linear in STEPS], k=dice.randint(2, 5))
    norms = [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda conv: conv,
    ]

    def conv_for(function):
        if function in (pad_and_scale, blur_as_rows):
            return nn.Conv2d(4, 4, 3)
        dilation, groups = dice.choice((1, 2)), dice.choice((1, 2, 4))
        return dice.choice(norms)(nn.Conv2d(4, 4, 3, 1, dilation, dilation, groups))

    steps = nn.Sequential(*(Step(function, conv_for(function)) for function, _ in chosen))
    return Around(lambda m, x: m.steps(x), steps=steps), all(linear for _, linear in chosen)

"""The library's models and losses, rebuilt from stock PyTorch alone, and the error measures."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

import dudley_fast as df


def normalised(v, g):
    # Written out, because torch's own weight norm fails gradgradcheck.
    return g * v / v.square().sum(tuple(range(1, v.ndim)), keepdim=True).sqrt()


def activated(y, slope):
    if slope == 0:
        return F.relu(y).clone()  # our layers' results may be written to, and ReLU's may not
    return y if slope is None else F.leaky_relu(y, slope)


class PlainLayer(nn.Module):
    def __init__(self, layer, normalise):
        super().__init__()
        self.normalise = normalise
        self.bias, self.weight_g, self.weight_v = layer.bias, layer.weight_g, layer.weight_v
        self.slope = layer.negative_slope
        self.options = ()
        if not isinstance(layer, df.WNLinear):
            self.options = layer.stride, layer.padding, layer.dilation, layer.groups

    def forward(self, x):
        op = {2: F.linear, 3: F.conv1d, 4: F.conv2d}[self.weight_v.ndim]
        y = op(x, self.normalise(self.weight_v, self.weight_g), self.bias, *self.options)
        return activated(y, self.slope)


class PlainSequence(nn.ModuleList):
    """Not a Sequential, so that the library cannot recognise it."""

    def forward(self, x):
        for module in self:
            x = module(x)
        return x


def twin(model, dtype=None, normalise=normalised):
    """An independent copy that runs none of the library's code."""

    def plain(module):
        if isinstance(module, nn.Sequential):
            return PlainSequence(map(plain, module))
        if isinstance(module, df.WNConv1d | df.WNConv2d | df.WNLinear):
            return PlainLayer(module, normalise)
        return module

    return plain(copy.deepcopy(model)).to(dtype)


def stock_twin(model):
    """A twin on torch's own weight norm, whose error is the yardstick in low precision."""
    return twin(model, normalise=torch._weight_norm)


def scores_and_r1(critic, x):
    x = x if x.requires_grad else x.detach().requires_grad_()
    scores = critic(x)
    (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return scores, slopes.square().flatten(1).sum(1)


def bounded(h, bound):
    return {"tanh": torch.tanh, "softplus": F.logsigmoid}.get(bound, torch.clone)(h)


def head(
    real,
    fake,
    r1,
    bound="linear",
    gamma=0.5,
    multiplier=None,
    dv_weight=1.0,
    r1_weight=1.0,
    norm="rms",
):
    """loss, gap, bound penalty, variance and mean R1."""
    real, fake = bounded(real, bound).flatten(), bounded(fake, bound).flatten()
    f = torch.cat([real, fake])
    if bound is None:
        penalty = f.sum() * 0
    elif bound == "softplus":
        penalty = (f - math.log(0.5)).square().mean()
    else:
        penalty = (f.norm() / (len(f) ** 0.5 if norm == "rms" else 1) - gamma) ** 2
    if multiplier is None:
        multiplier = 10 if bound == "tanh" else 1
    gap = real.mean() - fake.mean()
    variance = (real - real.mean()).square().mean() + (fake - fake.mean()).square().mean()
    loss = -gap + multiplier * penalty + dv_weight * variance + r1_weight * r1.mean()
    return loss, gap, penalty, variance, r1.mean()


def critic_loss(critic, real, fake, **settings):
    scores, r1 = scores_and_r1(critic, real)
    return head(scores, critic(fake), r1, **settings)[0]


def grads(output, inputs, seed=None, **options):
    return torch.autograd.grad(output, list(inputs), seed, materialize_grads=True, **options)


def error(value, truth):
    """Relative to the truth's norm. NaN compares as too large."""
    value, truth = value.detach().double().cpu(), truth.detach().double().cpu()
    assert value.shape == truth.shape
    relative = ((value - truth).norm() / truth.norm().clamp_min(1e-30)).item()
    return math.inf if math.isnan(relative) else relative


def assert_close(values, truths, tolerance=1e-9):
    for index, (value, truth) in enumerate(zip(values, truths, strict=True)):
        # A gradient that is zero in exact arithmetic has no relative error.
        if truth.norm() < 1e-12:
            assert value.norm() < tolerance, index
        else:
            assert error(value, truth) < tolerance, index


def assert_within_twice(errors, yardsticks):
    """Rows are trials and columns are quantities. Roundings are luck, so trials are pooled."""
    ours, theirs = (torch.tensor(rows).square().mean(0).sqrt() for rows in (errors, yardsticks))
    assert (ours <= 2 * theirs).all(), f"ratios to PyTorch's own error: {ours / theirs}"


def with_derivatives(y, leaves, seeds, second_order):
    """`y` and its gradients for the first seed; if asked, also batched ones and second ones."""
    found = [y, *torch.autograd.grad(y, leaves, seeds[0], retain_graph=True)]
    if second_order:
        found += torch.autograd.grad(y, leaves, seeds, True, is_grads_batched=True)
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        found += torch.autograd.grad(sum(each.square().sum() for each in first), leaves)
    return found

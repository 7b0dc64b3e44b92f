"""Seeded random shapes, and small networks."""

import random

import torch
from torch import nn

import dudley_fast as df
from dudley_fast.plan.geometry import Geometry

DTYPES = {
    "ieee": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def random_conv(seed, widths=(1, 2, 3, 5, 8), spare=5):
    """A geometry and an input shape that fits it."""
    dice = random.Random(seed)
    groups = dice.choice((1, 1, 2, 3))
    channels = [groups * dice.choice(widths) for _ in range(2)]
    kernel, stride, padding, dilation = (
        [dice.choice(options) for _ in range(2)]
        for options in ((1, 2, 3, 4), (1, 1, 2, 2, 3), (0, 1, 2), (1, 1, 2, 3))
    )
    size = [
        max(1, d * (k - 1) + 1 - 2 * p) + dice.randrange(spare)
        for k, p, d in zip(kernel, padding, dilation, strict=True)
    ]
    geometry = Geometry(*channels, *kernel, *stride, *padding, *dilation, groups)
    return geometry, (dice.randint(1, 3), channels[0], *size)


def shaken(model):
    """With gains that differ from the norms, as after training."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("weight_g", "original0")):
                parameter.mul_(torch.empty_like(parameter).uniform_(1, 2.5))
    return model


def layer_for(geometry, **options):
    shape = geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, geometry.groups
    return shaken(df.WNConv2d(geometry.in_channels, geometry.out_channels, *shape, **options))


def tiny_critic(width=4):
    """The paper's critic in small, for 3 x 8 x 8 images."""
    return shaken(
        df.accelerate(
            nn.Sequential(
                df.WNConv2d(3, 2 * width, 4, 2, 1, negative_slope=0.2),
                df.WNConv2d(2 * width, width + 1, 4, 2, 1, negative_slope=0.2),
                df.WNConv2d(width + 1, width, 2),
                nn.Flatten(),
                nn.Linear(width, 2 * width),
                nn.ReLU(),
                nn.Linear(2 * width, 1),
            )
        )
    )


def tiny_generator(width=3):
    """The paper's generator in small: 5 numbers to a 3 x 8 x 8 image."""
    return df.accelerate(
        nn.Sequential(
            nn.Flatten(),
            nn.Unflatten(1, (5, 1, 1)),
            nn.ConvTranspose2d(5, 8, 2, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.ConvTranspose2d(8, width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False),
            nn.Tanh(),
        )
    )


def graph_nodes(tensor):
    """The names of the autograd nodes behind `tensor`."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [below for below, _ in node.next_functions]
    return [node.name().removesuffix("Backward") for node in seen]

"""Ragged convs for the CPU kernels, and their passes there and in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from dudley_fast.backends.cpu.backend import CpuBackend, load_cpu_extension
from dudley_fast.plan.geometry import Geometry
from dudley_fast.specs import Epilogue, Layer

from . import cases, plain

BUILDS = "AVX-512", "AVX2", "portable"


def backend_of(build):
    extension = load_cpu_extension()
    if build not in extension.builds:
        pytest.skip(f"this CPU lacks {build}")
    return CpuBackend(extension, build, forced=True)


# One axis's kernel, stride and dilation.
ON_IMAGES = (4, 2, 1), (4, 2, 1), (3, 1, 1), (4, 1, 1), (3, 2, 1), (5, 2, 1), (3, 1, 2), (7, 1, 1)
ON_SOUND = (3, 1, 5), (7, 1, 3), (11, 1, 1), (5, 1, 1), (5, 3, 1), (9, 2, 1), (16, 8, 1), (41, 4, 1)


def winograd_shape(dice):
    """On images, spectrograms, sound, or sound folded by a period."""
    square, long = dice.choice(ON_IMAGES), dice.choice(ON_SOUND)
    side, length = dice.randint(12, 30), long[1] * dice.randint(60, 300)
    axes, size = dice.choice(
        [
            *[((square, square), (side, dice.randint(12, 30)))] * 3,
            ((square, (9, dice.choice((1, 2)), 1)), (side, dice.randint(20, 60))),
            (((1, 1, 1), long), (1, length)),
            (((1, 1, 1), long), (1, length)),
            ((long, (1, 1, 1)), (length, dice.choice((2, 3)))),
        ]
    )
    groups, (kernel, stride, dilation) = dice.choice((1, 1, 2)), zip(*axes, strict=True)
    channels = [groups * dice.choice((16, 21, 32, 45, 136 // groups)) for _ in range(2)]
    padding = [dice.choice((0, 1, 1, 2)) * d * (k - 1) // 2 for k, _, d in axes]
    geometry = Geometry(*channels, *kernel, *stride, *padding, *dilation, groups)
    return geometry, (dice.choice((1, 2, 3, 5, 13)), channels[0], *size)


def thin_shape(dice, mirrored=False):
    channels = [dice.choice((1, 3, 3, 6)), dice.choice((8, 19, 32, 70))][:: -1 if mirrored else 1]
    kernels = [(4, 4), (4, 4), (3, 3), (5, 1), (1, 15), (3, 9)]
    # A normalised filter of one number has no gradient, and so no relative error.
    kernel = dice.choice(kernels + [(1, 1)] * (channels[0] > 1))
    stride = [1 if mirrored else dice.randint(1, min(side, 4)) for side in kernel]
    padding = [dice.randrange(side) for side in kernel]
    size = dice.randint(30, 99), dice.randint(30, 99)
    return Geometry(*channels, *kernel, *stride, *padding), (dice.randint(1, 5), channels[0], *size)


def by_lane_shape(seed):
    """Groups of 1, 2, 4 or 8 channels, or a few outputs."""
    geometry, (batch, _, *size) = cases.random_conv(seed, spare=40)
    width, kernel_w = 16 * (1 + seed % 3), geometry.kernel_w + 1
    geometry = geometry._replace(in_channels=width, out_channels=width, groups=width >> seed % 5)
    if seed % 5 == 4:
        geometry = geometry._replace(in_channels=2 * width + seed % 2, out_channels=2, groups=1)
    return geometry._replace(kernel_w=kernel_w), (batch, geometry.in_channels, size[0], size[1] + 3)


def ragged_shape(seed):
    dice = random.Random(seed)
    if seed % 12 == 1:
        return by_lane_shape(seed)
    if seed % 4 == 1:
        return cases.random_conv(seed, widths=(1, 3, 8, 19, 40, 150), spare=25)
    return thin_shape(dice, mirrored=seed % 4 == 3) if seed % 4 else winograd_shape(dice)


def passes(backend, layer, x, dy, shared=False):
    shape, size = layer.geometry, tuple(x.shape[2:])
    (filters,) = backend.prepare([layer], torch.float32)
    if shared:
        filters = backend.shared_filters(filters, shape, x.shape)
    y = backend.conv(x, filters, shape, Epilogue(layer.bias, planar=dy.is_contiguous())).values
    dx = backend.input_grad(dy, filters, shape, size, Epilogue(planar=x.is_contiguous())).values
    return [y, dx, *backend.project([layer], [backend.weight_grad(x, dy, shape, True)])[0]]


def operands(geometry, shape):
    v, (g, bias) = torch.randn(geometry.weight_shape), torch.randn(2, geometry.out_channels)
    dy = torch.randn(shape[0], geometry.out_channels, *geometry.output_size(shape[2:]))
    return Layer(geometry, None, v, g.view(-1, 1, 1, 1), bias), torch.randn(shape), dy


def exact_passes(layer, x, dy):
    shape = layer.geometry
    x, v, g, bias = (t if t is None else t.double().requires_grad_() for t in (x, *layer[2:5]))
    options = shape.stride, shape.padding, shape.dilation, shape.groups
    y = F.conv2d(x, v if g is None else plain.normalised(v, g), bias, *options)
    return [y, *plain.grads(y, [t for t in (x, v, g, bias) if t is not None], dy.double())]


def blotched(shape, background):
    """Images with a blotch of noise each, and for each pixel a number that equal ones share."""
    samples, channels, height, width = shape
    rows, columns = torch.arange(height)[:, None], torch.arange(width)
    kinds = {
        "zeros": 0 * (rows + columns),
        "flat": 0 * (rows + columns) + 1,
        "stripes": (rows + columns) % 3,
        "tiles": rows % 6 * 6 + columns % 6,
    }[background].repeat(samples, 1, 1)
    for image in kinds:
        top, left = torch.randint(height, ()), torch.randint(width, ())
        blotch = (rows - top).abs().maximum((columns - left).abs()) < 3
        image[blotch] = 36 + torch.arange(blotch.sum())
    colours = torch.randn(36 + 25, channels)
    numbers = torch.randint(1, 2**20, (len(colours),))
    colours[0], numbers[0] = 0, 0
    return colours[kinds].permute(0, 3, 1, 2), numbers[kinds][:, None]

"""The first call warns, once, if less than half of its work is fused."""

import warnings

import pytest
import torch
from torch import nn

import dudley_fast as df

from .support.critics import Around, Cube


def volumes(m, x):
    return m.wide(x[:, :, None])[:, :4, 0]


def behind_a_break(m, x):
    import math  # noqa: F401  (so that it cannot be cut)

    return m.wide(Cube.apply(x)[:, :, None])[:, :4, 0]


def upsampler():
    return nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.Tanh(), nn.ConvTranspose2d(4, 8, 3, output_padding=1, dilation=2)
    )


MOSTLY_UNFUSED = {
    "in a graph": lambda: Around(volumes, wide=nn.ConvTranspose3d(4, 64, 1)),
    "at a break": lambda: Around(behind_a_break, wide=nn.ConvTranspose3d(4, 64, 1)),
    "in a Sequential": upsampler,
}


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(each.message) for each in caught if "are fused" in str(each.message)]


@pytest.mark.parametrize("name", MOSTLY_UNFUSED)
def test_the_warning_gives_the_share_that_explain_does(name):
    model, x = df.accelerate(MOSTLY_UNFUSED[name]()), torch.randn(2, 3, 8, 8)
    assert not warnings_of(lambda: df.explain(model, x))
    (message,) = warnings_of(lambda: [model(x), model(x)])
    assert f"only {int(100 * df.explain(model, x).fused_share)}% of" in message


def test_a_model_that_is_mostly_fused_does_not_warn():
    model = df.accelerate(Around(volumes, wide=nn.ConvTranspose3d(4, 4, 1)))
    assert not warnings_of(lambda: model(torch.randn(2, 3, 8, 8)))

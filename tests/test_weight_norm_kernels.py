"""Preparing and projecting filters: Triton's kernels and those of csrc/ meet the same checks."""

import pytest
import torch

from dudley_fast.backends import backend_for

from .support import filters

DTYPES = [
    (torch.float32, torch.float32),
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
]


@pytest.mark.parametrize(("stored", "computed"), DTYPES)
def test_tritons_kernels(stored, computed, device, precision, launches):
    precision("tf32")
    layers = filters.awkward_layers(stored, device)
    filters.check(backend_for(layers[0].v), layers, computed)
    assert launches == ["weight_norm"] * len(layers) + ["weight_norm_backward"] * len(layers)


@pytest.mark.parametrize(("stored", "computed"), DTYPES)
def test_the_extension_takes_one_launch_for_all_layers(stored, computed, device, precision, native):
    precision("tf32")
    layers = filters.awkward_layers(stored, device)
    filters.check(backend_for(layers[0].v), layers, computed)
    assert native.launches == ["prepare_filters", "project_grads"]


def test_the_extension_takes_more_layers_than_one_launch_holds(device, native):
    layers = [
        filters.layer((1, 2, 1, 1), torch.float32, device, normalised=False) for _ in range(35)
    ]
    filters.check(backend_for(layers[0].v), layers, torch.float32)

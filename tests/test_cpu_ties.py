"""The CPU kernels keep eager's exact zeros, its ties and its infinities, Winograd's included."""

import random

import pytest
import torch
from torch import nn

import dudley_fast as df
from dudley_fast.backends.cpu.backend import CpuBackend
from dudley_fast.binding import forget_bindings
from dudley_fast.layout import channels_last
from dudley_fast.plan.geometry import Geometry
from dudley_fast.specs import Epilogue, Layer

from .support import plain
from .support.cpu import (
    BUILDS,
    ON_SOUND,
    backend_of,
    blotched,
    exact_passes,
    operands,
    passes,
    ragged_shape,
    winograd_shape,
)

WINOGRAD = [(4, 2), (3, 1), (4, 1), (5, 2)]


@pytest.fixture(params=BUILDS)
def backend(request):
    return backend_of(request.param)


def bare_operands(geometry, shape):
    layer, x, dy = operands(geometry, shape)
    return layer._replace(g=None, bias=torch.zeros_like(layer.bias)), x, dy


def winograd_operands(backend, kernel, stride, padding=1):
    geometry = Geometry(20, 35, kernel, kernel, stride, stride, padding, padding)
    assert backend.needs(geometry, (3, 20, 30, 32)).method == "winograd"
    return bare_operands(geometry, (3, 20, 30, 32))


def results(backend, layer, x, dy):
    return [each for each in passes(backend, layer, x, dy) if each is not None]


def rounds_unlike_direct(backend, layer, x, dy):
    """Where y and dx are Winograd's. One pruned filter makes a pass direct, to compare with."""
    pruned = layer.v.clone()
    pruned[0, 0] = 0
    ours, direct = (passes(backend, each, x, dy)[:2] for each in (layer, layer._replace(v=pruned)))
    return [(a != b)[:, 1:].float() for a, b in zip(ours, direct, strict=True)]


def window_numbers(geometry, x_numbers, dy_numbers):
    """For each pixel of y and of dx, a whole number that is the same where its terms are."""
    lone = geometry._replace(in_channels=1, out_channels=1, groups=1)
    weights = torch.randint(1, 2**20, lone.weight_shape)
    return exact_passes(Layer(lone, None, weights), x_numbers, dy_numbers)[:2]


def assert_tied(images, numbers):
    for image, keys in zip(images.flatten(2), numbers.detach().flatten(1), strict=True):
        kinds = keys.unique(return_inverse=True)[1]
        examples = torch.zeros_like(kinds).scatter_(0, kinds, torch.arange(len(kinds)))
        assert torch.equal(image, image[:, examples[kinds]])
        assert not image[:, keys == 0].any()


@pytest.mark.parametrize("seed", range(40))
def test_equal_windows_give_equal_results_and_zeros_give_zeros(seed, backend):
    geometry, shape = ragged_shape(seed) if seed < 16 else winograd_shape(random.Random(seed))
    layer, x, dy = bare_operands(geometry, (2, *shape[1:]))
    for background in ("zeros", "flat", "stripes", "tiles"):
        (x, x_numbers), (dy, dy_numbers) = (blotched(each.shape, background) for each in (x, dy))
        layout = torch.Tensor.contiguous if seed % 2 else channels_last
        found = results(backend, layer, layout(x), layout(dy))
        plain.assert_close(found[:3], exact_passes(layer, x, dy)[:3], 1e-5)
        for pair in zip(found, window_numbers(geometry, x_numbers, dy_numbers), strict=False):
            assert_tied(*pair)


@pytest.mark.parametrize(("kernel", "stride"), WINOGRAD)
@pytest.mark.parametrize("padding", [0, 3, 5])
def test_ties_at_the_edge_and_in_the_padding(kernel, stride, padding, backend):
    layer, x, dy = winograd_operands(backend, kernel, stride, padding)
    numbers = [torch.randint(1, 2**20, each[:, :1].shape) for each in (x, dy)]
    for each in (x, dy, *numbers):
        each[0, :, -1] = each[0, :, -1, :1]
        each[1, :, :, -1] = each[1, :, :1, -1]
    found = results(backend, layer, x, dy)
    plain.assert_close(found, exact_passes(layer, x, dy), 1e-5)
    for pair in zip(found, window_numbers(layer.geometry, *numbers), strict=False):
        assert_tied(*pair)


@pytest.mark.parametrize(("kernel", "stride"), WINOGRAD)
def test_winograd_still_serves_what_does_not_repeat(kernel, stride, backend):
    layer, x, dy = winograd_operands(backend, kernel, stride)
    x[1, :, 12:], dy[1, :, 6:] = 1, 0
    x[2], dy[2] = (blotched(each[:1].shape, "flat")[0] for each in (x, dy))
    x[2, 0, 0, 0] = dy[2, 0, 0, 0] = torch.inf
    for changed in rounds_unlike_direct(backend, layer, x, dy):
        assert changed[0].mean() > 0.8
        assert changed[1, :, :4].mean() > 0.8
        assert not changed[1, :, -6:-3, 3:-3].any()
        assert not changed[2].any()


@pytest.mark.parametrize("side", [16, 32, 64])
def test_an_upsampled_image_keeps_winograd(side, backend):
    layer, x, dy = bare_operands(Geometry(16, 16, 3, 3, 1, 1, 1, 1), (1, 16, side, side))
    x = nn.functional.interpolate(x[..., ::2, ::2], side)
    assert rounds_unlike_direct(backend, layer, x, dy)[0].mean() > 0.8


@pytest.mark.parametrize(("kernel", "stride"), WINOGRAD)
@pytest.mark.parametrize("kind", ["masked", "whole numbers"])
def test_filters_that_give_zeros_of_their_own(kernel, stride, kind, backend):
    layer, x, dy = winograd_operands(backend, kernel, stride)
    if kind == "masked":
        layer.v[:, :, 1:] = x[:, :, ::3] = dy[:, :, ::3] = 0
    else:
        for each in (layer.v, x, dy):
            each.sign_()
    for ours, truth in zip(
        results(backend, layer, x, dy)[:2], exact_passes(layer, x, dy), strict=False
    ):
        assert (truth == 0).any()
        assert torch.equal(ours == 0, truth == 0)


@pytest.mark.parametrize("samples", [3, 30])
def test_large_filters_that_are_masked_only_near_their_end(samples, backend):
    """They are looked through while the pass runs, which is then done again."""
    geometry = Geometry(128, 160, 3, 3, 1, 1, 1, 1)
    layer, x, dy = bare_operands(geometry, (samples, 128, 12, 12))
    assert backend.needs(geometry, x.shape)[1::2] == ("winograd", 0)
    layer.v[-1, :, 1:] = x[:, :, ::3] = 0
    ours, truth = results(backend, layer, x, dy)[0], exact_passes(layer, x, dy)[0]
    assert (truth == 0).any()
    assert torch.equal(ours == 0, truth == 0)
    pruned = layer.v.clone()
    pruned[0, 0] = 0
    assert torch.equal(ours[:, 1:], results(backend, layer._replace(v=pruned), x, dy)[0][:, 1:])


@pytest.mark.parametrize(("kernel", "stride"), WINOGRAD)
def test_a_tap_whose_inputs_and_deltas_never_meet_has_no_gradient(kernel, stride, backend):
    layer, x, dy = winograd_operands(backend, kernel, stride)
    x, dy = (each * (torch.rand_like(each) < 0.03) for each in (x, dy))
    ours, truth = results(backend, layer, x, dy)[2], exact_passes(layer, x, dy)[2]
    assert (truth == 0).sum() > 100
    assert not ours[truth == 0].any()
    plain.assert_close([ours], [truth], 1e-5)


@pytest.mark.parametrize(("kernel", "stride", "dilation"), ON_SOUND)
def test_sound_that_falls_almost_silent_and_then_wholly(kernel, stride, dilation, backend):
    geometry = Geometry(64, 64, 1, kernel, 1, stride, 0, kernel // 2, 1, dilation)
    layer, x, dy = bare_operands(geometry, (2, 64, 1, 600 * stride))
    assert backend.needs(geometry, x.shape).method == "winograd"
    loudness = torch.tensor([1e-9, 1, 0, 1, 1e-9] * 4).repeat_interleave(30 * stride + 1)
    x *= loudness[: x.shape[3]]
    dy *= torch.arange(dy.shape[3]) % 50 == 0
    (y, dx, _, _), (true_y, true_dx, _, _) = (
        results(backend, layer, x, dy),
        exact_passes(layer, x, dy),
    )
    assert torch.equal(y == 0, true_y == 0)
    assert torch.equal(dx == 0, true_dx == 0)
    assert (y.sign() == true_y.sign())[true_y.abs() > 1e-12].float().mean() > 1 - 3e-5


@pytest.mark.parametrize(("kernel", "stride"), WINOGRAD)
def test_a_small_result_beside_large_ones_has_its_own_sign(kernel, stride, backend):
    layer, x, dy = winograd_operands(backend, kernel, stride)
    x[:, :, 11:] *= 1e-9
    (filters,) = backend.prepare([layer], x.dtype)
    kept = backend.conv(x, filters, layer.geometry, Epilogue(slope=0.0, keep_mask=True)).mask
    truth = exact_passes(layer, x, dy)[0]
    assert (kept == (truth > 0))[truth.abs() > 1e-12].all()


@pytest.mark.parametrize("seed", range(28))
@pytest.mark.parametrize("spoilt", ["x", "dy", "weight"])
def test_infinities_and_nan_reach_no_further_than_in_eager(seed, spoilt, backend):
    geometry, shape = ragged_shape(seed) if seed < 16 else winograd_shape(random.Random(seed))
    layer, x, dy = bare_operands(geometry, (3, *shape[1:]))
    target = {"x": x, "dy": dy, "weight": layer.v}[spoilt]
    target[-1, -1, -1, -1] = torch.inf
    for value in (torch.nan, -torch.inf, torch.inf):
        target.view(-1)[torch.randint(target.numel(), ())] = value
    for ours, truth in zip(results(backend, layer, x, dy), exact_passes(layer, x, dy), strict=True):
        # Eager's own back ends differ on whether a padding's zero is multiplied, and gives NaN.
        known = ~truth.isnan()
        scale = truth.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(ours[known].double(), truth[known], rtol=0, atol=1e-4 * scale)
        assert spoilt != "x" or torch.equal(ours.isnan(), truth.isnan())


def flat_background_critic(kind):
    def layer(*shape):
        if kind == "drop-in layers":
            return [df.WNConv2d(*shape, negative_slope=0.2)]
        return [nn.Conv2d(*shape, bias=kind != "no biases"), nn.LeakyReLU(0.2)]

    if kind == "no biases":
        stages = *layer(1, 32, 4, 2, 1), *layer(32, 64, 4, 2, 1)
    else:
        stages = *layer(1, 16, 3, 1, 1), *layer(16, 16, 3, 1, 1), nn.MaxPool2d(2)
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(4096, 1))


@pytest.mark.parametrize("kind", ["no biases", "max pooling", "drop-in layers"])
def test_r1_on_a_flat_background(kind, monkeypatch):
    methods, original = [], CpuBackend.conv

    def conv(backend, x, filters, geometry, epilogue):
        methods.append(backend.serves(geometry) and backend.needs(geometry, x.shape).method)
        return original(backend, x, filters, geometry, epilogue)

    def gradients(critic, x, scores_and_r1):
        scores, r1 = scores_and_r1(critic, x.requires_grad_())
        weights = [each for each in critic.parameters() if each.ndim > 1]
        slopes = plain.grads(scores.sum(), [x], retain_graph=True)
        return [r1, *slopes, *plain.grads(r1.sum(), weights)]

    forget_bindings()
    monkeypatch.setattr(CpuBackend, "conv", conv)
    critic = flat_background_critic(kind)
    x = blotched((4, 1, 32, 32), "zeros" if kind == "no biases" else "flat")[0]
    # In float32, because torch's float64 conv is a matrix product that may break ties itself.
    truths = gradients(plain.twin(critic), x, plain.scores_and_r1)
    if kind == "drop-in layers":
        ours = gradients(critic, x, plain.scores_and_r1)
    else:
        ours = gradients(df.accelerate(critic), x, df.scores_and_r1)
    assert "winograd" in methods
    plain.assert_close(ours, truths, 1e-5)

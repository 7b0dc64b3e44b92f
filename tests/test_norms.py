"""BatchNorm, InstanceNorm and GroupNorm on each back end, against torch's own in float64."""

import random
import subprocess
from pathlib import Path

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import dudley_fast as df
from dudley_fast import reference
from dudley_fast.backends.gpu.kernels import normalisation
from dudley_fast.dispatch import run_norm
from dudley_fast.layout import as_images, from_images, laid_out
from dudley_fast.plan.normalisation import NormStep
from dudley_fast.specs import Normalisation

from .support import cases, cpu, plain

pytestmark = pytest.mark.usefixtures("in_functions")

KINDS = "batch", "instance", "group", "frozen", "cumulative"


def norm_of(kind, channels, slope=0.2, groups=1, affine=(True, True), tracks=True):
    step = {
        "group": NormStep("group", 1e-3, slope=slope, groups=groups),
        "frozen": NormStep("batch", 1e-3, 0.3, slope, frozen=True),
        "cumulative": NormStep("batch", 1e-3, None, slope),
    }.get(kind) or NormStep(kind, 1e-3, 0.3, slope)
    vectors = [torch.randn(channels) if given else None for given in affine]
    if kind in ("frozen", "cumulative") or (tracks and kind != "group"):
        vectors += torch.randn(channels), torch.rand(channels) + 0.5
        vectors += [torch.tensor(2)] * (kind in ("batch", "cumulative"))
    return Normalisation(step, *vectors)


def drawn(kind, seed, widths, sides):
    dice = random.Random(f"{kind} {seed}")
    channels, axes = dice.choice(widths), dice.choice((2, 2, 1, int(kind == "instance")))
    groups = dice.choice([n for n in range(1, channels) if channels % n == 0] or [1])
    shape = dice.randint(1 if axes else 4, 5), channels, *dice.choices(sides, k=axes)
    affine = dice.choice([(True, True), (True, True), (False, False), (True, False), (False, True)])
    norm = norm_of(kind, channels, dice.choice((0.2, 0.0, None)), groups, affine, seed % 2 == 0)
    x = from_images(laid_out(as_images(torch.randn(shape) + 0.5), dice.random() < 0.3), len(shape))
    return x, norm, dice.random() < 0.3


def copied(x, norm, dtype, device, wide_vectors=False):
    def copy(tensor, dtype):
        kept = dtype if tensor.is_floating_point() else None
        return tensor.detach().to(device, kept, copy=True)

    of_vectors = torch.float32 if wide_vectors else dtype
    x, vectors = copy(x, dtype), [None if t is None else copy(t, of_vectors) for t in norm[1:]]
    leaves = [each.requires_grad_() for each in (x, *vectors[:2]) if each is not None]
    return x, Normalisation(norm.step, *vectors), leaves


def outcome(function, x, norm, dtype, device="cpu", **options):
    """The result, its gradients, those of a penalty on the input's, and the running statistics."""
    x, norm, leaves = copied(x, norm, dtype, device, **options)
    dy, u = (torch.arange(x.numel()).mul(k).sin().view(x.shape).to(x) for k in (1.7, 0.9))
    y = function(x, norm)
    first = torch.autograd.grad(y, leaves, dy, retain_graph=True)
    (dx,) = torch.autograd.grad(y, x, dy.requires_grad_(), create_graph=True)
    second = plain.grads(dx, [dy, *leaves], u)
    found = y, *first, dx, *second, *(each for each in norm[3:] if each is not None)
    return [each.detach().to("cpu", torch.float64) for each in found]


def fused(planar=False):
    def function(x, norm):
        y = run_norm(x, norm, planar)
        assert y.grad_fn.name() == "NormaliseBackward"
        assert y.is_contiguous() if planar else y.movedim(1, -1).is_contiguous()
        return y

    return function


def stock(x, norm):
    """torch's BatchNorm has no double backward for a bias without a weight."""
    if norm.weight is None:
        norm = norm._replace(weight=x.new_ones(x.shape[1]))
    return reference.stock_normalised(x.contiguous(), norm)


def check(x, norm, planar, dtype, tolerance, device="cpu", calls=1):
    truths = outcome(stock, x, norm, torch.float64)
    for _ in range(calls):  # the third is a replay
        found = outcome(fused(planar), x, norm, dtype, device)
        for k, (value, truth) in enumerate(zip(found, truths, strict=True)):
            assert (value - truth).abs().max() <= tolerance * (1 + truth.abs().max()), k


@pytest.fixture(params=cpu.BUILDS)
def cpu_kernels(request, monkeypatch):
    backend = cpu.backend_of(request.param)
    monkeypatch.setattr("dudley_fast.dispatch.backend_for", lambda x: backend)


@pytest.mark.parametrize("kind", KINDS)
def test_float64_matches_torch(kind):
    for seed in range(10):
        check(*drawn(kind, seed, (1, 4, 6, 9), range(2, 6)), torch.float64, 1e-11, calls=4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_twin_matches_torch(kind):
    for seed in range(4):
        x, norm, _ = drawn(kind, seed, (1, 4, 6, 9), range(2, 6))
        x, norm, _ = copied(x, norm, torch.float64, "cpu")
        torch.testing.assert_close(reference.normalised(x, norm), stock(x, norm))


@pytest.mark.parametrize("kind", KINDS)
def test_the_cpu_kernels_on_ragged_shapes(kind, cpu_kernels):
    for seed in range(8):
        case = drawn(kind, seed, (1, 3, 8, 16, 24, 35, 64, 72), (2, 3, 7, 8, 17, 20))
        check(*case, torch.float32, 2e-5, calls=4 if seed < 2 else 1)


@pytest.mark.parametrize("kind", KINDS[:4])
def test_the_cpu_kernels_give_the_same_bits_on_any_number_of_threads(kind):
    x, norm, before = (
        torch.randn(4, 24, 31, 30),
        norm_of(kind, 24, groups=4),
        torch.get_num_threads(),
    )
    results = []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            with df.use_backend("native"):
                results.append(outcome(fused(), x, norm, torch.float32))
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@pytest.mark.compiles
def test_the_cpu_kernels_are_clean_under_the_sanitizers(tmp_path):
    root, driver = Path(__file__).parents[1], tmp_path / "driver"
    sources = "csrc/cpu/norms.cpp csrc/cpu/pages.cpp tests/support/norms_driver.cpp -Icsrc/cpu"
    checked = "-std=c++17 -fopenmp -fsanitize=address,undefined -fno-sanitize-recover"
    options = f"{sources} {checked} -DDUDLEY_LANES=4 -DDUDLEY_NORMS=portable_norms".split()
    subprocess.run(["g++", *options, "-o", driver], cwd=root, check=True)
    assert subprocess.check_output(driver, text=True) == "60\n"


def check_a_large_mean(kind, device="cpu"):
    x = (torch.randn(2, 4, 24, 24) + 3000).contiguous(memory_format=torch.channels_last)
    x[:, :, 0, 0] -= 40  # as a padded corner stands out
    check(x, norm_of(kind, 4, None, groups=2), False, torch.float32, 1e-3, device)


@pytest.mark.parametrize("backend", ["native", "aten"])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_large_mean_does_not_drown_the_variance(kind, backend):
    with df.use_backend(backend):
        check_a_large_mean(kind)


def check_specials(kind, slope, device="cpu"):
    """Flat channels give exactly the bias, and NaN reaches no further than in torch."""
    x, norm = torch.randn(2, 6, 3, 5), norm_of(kind, 6, slope, groups=3, affine=(True, False))
    x[:, :2], x[0, 3, 1, 1] = 0.0, torch.inf if kind == "frozen" else torch.nan
    found = outcome(fused(), x, norm, torch.float32, device)
    for value, truth in zip(found[:4], outcome(stock, x, norm, torch.float64), strict=False):
        torch.testing.assert_close(value, truth, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("backend", ["native", "aten"])
@pytest.mark.parametrize("slope", [0.0, 0.2])
@pytest.mark.parametrize("kind", KINDS[:4])
def test_zeros_and_values_that_are_not_finite(kind, slope, backend):
    with df.use_backend(backend):
        check_specials(kind, slope)


@pytest.mark.parametrize("kind", KINDS)
def test_the_triton_kernels(kind, device, launches):
    for seed in range(3):
        case = drawn(kind, seed, (3, 8, 18), (2, 3, 7))
        check(*case, torch.float32, 2e-5, device, calls=1 if seed or kind != "batch" else 4)
    assert set(launches) == {"normalise", "normalise_backward", "normalise_tangent"}


@pytest.mark.parametrize(("kind", "groups"), [("batch", 1), ("instance", 1), ("group", 2)])
def test_the_triton_kernels_on_sums_in_parts(kind, groups, device, launches, monkeypatch):
    monkeypatch.setattr(normalisation, "MAX_TILES_ALONE", 1)
    monkeypatch.setattr(normalisation, "FULL_GRID", 1)
    check(
        torch.randn(2, 20, 17, 17),
        norm_of(kind, 20, groups=groups),
        False,
        torch.float32,
        2e-5,
        device,
    )
    assert launches.count("norm_sums") == 4


@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize(("kind", "slope"), [("batch", 0.0), ("group", 0.2), ("frozen", 0.0)])
def test_the_triton_kernels_on_hard_values(kind, slope, device):
    check_specials(kind, slope, device)
    if kind == "group":
        check_a_large_mean(kind, device)


def check_half_precision(kind, dtype, device="cpu"):
    x, norm = torch.randn(3, 8, 4, 4).to(dtype), norm_of(kind, 8, groups=2)
    truths = outcome(stock, x, norm, torch.float64)
    found = outcome(fused(), x, norm, dtype, device, wide_vectors=True)
    for value, truth in zip(found, truths, strict=True):
        assert (value - truth).norm() <= 4 * torch.finfo(dtype).eps * (1 + truth.norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_with_float32_parameters(kind, dtype):
    check_half_precision(kind, dtype)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("batch", torch.bfloat16), ("instance", torch.float16)]
)
def test_half_precision_on_triton(kind, dtype, device):
    check_half_precision(kind, dtype, device)


@pytest.mark.parametrize("kind", KINDS[:4])
def test_every_order_and_batched_gradients(kind):
    norm = norm_of(kind, 4, groups=2, tracks=False)
    _, norm, leaves = copied(torch.randn(3, 4, 2, 2), norm, torch.float64, "cpu")

    def function(x, weight, bias):
        return run_norm(x, norm._replace(weight=weight, bias=bias), False)

    def gradient(*leaves):
        return plain.grads(function(*leaves).sin().sum(), leaves[:1], create_graph=True)[0]

    assert "NormGradient" in cases.graph_nodes(gradient(*leaves))
    assert gradcheck(function, leaves, fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(function, leaves, fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(gradient, leaves, fast_mode=True)


def test_a_bias_may_change_before_the_backward_pass_and_a_weight_may_not():
    x, norm, leaves = copied(torch.randn(3, 4, 2, 2), norm_of("batch", 4), torch.float32, "cpu")
    y, truth = run_norm(x, norm, False), stock(x, norm)
    norm.bias.detach().add_(5)
    seed = torch.randn_like(y)
    plain.assert_close(*(plain.grads(each, leaves, seed) for each in (y, truth)), 1e-5)
    y = run_norm(x, norm, False)
    norm.weight.detach().add_(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("shape", "norm", "message"),
    [
        ((1, 4, 1, 1), norm_of("batch", 4), "more than 1 value per channel"),
        ((3, 4, 1), norm_of("instance", 4), "more than 1 spatial element"),
        ((3, 5, 2, 2), norm_of("batch", 4), "should contain 5 elements"),
        ((3, 4, 2, 2), norm_of("group", 4, groups=3), "divisible"),
        ((3, 4, 2, 2), norm_of("frozen", 4)._replace(running_var=None), "running_var"),
        ((3, 4, 2, 2), norm_of("batch", 4)._replace(bias=torch.ones(4).double()), "Double|dtype"),
    ],
)
def test_misfits_raise_torchs_own_errors(shape, norm, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        run_norm(torch.randn(shape), norm, False)

"""The C++ kernels of csrc/cpu: every build that this CPU runs, and the others' source."""

import platform
import random
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import dudley_fast as df
from dudley_fast.backends import backend_for
from dudley_fast.backends.cpu import CpuBackend, load_cpu_extension, wins
from dudley_fast.geometry import Geometry
from dudley_fast.specs import Epilogue, Layer

from .support import cases, plain

ROOT = Path(__file__).parents[1]


@pytest.fixture(params=["AVX-512", "AVX2", "portable"])
def backend(request):
    extension = load_cpu_extension()
    if request.param not in extension.builds():
        pytest.skip(f"this CPU lacks {request.param}")
    return CpuBackend(extension, request.param, lambda geometry: True)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def ragged_shape(seed):
    """Even seeds suit Winograd's kernels, and odd ones are of any geometry."""
    if seed % 2:
        return cases.random_conv(seed, widths=(1, 3, 8, 19, 40, 150), spare=25)
    dice = random.Random(seed)
    (kernel, stride), groups = dice.choice([(4, 2), (4, 2), (3, 1), (4, 1)]), dice.choice((1, 1, 2))
    channels = [groups * dice.choice((16, 21, 32, 45, 136)) for _ in range(2)]
    padding = dice.choices((0, 1, 1, 2), k=2)
    geometry = Geometry(*channels, kernel, kernel, stride, stride, *padding, groups=groups)
    return geometry, (dice.randint(1, 9), channels[0], dice.randint(9, 34), dice.randint(9, 34))


def passes(backend, layer, x, dy):
    shape, size = layer.geometry, tuple(x.shape[2:])
    (filters,) = backend.prepare([layer], torch.float32)
    y = backend.conv(x, filters, shape, Epilogue(bias=layer.bias)).values
    dx = backend.input_grad(dy, filters, shape, size, Epilogue()).values
    return [y, dx, *backend.project([layer], [backend.weight_grad(x, dy, shape, True)])[0]]


def operands(geometry, shape):
    v, (g, bias) = torch.randn(geometry.weight_shape), torch.randn(2, geometry.out_channels)
    dy = torch.randn(shape[0], geometry.out_channels, *geometry.output_size(shape[2:]))
    return Layer(geometry, None, v, g.view(-1, 1, 1, 1), bias), torch.randn(shape), dy


@pytest.mark.parametrize("seed", range(40))
def test_each_pass_is_within_1e_5_of_float64(seed, backend):
    geometry, shape = ragged_shape(seed)
    layer, x, dy = operands(geometry, shape)
    exact = [tensor.double().requires_grad_() for tensor in (x, *layer[2:])]
    options = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
    y = F.conv2d(exact[0], plain.normalised(*exact[1:3]), exact[3], *options)
    truths = [y, *plain.grads(y, exact, dy.double())]
    plain.assert_close(passes(backend, layer, x, dy), truths, 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_results_repeat_bit_for_bit_on_any_number_of_threads(seed, backend, threads):
    inputs, results = operands(*ragged_shape(seed)), []
    for count in (1, 2, 2, 5):
        threads(count)
        results.append(passes(backend, *inputs)[:4])  # the bias's sum is torch's
    assert all(
        torch.equal(a, b) for other in results for a, b in zip(results[0], other, strict=True)
    )


def iteration_errors():
    generator, critic = df.models.dudley_generator(32), cases.shaken(df.models.dudley_critic(32))
    real, noise = torch.randn(4, 3, 32, 32), torch.randn(4, 100)

    def gradients(generator, critic, critic_loss, dtype):
        fake = generator(noise.to(dtype))
        losses = critic_loss(critic, real.to(dtype), fake.detach()), critic(fake).mean()
        for loss, model in zip(losses, (critic, generator), strict=True):
            yield torch.cat([grad.flatten() for grad in plain.grads(loss, model.parameters())])

    twins = plain.twin(generator, torch.float64), plain.twin(critic, torch.float64)
    ours = gradients(generator, critic, lambda *a: df.DudleyLoss().critic(*a).loss, torch.float32)
    return list(map(plain.error, ours, gradients(*twins, plain.critic_loss, torch.float64)))


def test_the_papers_iteration_takes_these_kernels_and_matches_float64(monkeypatch):
    calls, run = [], CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda *args: calls.append(1) or run(*args))
    # The median, because a rounding may flip an activation, which is worth far more than itself.
    errors = torch.tensor([iteration_errors() for _ in range(7)]).median(0).values
    assert errors.max() < 1e-5
    assert len(calls) == 7 * 34  # forward passes and input gradients


def test_auto_chooses_by_the_geometry_alone():
    assert wins(Geometry(3, 32, 4, 4, 2, 2))
    assert not wins(Geometry(64, 64, 4, 4, groups=64))
    assert not wins(Geometry(100, 1000, is_linear=True))
    assert not isinstance(backend_for(torch.ones(1, dtype=torch.float64)), CpuBackend)


def test_a_tracer_sees_the_whole_computation():
    critic, (x, other) = cases.tiny_critic(), torch.randn(2, 2, 3, 8, 8)
    with torch.no_grad():
        torch.testing.assert_close(make_fx(critic)(x)(other), critic(other))


def test_autograds_zeros_that_have_no_memory():
    layer = df.WNConv2d(3, 1, 3, negative_slope=0.2)
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    assert not any(grad.any() for grad in plain.grads(layer(x).sgn().sum(), [x, layer.weight_v]))


def test_python_threads_run_their_kernels_side_by_side(backend):
    work = [operands(*ragged_shape(seed)) for seed in range(4)]
    expected, found = [passes(backend, *each) for each in work], {}

    def repeat(k):
        found[k] = [passes(backend, *work[k]) for _ in range(5)]

    workers = [threading.Thread(target=repeat, args=(k,)) for k in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for worker in workers:
            step(worker)
    for k, truths in enumerate(expected):
        torch.testing.assert_close(found[k], [truths] * 5)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "lanes",
    [
        pytest.param(4, marks=pytest.mark.exhaustive),
        8,
        pytest.param(16, marks=pytest.mark.exhaustive),
    ],
)
def test_clean_under_address_and_undefined_behaviour_sanitizers(lanes, tmp_path):
    """With 16 lanes this is the AVX-512 build's source, on whatever instructions are here."""
    sources = [ROOT / "csrc/cpu/kernels.cpp", ROOT / "csrc/cpu/scratch.cpp"]
    sources.append(ROOT / "tests/support/cpu_driver.cpp")
    options = (
        "-std=c++17 -O1 -fopenmp -Wno-psabi -fsanitize=address,undefined -fno-sanitize-recover"
    )
    native = ["-march=native"] if platform.machine() == "x86_64" else []
    build = f"-DDUDLEY_LANES={lanes}", "-DDUDLEY_KERNELS=portable_kernels", f"-I{ROOT}/csrc/cpu"
    command = ["g++", *options.split(), *native, *build, *sources, "-o", tmp_path / "driver"]
    subprocess.run(command, check=True)
    assert subprocess.check_output(tmp_path / "driver", text=True) == "all right\n"

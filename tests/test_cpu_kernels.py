"""The C++ kernels of csrc/cpu: every build that this CPU runs, and the others' source."""

import itertools
import platform
import subprocess
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import dudley_fast as df
from dudley_fast.backends import backend_for
from dudley_fast.backends.aten.backend import AtenBackend
from dudley_fast.backends.cpu.backend import CpuBackend, chosen_build
from dudley_fast.binding import forget_bindings
from dudley_fast.layout import channels_last
from dudley_fast.plan.geometry import Geometry
from dudley_fast.plan.plans import Sizes
from dudley_fast.specs import Epilogue, Layer

from .support import cases, plain
from .support.cpu import (
    BUILDS,
    backend_of,
    blotched,
    by_lane_shape,
    exact_passes,
    operands,
    passes,
    ragged_shape,
)

ROOT = Path(__file__).parents[1]
SEEDS = 80


@pytest.fixture(params=BUILDS)
def backend(request):
    return backend_of(request.param)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_ragged_shapes_take_every_route(backend):
    shapes = map(ragged_shape, range(SEEDS))
    problems = [backend.needs(geometry, shape) for geometry, shape in shapes]
    methods = Counter(problem.method for problem in problems)
    assert min(methods[name] for name in ("winograd", "direct", "thin", "mirrored")) >= 12
    assert {bool(p.panel_floats) for p in problems if p.method == "winograd"} == {False, True}


@pytest.mark.parametrize("seed", range(SEEDS + 30))
def test_each_pass_is_within_1e_5_of_float64(seed, backend):
    geometry, shape = ragged_shape(seed) if seed < SEEDS else by_lane_shape(seed)
    layer, x, dy = operands(geometry, shape)
    results = passes(backend, layer, x, dy)
    plain.assert_close(results, exact_passes(layer, x, dy), 1e-5)
    # Neither the layout nor reusing transforms changes a bit.
    others = [(channels_last(x), dy), (x, channels_last(dy)), map(channels_last, (x, dy))][seed % 3]
    assert all(map(torch.equal, results, passes(backend, layer, *others, shared=True)))


@pytest.mark.parametrize(
    ("geometry", "shape"),
    [
        (Geometry(300, 70), (33, 300, 1, 1)),
        (Geometry(24, 40, 4, 4), (21, 24, 4, 4)),
        (Geometry(32, 48), (3, 32, 15, 17)),
        (Geometry(32, 20, 1, 1, 2, 2), (2, 32, 9, 10)),
        (Geometry(32, 32, 1, 3, 1, 1, 0, 200, 1, 200), (1, 32, 1, 700)),
        (Geometry(16, 32, 1, 41, 1, 2, 0, 20, groups=4), (2, 16, 1, 500)),
        (Geometry(300, 280, 3, 3, 1, 1, 1, 1), (2, 300, 8, 7)),
        (Geometry(280, 300, 4, 4, 2, 2, 1, 1), (5, 280, 8, 8)),
        (Geometry(256, 512, 4, 4, 1, 1, 1, 1), (8, 256, 8, 8)),
        (Geometry(67, 128, 3, 3, 2, 2), (8, 67, 33, 17)),
        (Geometry(131, 64), (3, 131, 7, 9)),
        (Geometry(130, 256, 1, 7, 1, 1, 0, 3, groups=2), (2, 130, 1, 300)),
        (Geometry(32, 3, 4, 4, 2, 2, 1, 1), (2, 32, 12, 12)),
        (Geometry(1500, 1), (600, 1500, 1, 1)),
        (Geometry(70, 3, 4, 5), (9, 70, 4, 5)),
        (Geometry(40, 1), (1, 40, 30, 30)),
        (Geometry(300, 701), (13, 300, 1, 1)),
        (Geometry(64, 9), (1, 64, 1, 1)),
        (Geometry(37, 210, 5, 7), (5, 37, 5, 7)),
    ],
)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_linear_covering_pointwise_narrow_and_wide_layers(geometry, shape, layout, backend):
    layer, x, dy = operands(geometry, shape)
    found = passes(backend, layer, layout(x), layout(dy))
    plain.assert_close(found, exact_passes(layer, x, dy), 1e-5)


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_stride_far_past_the_image(dilation, backend):
    modest = Geometry(16, 16, 3, 3, 7, 7, 1, 1, dilation, dilation)
    layer, x, dy = operands(modest, (2, 16, 6, 6))
    huge = layer._replace(geometry=modest._replace(stride_h=2**40, stride_w=2**40))
    assert backend.serves(huge.geometry)
    plain.assert_close(passes(backend, huge, x, dy), exact_passes(layer, x, dy), 1e-5)


@pytest.mark.parametrize("reach", [2**15, 2**40])
def test_taps_too_far_apart_for_a_canvas_are_left_to_aten(reach, backend):
    geometry = Geometry(16, 16, 3, 3, 1, 1, *[reach] * 4)
    assert not backend.serves(geometry)
    assert not backend.serves_on(geometry, (1, 16, 5, 5))


@pytest.mark.parametrize("channels", [(3, 19), (40, 3), (2, 32), (33, 1)])
def test_planes_are_mixed_to_the_bits_of_channels_last(channels, backend):
    geometry = Geometry(*channels)
    layer, x, dy = operands(geometry, (2, channels[0], 35, 37))
    (filters,), scale = backend.prepare([layer], x.dtype), torch.randn(2)

    def results(layout, planar):
        epilogue = Epilogue(layer.bias, scale, slope=0.2, keep_mask=True, planar=planar)
        dx = backend.input_grad(layout(dy), filters, geometry, (35, 37), Epilogue(planar=planar))
        return *backend.conv(layout(x), filters, geometry, epilogue)[:2], dx.values

    assert all(map(torch.equal, results(torch.clone, True), results(channels_last, False)))
    plain.assert_close(passes(backend, layer, x, dy), exact_passes(layer, x, dy), 1e-5)


def test_filters_that_were_shared_for_other_tiles_are_transformed_again(backend):
    layer, x, _ = operands(Geometry(32, 32, 3, 3, 1, 1, 1, 1), (2, 32, 2, 600))
    (filters,) = backend.prepare([layer], x.dtype)
    shared = backend.shared_filters(filters, layer.geometry, (2, 32, 64, 64))
    assert shared.panels is not None
    results = (backend.conv(x, each, layer.geometry, Epilogue()) for each in (filters, shared))
    assert torch.equal(*(each.values for each in results))


@pytest.mark.parametrize("shape", [(2, 70, 19, 31), (3, 5, 2, 3)])
def test_changing_the_layout(shape, backend):
    x = torch.randn(shape)
    turned = backend.in_layout(x, planar=False)
    back = backend.in_layout(turned, planar=True)
    assert (turned.stride(), back.stride()) == (channels_last(x).stride(), x.stride())
    assert torch.equal(turned, x)
    assert torch.equal(back, x)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("gate", ["own signs", "mask", "other signs"])
def test_epilogues(seed, gate, backend):
    geometry, shape = ragged_shape(seed)
    layer, x, dy = operands(geometry, shape)
    (filters,), scale = backend.prepare([layer], torch.float32), torch.randn(len(x))

    planar, input_bias = seed // 4 % 2 == 1, torch.randn(geometry.in_channels)

    def forward(**settings):
        epilogue = Epilogue(layer.bias, scale, planar=planar, **settings)
        return backend.conv(x, filters, geometry, epilogue)

    def backward(**settings):
        epilogue = Epilogue(input_bias, scale, planar=planar, **settings)
        return backend.input_grad(dy, filters, geometry, shape[2:], epilogue)

    for run in (forward, backward):
        bare = run().values
        signs = bare if gate == "own signs" else torch.randn_like(bare)
        mask = {"own signs": None, "mask": signs > 0, "other signs": signs}[gate]
        addend = None if mask is None else torch.randn(bare.shape)
        values, kept, *_ = run(slope=0.25, mask=mask, keep_mask=mask is None, addend=addend)
        total = bare if addend is None else bare + addend
        assert torch.equal(values, torch.where(signs > 0, total, total / 4))
        assert mask is not None or torch.equal(kept, signs > 0)

    unbiased = backend.input_grad(dy, filters, geometry, shape[2:], Epilogue()).values
    plain.assert_close([bare], [unbiased + torch.outer(scale, input_bias)[..., None, None]], 1e-5)
    unbiased = backend.conv(x, filters, geometry, Epilogue()).values
    partials = backend.weight_grad(x, dy, geometry, True, scale)
    plain.assert_close(
        [forward().values, backend.project([layer], [partials])[0].bias],
        [unbiased + torch.outer(scale, layer.bias)[..., None, None], scale @ dy.sum((2, 3))],
        1e-5,
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_second_pair_adds_to_the_weights_gradient_alone(seed, backend):
    geometry, shape = ragged_shape(seed)
    if seed % 12 == 2:
        geometry, shape = Geometry(70, 24, is_linear=True), (200 if seed > 2 else 16, 70, 1, 1)
    (layer, *first), (_, *second) = (operands(geometry, shape) for _ in range(2))
    layer = layer._replace(g=None)
    if seed % 3:
        first, second = (tuple(map(channels_last, pair)) for pair in (first, second))
    if seed % 8 == 4:
        first = tuple(each.contiguous() for each in first)
    partials = backend.weight_grad(*first, geometry, True, also=second)
    (d_v, _, d_bias), (own, other) = (
        backend.project([layer], [partials])[0],
        (exact_passes(layer, *pair)[2:] for pair in (first, second)),
    )
    plain.assert_close([d_v, d_bias], [own[0] + other[0], own[1]], 1e-5)


@pytest.mark.parametrize(
    ("geometry", "shape"),
    [
        (Geometry(70, 24, is_linear=True), (16, 70, 1, 1)),
        (Geometry(70, 24, is_linear=True), (50, 70, 1, 1)),
        (Geometry(70, 128, 3, 3, 1, 1, 1, 1), (5, 70, 7, 6)),
        (Geometry(32, 32, 3, 3, 1, 1, 1, 1, groups=8), (3, 32, 4, 5)),
    ],
)
def test_three_pairs_of_which_two_count_for_the_bias(geometry, shape, backend):
    (layer, *_), scale = operands(geometry, shape), torch.randn(shape[0])
    layer, pairs = layer._replace(g=None), [operands(geometry, shape)[1:] for _ in range(3)]
    pairs[1] = tuple(map(channels_last, pairs[1]))
    assert backend.joins_pairs(geometry, shape)
    partials = backend.joint_weight_grad(pairs, geometry, 2, scale)
    d_v, _, d_bias = backend.project([layer], [partials])[0]
    true_v = sum(exact_passes(layer, *pair)[2] for pair in pairs)
    true_bias = (pairs[0][1].double() * scale.view(-1, 1, 1, 1) + pairs[1][1]).sum((0, 2, 3))
    plain.assert_close([d_v, d_bias], [true_v, true_bias], 1e-5)


@pytest.mark.parametrize("slope", [0.0, 0.25])
@pytest.mark.parametrize("channels", [3, 37])
def test_the_gate_treats_infinities_and_nan_as_eager_does(slope, channels, backend):
    odd = torch.tensor([-torch.inf, -1, -0.0, 0, 1, torch.inf, torch.nan])
    x, dy = odd[torch.randint(7, (2, 9, 1, 8, 8))]
    geometry, dy = Geometry(1, channels), dy.expand(-1, channels, -1, -1)
    z = x.expand_as(dy).clone().requires_grad_()
    y = F.leaky_relu(z, slope) if slope else F.relu(z)
    (filters,) = backend.prepare([Layer(geometry, slope, torch.ones(channels))], x.dtype)
    ours, kept, *_ = backend.conv(x, filters, geometry, Epilogue(slope=slope, keep_mask=True))
    found = [ours, backend.gate(dy, kept, slope), backend.gate(dy, ours, slope)]
    torch.testing.assert_close(found, [y, *plain.grads(y, [z], dy) * 2], equal_nan=True)


@pytest.mark.parametrize("seed", range(0, 16, 2))
def test_an_infinite_pixel_stays_in_its_sample(seed, backend):
    geometry, shape = ragged_shape(seed)
    layer, x, dy = operands(geometry, (3, *shape[1:]))
    clean = passes(backend, layer, x, dy)
    x[1], dy[1] = torch.inf, torch.inf
    for before, after in zip(clean[:2], passes(backend, layer, x, dy), strict=False):
        assert torch.equal(before[::2], after[::2])


def test_the_critic_step_transforms_the_filters_it_reuses_once(monkeypatch):
    calls, backend = Counter(), backend_for(torch.ones(1))

    class Counting:
        def __getattr__(self, name, kernels=backend.kernels):
            calls[name] += 1
            return getattr(kernels, name)

    forget_bindings()
    monkeypatch.setattr(backend, "kernels", Counting())
    scores, r1 = df.scores_and_r1(df.models.dudley_critic(), torch.randn(32, 3, 64, 64))
    assert calls["transform_filters"] == 1
    (scores.sum() + r1.sum()).backward()
    assert calls["transform_filters"] == 1
    assert (calls["forward"], calls["input_grad"], calls["weight_grad"]) == (13, 7, 7)


@pytest.mark.parametrize("shape", [(3, 3, 9, 7), (2, 9, 300, 301), (4, 1, 1, 1), (37, 1, 3, 3)])
@pytest.mark.parametrize("layouts", [*itertools.product((torch.clone, channels_last), repeat=2)])
def test_the_two_ends_of_r1(shape, layouts, backend):
    (x, g), (c, e) = (layout(torch.randn(shape)) for layout in layouts), torch.randn(2, shape[0])
    exact, aten = [each.double() for each in (x, g, c, e)], AtenBackend()
    ours = backend.squared_norms(g), backend.tangent_seed(x, g, c, e)
    plain.assert_close(ours, [aten.squared_norms(exact[1]), aten.tangent_seed(*exact)], 1e-6)


@pytest.mark.parametrize("seed", range(16))
def test_results_repeat_bit_for_bit_on_any_number_of_threads(seed, backend, threads):
    (layer, x, dy), results = operands(*ragged_shape(seed)), []
    x[0], dy[0] = (blotched(images[:1].shape, "flat")[0] for images in (x, dy))
    for count in (1, 2, 2, 5):
        threads(count)
        results.append(passes(backend, layer, x, dy))
    assert all(
        torch.equal(a, b) for other in results for a, b in zip(results[0], other, strict=True)
    )


def iteration_errors():
    forget_bindings()  # or a replay would pass the back end by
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
    calls, finish = [], CpuBackend.finish
    monkeypatch.setattr(CpuBackend, "finish", lambda *args: calls.append(1) or finish(*args))
    # The median, because a rounding may flip an activation, which is worth far more than itself.
    errors = torch.tensor([iteration_errors() for _ in range(7)]).median(0).values
    assert errors.max() < 1e-5
    assert len(calls) == 7 * 47  # forward passes and input gradients


@pytest.mark.parametrize("kind", ["linear", "1-D", "2-D"])
def test_the_general_double_backward(kind):
    layer, shape = {
        "linear": (df.WNLinear(20, 9), (3, 20)),
        "1-D": (df.WNConv1d(2, 9, 5), (3, 2, 40)),
        "2-D": (df.WNConv2d(40, 17, 4, 2, 1), (20, 40, 16, 16)),
    }[kind]
    x = torch.randn(shape)

    def gradients(layer, x):
        (slopes,) = plain.grads(layer(x.requires_grad_()).sin().sum(), [x], create_graph=True)
        return plain.grads(slopes.square().sum(), [x, *layer.parameters()])

    with df.use_backend("native"):
        ours = gradients(layer, x)
    plain.assert_close(ours, gradients(layer.double(), x.detach().double()), 1e-5)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_an_infinity_stays_in_its_narrow_group(width, backend):
    layer, x, dy = operands(Geometry(32, 32, 3, 3, 1, 1, 1, 1, groups=32 // width), (2, 32, 6, 7))
    x[0, 5, 2, 3] = dy[1, 18, 3, 3] = torch.inf
    layer = layer._replace(g=None)
    for ours, truth in zip(
        passes(backend, layer, x, dy)[:3], exact_passes(layer, x, dy), strict=False
    ):
        assert 0 < truth.isfinite().sum() < truth.numel()
        assert torch.equal(ours.isfinite(), truth.isfinite())


@pytest.mark.parametrize(
    ("geometry", "shape", "served"),
    [
        (Geometry(3, 32, 4, 4, 2, 2), (8, 3, 32, 32), True),
        (Geometry(64, 64, 4, 4, groups=64), (8, 64, 32, 32), True),
        (Geometry(64, 64, 3, 3, groups=32), (8, 64, 32, 32), True),
        (Geometry(64, 128, 3, 3, groups=32), (8, 64, 32, 32), False),
        (Geometry(256, 256, 3, 3, 1, 1, 200, 200, 200, 200), (1, 256, 512, 512), False),
        (Geometry(512, 1, 4, 4, 1, 1, 1, 1), (8, 512, 8, 8), True),
        (Geometry(512, 1, 4, 4), (8, 512, 8, 8), True),
        (Geometry(512, 1, 4, 4), (8, 512, 4, 4), True),
        (Geometry(100, 1000, is_linear=True), (1, 100, 1, 1), True),
        (Geometry(1000, 1000, is_linear=True), (1, 1000, 1, 1), True),
    ],
)
def test_auto_chooses_by_the_shape_alone(geometry, shape, served):
    chosen = backend_for(torch.ones(1)).for_plan(Sizes((geometry,), (shape,), True))
    assert (isinstance(chosen, CpuBackend) and chosen.serves(geometry)) == served
    assert not isinstance(backend_for(torch.ones(1, dtype=torch.float64)), CpuBackend)


@pytest.mark.parametrize(("capability", "build"), [("AVX2", "AVX2"), ("DEFAULT", "portable")])
def test_the_build_follows_torchs_own(capability, build, monkeypatch):
    backend = backend_of(build)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert chosen_build() == build
    assert backend.needs(Geometry(32, 32, 3, 3), (1, 32, 9, 9)).wins == (build != "portable")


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
    sources = [ROOT / f"csrc/cpu/{name}.cpp" for name in ("kernels", "head", "pages")]
    sources.append(ROOT / "tests/support/cpu_driver.cpp")
    options = (
        "-std=c++17 -O1 -fopenmp -Wno-psabi -fsanitize=address,undefined -fno-sanitize-recover"
    )
    native = ["-march=native"] if platform.machine() == "x86_64" else []
    build = f"-DDUDLEY_LANES={lanes}", "-DDUDLEY_KERNELS=portable_kernels", f"-I{ROOT}/csrc/cpu"
    command = ["g++", *options.split(), *native, *build, *sources, "-o", tmp_path / "driver"]
    subprocess.run(command, check=True)
    routes = "direct, dots, mirrored, planar, shared filters, skinny, thin, winograd"
    assert subprocess.check_output(tmp_path / "driver", text=True) == f"{routes}, all right\n"

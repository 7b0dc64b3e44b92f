"""Blur and resampling: the step on each back end, and the spellings that become it."""

import copy
import random
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dudley_fast as df
from dudley_fast import reference
from dudley_fast.autograd.resampling import filter_of, resample
from dudley_fast.backends import backend_for
from dudley_fast.layout import looks_planar, memory_format
from dudley_fast.plan import resampling
from dudley_fast.plan.resampling import Axis, Resampling

from .support import cases, cpu, plain


def drawn(seed, widths, sides):
    """A step, with its images and its filters in float64, and the format of its result."""
    dice = random.Random(seed)
    torch.manual_seed(seed)
    size, channels = dice.choices(sides, k=2), dice.choice(widths)
    ups, downs = dice.choice([((1,), (1,)), ((1,), (2, 2, 3)), ((2, 2, 3), (1,)), ((1, 2, 3),) * 2])

    def axis(side):
        rates = dice.randint(1, 5), dice.choice(ups), dice.choice(downs)
        before = dice.randint(-2, 5)
        found = Axis(*rates, before, dice.choice((before, dice.randint(-2, 5))))
        return found if found.output_size(side) > 0 else axis(side)

    step = Resampling(*map(axis, size), flipped=dice.random() < 0.5)
    kernel = step.rows.taps, step.columns.taps
    taps = torch.randn(dice.choice((1, channels)), 1, *kernel[::-1], dtype=torch.float64).mT
    if seed % 6 == 5:
        step, taps = (
            resampling.BILINEAR.step,
            filter_of(resampling.BILINEAR, taps.dtype, taps.device),
        )
        if dice.random() < 0.5:
            step, size = step.adjoint(size), step.output_size(size)
    x = torch.randn(dice.randint(1, 3), channels, *size, dtype=torch.float64)
    return x.to(memory_format=memory_format(dice.random() < 0.3)), taps, step, dice.random() < 0.3


def orders(function, x, count=3):
    x = x.detach().requires_grad_()
    found = [function(x)]
    for _ in range(count):
        found += torch.autograd.grad(found[-1].sin().sum(), x, create_graph=True)
    return found


@pytest.mark.parametrize("seed", range(60))
def test_every_order_on_aten(seed):
    x, taps, step, planar = drawn(seed, (1, 2, 5), range(1, 8))
    ours = orders(lambda x: resample(x, taps / 8, step, planar), x)
    plain.assert_close(ours, orders(lambda x: reference.resample(x, taps / 8, step), x), 1e-10)
    assert ours[0].grad_fn.name() == "ResampleBackward"
    assert ours[0].is_contiguous(memory_format=memory_format(planar))


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (7, 4)])
def test_the_fixed_filters_are_torchs_own(size):
    for fixed, stock in {
        resampling.AVERAGE: lambda x: F.avg_pool2d(x, 2),
        resampling.NEAREST: lambda x: F.interpolate(x, scale_factor=2),
        resampling.BILINEAR: lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    }.items():
        x = torch.randn(2, 3, *(side + (fixed is resampling.AVERAGE) for side in size)).double()
        taps = filter_of(fixed, x.dtype, x.device)
        ours = orders(lambda x, f=fixed, t=taps: resample(x, t, f.step, True), x)
        plain.assert_close(ours, orders(stock, x), 1e-10)


def check_kernel(backend, x, taps, step, planar, dtype=torch.float32, device="cpu"):
    x[0, 0, 0, 0] = torch.inf  # it must reach no further than in eager
    x, taps = x.to(device, dtype), taps.to(device, dtype)
    y = backend.resample(x, taps, step, planar)
    truth = reference.resample(x.double(), taps.double(), step)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(y.double(), truth, rtol=tolerance, atol=tolerance)
    assert y.is_contiguous(memory_format=memory_format(planar))


@pytest.mark.parametrize("build", cpu.BUILDS)
def test_the_cpu_kernel(build):
    for seed in range(90):
        sides = (1, 2, 5, 9, 17, 23) if seed % 5 else (70, 90)
        check_kernel(cpu.backend_of(build), *drawn(seed, (1, 3, 16, 16, 21, 32), sides))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_the_triton_kernel(seed, device, launches):
    x, *others = drawn(seed, (1, 3, 8, 70), range(1, 7))
    dtype = torch.bfloat16 if seed % 4 == 3 else torch.float32
    check_kernel(backend_for(x.to(device, dtype)), x, *others, dtype, device)
    assert launches == ["resample"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(6))
def test_replays_and_batched_gradients(seed, dtype):
    like, taps, step, planar = drawn(seed, (3, 16), range(3, 8))
    for _ in range(4):
        x, taps = torch.randn_like(like, dtype=dtype), torch.randn_like(taps, dtype=dtype)
        if step.replicates:
            taps = filter_of(resampling.BILINEAR, dtype, x.device)
        x, seeds, found = x.requires_grad_(), None, []
        for y in resample(x, taps, step, planar), reference.resample(x, taps, step):
            seeds = torch.randn(2, *y.shape, dtype=dtype) if seeds is None else seeds
            batched = torch.autograd.grad(y, x, seeds, retain_graph=True, is_grads_batched=True)
            found.append([y, *batched, *torch.autograd.grad(y, x, seeds[0])])
        torch.testing.assert_close(*found)
        assert looks_planar(found[0][2]) == looks_planar(x)


def spaced(x, taps):
    """Zeros by a padded reshape, then padding, a crop, the filter and a slice."""
    n, c, h, w = x.shape
    x = F.pad(x.reshape(n, c, h, 1, w, 1), (0, 1, 0, 0, 0, 2)).reshape(n, c, 3 * h, 2 * w)
    x = F.pad(x, (2, 1, 0, 0))[:, :, 1 : 3 * h - 2]
    return F.conv2d(x, taps[:1].repeat(c, 1, 1, 1), groups=c)[:, :, ::2, ::3]


def by_planes(x, taps):
    n, c, h, w = x.shape
    x = F.pad(x.reshape(-1, h, 1, w, 1, 1), (0, 0, 0, 1, 0, 0, 0, 1)).view(-1, 2 * h, 2 * w, 1)
    x = F.pad(x, (0, 0, 1, 2, 1, 1)).permute(0, 3, 1, 2)
    y = F.conv2d(x, taps[:1]).permute(0, 2, 3, 1)[:, ::2, 1:, :]
    return y.reshape(n, c, h, 2 * w - 1)


def padded_after_a_crop(x, taps):
    return F.conv2d(F.pad(x, (-1, -1, -2, 0)), taps, padding=2, groups=4)


def written_in_between(x, taps):
    y = x + 1
    cropped = y[:, :, 1:]
    y.mul_(2)
    return F.conv2d(cropped, taps, groups=4)


def copied_and_written(x, taps):
    y = F.conv2d(x, taps, groups=4)[..., ::2]
    return y.contiguous().mul_(2) + y


# Each one's spelling, and the nodes of autograd's graph that it must not leave.
SPELLINGS = {
    "spaced": (spaced, {"ConstantPadNd", "Slice"}),
    "by planes": (by_planes, {"ConstantPadNd", "Slice", "Permute"}),
    "transposed": (lambda x, taps: F.conv_transpose2d(x, taps, None, 2, 1, 1, 4), set()),
    "channels sliced": (lambda x, taps: F.conv2d(x[:, 1:], taps[1:], groups=3)[:, ::2], set()),
    "reflected": (
        lambda x, taps: F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), taps, groups=4),
        set(),
    ),
    "padded after a crop": (padded_after_a_crop, set()),
    "written in between": (written_in_between, set()),
    "copied and written": (copied_and_written, set()),
}


class Blurring(nn.Module):
    def __init__(self, blur):
        super().__init__()
        self.blur, self.conv = blur, nn.Conv2d(4, 4, 3, padding=1)
        self.taps = nn.Parameter(torch.randn(4, 1, 3, 4), requires_grad=False)

    def forward(self, x):
        return self.blur(F.leaky_relu(self.conv(x)), self.taps).abs().mean((1, 2, 3))


def nodes_behind(y):
    return {name.removesuffix("Backward0") for name in cases.graph_nodes(y)}


def scores_r1_and_grads(library, model, x):
    scores, r1 = library.scores_and_r1(model, x)
    leaves = [each for each in model.parameters() if each.requires_grad]
    return [scores, r1, *plain.grads(scores.sin().sum() + r1.sum(), leaves)]


def twins(blur, dtype=torch.float64):
    twin = Blurring(blur).to(dtype)
    return df.accelerate(copy.deepcopy(twin)), twin


def compare(fast, twin, x, tolerance=1e-10):
    ours = scores_r1_and_grads(df, fast, x)
    plain.assert_close(ours, scores_r1_and_grads(plain, twin, x), tolerance)
    return nodes_behind(ours[1])


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_one_step(name):
    (blur, gone), x = SPELLINGS[name], torch.randn(2, 4, 6, 7, dtype=torch.float64)
    fast, twin = twins(blur)
    nodes = compare(fast, twin, x)
    if name != "written in between":
        assert "Resample" in nodes
        assert not nodes & {"Convolution", *gone}
        assert "LinearisedGradient" in nodes or name == "copied and written"


def test_sizes_that_vary_and_a_filter_that_begins_to_learn():
    fast, twin = twins(lambda x, taps: F.conv2d(F.pad(x, (2, 1)), taps, groups=4)[:, :, ::2, :-1])
    for shape in (2, 4, 6, 7), (3, 4, 9, 8), (5, 4, 8, 11):
        assert "Resample" in compare(fast, twin, x := torch.randn(shape, dtype=torch.float64))
    assert "conv2d as a blur" in str(df.explain(fast, x))
    assert "Resample" not in compare(fast.requires_grad_(), twin.requires_grad_(), x)


def test_a_repeated_filter_may_change_before_the_backward_pass():
    """As DistributedDataParallel writes to buffers at each call."""
    x, grads = torch.randn(2, 4, 6, 7), []
    for model in twins(spaced, torch.float32):
        scores = model(x)
        model.taps.mul_(2)
        grads.append(plain.grads(scores.sum(), model.conv.parameters()))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_torchs_own_doubling_and_halving(mode, monkeypatch):
    monkeypatch.setattr("dudley_fast.capture.graph.pieces.FEWEST_VALUES", 1)

    def blur(x, _):
        x = x.transpose(2, 3).contiguous()
        return F.avg_pool2d(F.interpolate(x, scale_factor=2, mode=mode).abs()[..., 1:], 2)

    nodes = compare(*twins(blur, torch.float32), torch.randn(2, 4, 6, 7), 1e-5)
    assert {"Resample", "LinearisedGradient"} <= nodes
    assert not [name for name in nodes if "Upsample" in name or "Pool" in name]


def test_under_autocast_and_in_eagers_format():
    class Net(Blurring):
        def forward(self, x):
            return F.conv2d(self.conv(x), self.taps, groups=4)[:, :, ::2].flip(1)

    twin = Net(None)
    fast = df.accelerate(copy.deepcopy(twin))
    for planar in True, False:
        x = torch.randn(2, 4, 6, 7).to(memory_format=memory_format(planar))
        with torch.autocast("cpu", torch.bfloat16):
            ours, truth = fast(x), twin(x)
        torch.testing.assert_close(ours, truth, rtol=0.02, atol=0.05, check_stride=True)
        assert "Resample" in nodes_behind(ours)


@pytest.mark.compiles
def test_the_image_kernels_are_clean_under_the_sanitizers(tmp_path):
    tests = Path(__file__).parent
    csrc = tests.parent / "csrc/cpu"
    sources = [
        csrc / f"{name}.cpp"
        for name in ("resample", "modulate", "demodulate", "curves", "frames", "pages")
    ]
    options = "-std=c++17 -fopenmp -fsanitize=address,undefined -fno-sanitize-recover"
    build = *options.split(), "-DDUDLEY_LANES=4", f"-I{csrc}", "-o", tmp_path / "driver"
    subprocess.run(["g++", *build, *sources, tests / "support/channelwise_driver.cpp"], check=True)
    assert subprocess.check_output(tmp_path / "driver", text=True) == "150\n"

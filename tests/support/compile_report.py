"""Compiles full-size work for one architecture, and prints what it found as JSON.

python -m tests.support.compile_report ARCHITECTURE TASK ARITHMETIC
"""

import json
import sys
from unittest import mock

import torch
import triton
import triton.language as tl

import dudley_fast as df
from dudley_fast.autograd.demodulation import demodulate
from dudley_fast.autograd.modulation import modulate
from dudley_fast.autograd.resampling import resample
from dudley_fast.backends import backend_for
from dudley_fast.backends.gpu.kernels.conv_weight_grad import bias_grad
from dudley_fast.backends.gpu.kernels.epilogue import apply_epilogue
from dudley_fast.backends.gpu.kernels.products import round_to_tf32
from dudley_fast.backends.gpu.kernels.tiles import ALL_TILES, HOPPER_TILES, UNTRANSPOSED_TF32_TILE
from dudley_fast.dispatch import run_norm
from dudley_fast.plan.geometry import Geometry
from dudley_fast.plan.normalisation import NormStep
from dudley_fast.plan.resampling import BILINEAR, Axis, Resampling
from dudley_fast.plan.steps import Modulation
from dudley_fast.specs import Epilogue, Layer, Normalisation
from dudley_fast.train import Recipe, Trainer

from . import cases, compiler, extension, plain
from .launches import Launches


class CompiledLaunches(Launches):
    def __init__(self, gpu):
        super().__init__()
        self.convs, gpu.on_launch = [], self.note

    def note(self, kernel, blocks, steps):
        self.names.append(kernel["name"])
        if steps is not None:
            self.convs.append({**kernel, "blocks": blocks, "steps": steps})

    def of(self, work):
        self.convs.clear()
        return super().of(work)


def images(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=torch.channels_last)


def step(gpu, dtype, whole=False):
    """The paper's networks at 64 x 64 and batch 64."""
    launches = CompiledLaunches(gpu)
    networks = df.models.dudley_generator(), df.models.dudley_critic()
    generator, critic = (network.to("meta", dtype) for network in networks)
    objective, real = (
        df.DudleyLoss().to("meta"),
        torch.empty(64, 3, 64, 64, device="meta", dtype=dtype),
    )
    data = torch.empty(1000, 3, 64, 64, device="meta", dtype=torch.uint8)
    order, graph_input = torch.empty(64, device="meta", dtype=torch.long), data[:64]
    with (
        extension.serving_as_native(extension.Recorder(extension.Idle(), launches.names)),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
    ):
        report = {
            "critic step": launches.of(lambda: objective.critic(critic, real, real).loss.backward())
        }
        report["kernels of the critic step"] = list(gpu.kernels)
        if not whole:
            return report
        trainer = Trainer(generator, critic, Recipe(average=0), graph=False)
        trainer.step(graph_input)  # the first creates Adam's state
        report["iteration"] = launches.of(
            lambda: trainer.step(graph_input.copy_(data.index_select(0, order)))
        )
        report["convs of the iteration"] = list(launches.convs)
    eager = plain.stock_twin(critic)
    return report | {"eager": launches.of(lambda: plain.critic_loss(eager, real, real).backward())}


def iteration(gpu, dtype):
    return step(gpu, dtype, whole=True)


def tiles(gpu, dtype):
    """What the tuner may try beyond the step's own kernels, and Triton's weight norm."""
    geometry = Geometry(128, 256, 4, 4, 2, 2, 1, 1)
    x, dy = images(64, 128, 8, 8, dtype=dtype), images(64, 256, 4, 4, dtype=dtype)
    v, g = (torch.empty(shape, device="meta") for shape in (geometry.weight_shape, 256))
    layer, backend = Layer(geometry, 0.2, v, g, g), backend_for(x)
    (filters,) = backend.prepare([layer], dtype)
    activation = Epilogue(bias=g, slope=0.2, keep_mask=True)
    gating = Epilogue(slope=0.2, mask=apply_epilogue(x, activation).mask, moments=True, partner=x)
    apply_epilogue(x, gating)
    bias_grad(dy, g)
    for tile in ALL_TILES[arithmetic if dtype == torch.float32 else "half"]:
        if tile in (*HOPPER_TILES.values(), UNTRANSPOSED_TF32_TILE) and gpu.architecture != 90:
            continue
        if tile != UNTRANSPOSED_TF32_TILE:
            backend.conv(x, filters, geometry, activation, tile)
            backend.input_grad(dy, filters, geometry, (8, 8), gating, tile)
        if tile.slices == 1:
            partials = backend.weight_grad(x, dy, geometry, True, g, tile=tile)
        if tile.rows * tile.columns >= 128 * 128:
            backend.weight_grad(x, dy, geometry, True, g, also=(x, dy), tile=tile)
    backend.project([layer], [partials])
    return {}


def image_steps(gpu, dtype):
    """Blurs, resamplings and modulations, with their backward passes."""
    blur, rise = Axis(4, before=2, after=2), Axis(4, up=2, before=2, after=1)
    for step, shape, filters, planar in (
        (Resampling(blur, blur), (32, 64, 64, 64), 1, False),
        (Resampling(rise, rise), (32, 128, 32, 32), 128, False),
        (BILINEAR.step, (32, 3, 64, 64), 1, True),
        (Resampling(Axis(), Axis(12, down=2)), (1100, 32, 256, 256), 32, True),  # 64-bit offsets
    ):
        x = images(*shape, dtype=dtype)
        x = (x.contiguous() if planar else x).requires_grad_()
        taps = x.new_empty(filters, 1, step.rows.taps, step.columns.taps)
        y = resample(x, taps, step, planar=False)
        y.backward(y.detach())
        mask = y.new_empty(y.numel() // (1 if shape[1] % 8 else 8), dtype=torch.uint8)
        backend_for(x).gated_resample(x.detach(), taps, step, mask, 0.2)
    x, *others = (
        images(*shape, dtype=dtype).requires_grad_()
        for shape in ((32, 256, 8, 8), (32, 256, 1, 1), (32, 1, 8, 8), (1, 256, 1, 1))
    )
    y = modulate(modulate(x, others[0], None, None, Modulation()), *others, Modulation(0.2, 1.4))
    y.backward(y.detach())
    for weight_learns, scale_learns in (True, True), (True, False), (False, True):
        weight = images(512, 256, 3, 3, dtype=torch.float32).requires_grad_(weight_learns)
        y = demodulate(weight, weight.new_empty(32, 256).requires_grad_(scale_learns), 1e-8)
        y.backward(y.detach())
    return {}


def planted_race(gpu, dtype):
    """An operand that passes through registers, as rounding it in the loop would make it."""

    @triton.jit
    def conv_with_rounding(a, b, out):
        rows, lanes = tl.arange(0, 128), tl.arange(0, 32)
        acc = tl.zeros((128, 128), tl.float32)
        for step in range(128):
            left = tl.load(a + rows[:, None] * 4096 + step * 32 + lanes[None, :])
            right = tl.load(b + rows[None, :] * 4096 + step * 32 + lanes[:, None])
            acc = tl.dot(round_to_tf32(left), right, acc, input_precision="tf32")
        tl.store(out + rows[:, None] * 128 + rows[None, :], acc)

    operand = torch.empty(128, 4096, device="meta")
    conv_with_rounding[(1,)](operand, operand, operand, num_warps=8, num_stages=3)
    return {}


def batches(gpu, dtype):
    """How many kernels have been compiled after each batch size from 1 to 64."""
    critic, objective, counts = df.models.dudley_critic().to("meta", dtype), df.DudleyLoss(), []
    with extension.serving_as_native(extension.Idle()):
        for batch in range(1, 65):
            real = torch.empty(batch, 3, 64, 64, device="meta", dtype=dtype)
            objective.critic(critic, real, real).loss.backward()
            counts.append(len(gpu.kernels))
    return {"compiled": counts}


def odd_shapes(gpu, dtype):
    """The interpreter accepts code that the compiler refuses, so the rarer branches compile too."""
    shapes = [cases.random_conv(seed) for seed in range(3)]
    shapes.append((Geometry(32, 64, 4, 4, 2, 2, 1, 1), (1100, 32, 256, 256)))  # 64-bit offsets
    for geometry, shape in shapes:
        layer = cases.layer_for(geometry, negative_slope=0.2).to("meta", dtype)
        x = torch.empty(shape, device="meta", dtype=dtype, requires_grad=True)
        layer(x).sum().backward()
        sum(each.sum() for each in plain.scores_and_r1(layer, x)).backward()  # two pairs at once
    scores = torch.empty(5, device="meta", dtype=dtype, requires_grad=True)
    for bound in ("tanh", "softplus", None):
        df.functional.critic_loss(scores, scores, bound=bound, norm="l2").loss.backward()
        df.functional.generator_loss(scores, bound=bound).backward()
    return {}


def norms(gpu, dtype):
    """Each pass with its sums in parts and alone, with groups within a strip and beyond it."""
    for step, shape, planar in (
        (NormStep("batch", 1e-5, 0.1, 0.2), (64, 128, 16, 16), False),
        (NormStep("group", 1e-5, slope=0.0, groups=3), (64, 60, 8, 8), True),
        (NormStep("batch", 1e-5, frozen=True), (2, 64, 8, 8), False),
    ):
        x = images(*shape, dtype=dtype).requires_grad_()
        weight, bias, *running = (torch.empty(shape[1], device="meta") for _ in range(4))
        affine = weight.requires_grad_(), bias.requires_grad_()
        y = run_norm(x, Normalisation(step, *affine, *running * (step.kind == "batch")), planar)
        dx, *_ = torch.autograd.grad(y, (x, *affine), y.detach(), create_graph=True)
        dx.backward(x.detach())
    return {}


if __name__ == "__main__":
    architecture, task, arithmetic = sys.argv[1:]
    if arithmetic == "ieee":
        torch.backends.cudnn.conv.fp32_precision = "ieee"
    gpu = compiler.pretend(int(architecture))
    with df.use_backend("triton"):
        report = globals()[task](gpu, cases.DTYPES[arithmetic])
    print(json.dumps(report | {"kernels": gpu.kernels, "triton": triton.__version__}))

"""Whole steps on the kernels, against plain PyTorch in float64."""

import copy

import pytest
import torch
from torch import nn

import dudley_fast as df
from dudley_fast.backends.gpu.kernels import normalisation
from dudley_fast.train import Trainer

from .support import cases, plain

TOLERANCE = 2e-5


def check_iteration(device):
    """The gradients of both steps of the trainer, which are still in place after it."""
    generator, critic = cases.tiny_generator().to(device), cases.tiny_critic().to(device)
    generator_twin, critic_twin = (
        plain.twin(model, torch.float64) for model in (generator, critic)
    )
    images = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8, device=device)
    torch.manual_seed(1)
    noise = torch.randn(2, 4, 5, device=device).double()
    torch.manual_seed(1)
    terms = Trainer(generator, critic, latent_size=5, graph=False).step(images)

    loss = plain.critic_loss(
        critic_twin, images.double() / 127.5 - 1, generator_twin(noise[0]).detach()
    )
    truths = [loss, *plain.grads(loss, critic_twin.parameters())]
    plain.assert_close([terms.loss, *(p.grad for p in critic.parameters())], truths, TOLERANCE)
    loss = -plain.twin(critic, torch.float64)(generator_twin(noise[1])).mean()
    truths = [
        *plain.grads(loss, generator_twin.parameters()),
        *(b.double() for b in generator_twin.buffers()),
    ]
    ours = [*(p.grad for p in generator.parameters()), *generator.buffers()]
    plain.assert_close(ours, truths, TOLERANCE)


def test_a_training_iteration_on_triton(device, launches):
    check_iteration(device)
    assert set(launches) == {
        *("conv_forward", "conv_input_grad", "conv_weight_grad", "squared_norms", "tangent_seed"),
        *("weight_norm", "weight_norm_backward", "normalise", "normalise_backward"),
        *("critic_head", "critic_head_backward", "generator_head", "generator_head_backward"),
    }
    assert (
        launches.count("conv_weight_grad") == 5 + 3
    )  # none for the critic in the generator's step


def test_a_training_iteration_on_native(device, native, launches):
    check_iteration(device)
    assert sorted(native.launches) == ["prepare_filters"] * 4 + ["project_grads"] * 2
    assert "weight_norm" not in launches


@pytest.mark.parametrize("path", ["apart", "general"])
def test_the_other_r1_paths(path, device, launches, monkeypatch):
    monkeypatch.setattr("dudley_fast.loss.r1.JOIN_UP_TO_MULTIPLY_ADDS", 0)
    critic = cases.tiny_critic().to(device)
    if path == "general":
        critic.insert(1, nn.Tanh())
    twin = plain.twin(critic, torch.float64)
    real, fake = torch.randn(2, 2, 3, 8, 8, device=device)
    real = real.contiguous(memory_format=torch.channels_last).requires_grad_()
    loss = df.DudleyLoss(r1_weight=10).critic(critic, real, fake).loss
    truth = plain.critic_loss(twin, real.double(), fake.double(), r1_weight=10)
    plain.assert_close(
        plain.grads(loss, [real, *critic.parameters()]),
        plain.grads(truth, [real, *twin.parameters()]),
        TOLERANCE,
    )
    assert ("tangent_seed" in launches) == (path == "apart")
    assert launches.count("conv_weight_grad") == 10  # one a layer for real, and one for fake


@pytest.mark.parametrize(
    ("make", "make_input"),
    [
        (
            lambda: df.WNConv1d(4, 6, 3, 2, 1, groups=2, negative_slope=0.1),
            lambda: torch.randn(2, 4, 18)[..., ::2],
        ),
        (lambda: df.WNLinear(7, 8, negative_slope=0.1), lambda: torch.randn(7, 3).T),
        (
            lambda: df.WNConv2d(6, 2, 2, bias=False),
            lambda: torch.randn(1, 6, 3, 1).expand(2, 6, 3, 4),
        ),
    ],
    ids=["conv1d", "linear", "conv2d"],
)
def test_layers_to_the_second_order_on_strided_input(make, make_input, device, launches):
    layer, x = cases.shaken(make()).to(device), make_input().to(device).requires_grad_()

    def second_order(model, dtype):
        inputs = [x, *model.parameters()]
        first = plain.grads(model(x.to(dtype)).sin().sum(), inputs, create_graph=True)
        return [*first, *plain.grads(sum(grad.square().sum() for grad in first), inputs)]

    truths = second_order(plain.twin(layer, torch.float64), torch.float64)
    plain.assert_close(second_order(layer, torch.float32), truths, TOLERANCE)
    assert {"conv_forward", "conv_input_grad", "conv_weight_grad"} <= set(launches)


@pytest.mark.parametrize("max_parts", [1024, 1])
def test_batch_norm_over_several_tiles_and_a_large_mean(max_parts, device, launches, monkeypatch):
    monkeypatch.setattr(normalisation, "MAX_PARTS", max_parts)
    monkeypatch.setattr(normalisation, "FULL_GRID", 1 if max_parts == 1 else 132)
    convs = [nn.ConvTranspose2d(2, 17, 1, bias=False), nn.ConvTranspose2d(17, 2, 1, bias=False)]
    generator = df.accelerate(
        nn.Sequential(convs[0], nn.BatchNorm2d(17), nn.LeakyReLU(0.9), convs[1])
    )
    twin = plain.twin(generator.to(device), torch.float64)
    x = (torch.randn(3, 2, 14, 14, device=device) + 300).requires_grad_()
    y, truth = generator(x), twin(x.double())
    plain.assert_close([y, generator[1].running_var], [truth, twin[1].running_var], 1e-4)
    seed = torch.randn_like(y)
    plain.assert_close(
        plain.grads(y, [x, *generator[1].parameters()], seed),
        plain.grads(truth, [x, *twin[1].parameters()], seed.double()),
        tolerance=3e-3,  # the mean takes eight bits of z, so a few activations flip
    )
    assert {"normalise", "normalise_backward"} <= set(launches)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_generator_under_autocast(dtype, device, launches):
    errors = []
    for _ in range(3):
        generator, noise = cases.tiny_generator().to(device), torch.randn(4, 5, device=device)
        truth = plain.twin(generator, torch.float64)(noise.double())
        with torch.autocast(device.type, dtype):
            outputs = generator(noise), plain.twin(generator)(noise)
        assert outputs[0].dtype == dtype
        errors.append([[plain.error(images, truth)] for images in outputs])
    plain.assert_within_twice(*zip(*errors, strict=True))
    grads = plain.grads(outputs[0].float().square().sum(), generator.parameters())
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads)
    assert "normalise_backward" in launches


def test_results_repeat_bit_for_bit_and_backward_stays_on_its_back_end(device, launches):
    layer = df.WNConv2d(3, 4, 3, negative_slope=0.2).to(device)
    x = torch.randn(2, 3, 12, 12, device=device)
    losses = [model(x).square().sum() for model in (layer, copy.copy(layer))]
    with df.use_backend("aten"):
        first, second = (plain.grads(loss, layer.parameters()) for loss in losses)
    assert all(map(torch.equal, first, second))
    assert launches.count("conv_weight_grad") == 2


@pytest.mark.parametrize("api", ["old", "new"])
@pytest.mark.parametrize("allowed", [False, True])
def test_float32_follows_torchs_precision_settings(api, allowed, device):
    if api == "old":
        torch.backends.cudnn.allow_tf32 = allowed
    else:
        torch.backends.cudnn.conv.fp32_precision = "tf32" if allowed else "ieee"
    for layer, shape, rounds in (
        (df.WNConv2d(8, 2, 1), (4, 8, 2, 2), allowed),
        (df.WNLinear(8, 2), (16, 8), False),
    ):
        x = torch.randn(shape, device=device)
        error = plain.error(layer.to(device)(x), plain.twin(layer, torch.float64)(x.double()))
        assert (error > 1e-5) == rounds


@pytest.mark.parametrize("captured", [False, True])
def test_one_launch_prepares_all_the_runs_of_a_graph(captured, device, native):
    layers = [df.WNConv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 3, 2)]
    layers += [nn.GroupNorm(1, 3), nn.Conv2d(3, 2, 1)]

    class Custom(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def forward(self, x):
            return self.body[2:](self.body[:2](x)).tanh()

    twin = cases.shaken(nn.Sequential(*layers)).to(device)
    twin = Custom(twin) if captured else twin
    fast, twin = df.accelerate(copy.deepcopy(twin)), twin.double()
    for _ in range(5):  # until it is replayed
        x, found = torch.randn(2, 2, 4, 4, device=device), []
        native.launches.clear()
        for model, images in (fast, x), (twin, x.double()):
            with df.use_backend("native" if model is fast else "aten"):
                scores, r1 = plain.scores_and_r1(model, images)
            grads = plain.grads(scores.sin().sum() + r1.sum(), model.parameters())
            found.append([scores, r1, torch.cat([each.flatten() for each in grads])])
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.mul_(1.25)
        plain.assert_close(*found, 1e-3)
        assert native.launches.count("prepare_filters") == 1

"""The Dudley paper's networks, from one layer to the whole iteration."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import dudley_fast as df
from dudley_fast.train import Recipe, Trainer
from dudley_fast.train.data import Batches, load_images

from ..racing.variants import (
    OURS,
    Case,
    Setting,
    Work,
    channels_last,
    line_up,
    stock,
    stock_critic_loss,
    stock_head,
)

Arrange = Callable[[Any], Any]

LARGE, TOY = {"size": 256, "width": 64}, {"size": 32, "width": 4, "batch": 2}

# Layers of critics that people train: the layer's arguments, and its input's shape.
LAYERS: dict[str, tuple[tuple[Any, ...], tuple[int, ...]]] = {
    "Dudley 64-128": ((64, 128, 4, 2, 1), (64, 64, 16, 16)),
    "DCGAN 3-64": ((3, 64, 4, 2, 1), (64, 3, 64, 64)),
    "DCGAN 256-512": ((256, 512, 4, 2, 1), (64, 256, 8, 8)),
    "HiFi-GAN period 1-32": ((1, 32, (5, 1), (3, 1), (2, 0)), (16, 1, 2731, 3)),
    "HiFi-GAN period 128-512": ((128, 512, (5, 1), (3, 1), (2, 0)), (16, 128, 304, 3)),
    "HiFi-GAN period 1024-1024": ((1024, 1024, (5, 1), 1, (2, 0)), (16, 1024, 34, 3)),
    "HiFi-GAN scale 1-128": ((1, 128, 15, 1, 7), (16, 1, 8192)),
    "HiFi-GAN scale 256-512, 16 groups": ((256, 512, 41, 4, 20, 1, 16), (16, 256, 2048)),
    "EnCodec 32-32, dilated": ((32, 32, (3, 9), (1, 2), (2, 4), (2, 1)), (16, 32, 90, 257)),
    "StyleGAN2 128-128": ((128, 128, 3, 1, 1), (32, 128, 64, 64)),
    "R3GAN 384-384, 24 groups": ((384, 384, 3, 1, 1, 1, 24), (32, 384, 32, 32)),
    "R3GAN 192-384, 1 x 1": ((192, 384, 1), (32, 192, 32, 32)),
}


def with_grads(value: Tensor, inputs: Sequence[Tensor], seed: Tensor | None = None) -> list[Tensor]:
    return [value.detach(), *torch.autograd.grad(value, inputs, seed)]


def layer(name: str, setting: Setting) -> Case:
    """Forward and backward, on channels-last images, against cuDNN's or oneDNN's own conv."""
    arguments, shape = LAYERS[name]
    kind = df.WNConv2d if len(shape) == 4 else df.WNConv1d
    module = kind(*arguments, negative_slope=0.2).to(setting.device)
    if setting.toy:
        shape = 1, shape[1], *(min(side, 8) for side in shape[2:])
    x = torch.randn(shape, device=setting.device, dtype=setting.dtype)
    with torch.no_grad(), setting.autocast():
        seed = torch.randn_like(stock(module)(x))

    def build(model: nn.Module, arrange: Arrange) -> Work:
        source, dy = arrange(x).detach().requires_grad_(), arrange(seed)
        inputs = [source, *model.parameters()]

        def work() -> list[Tensor]:
            with setting.autocast():
                y = model(source)
            return with_grads(y, inputs, dy)

        return work

    return line_up(
        f"layer {name}",
        len(x),
        setting,
        lambda: build(module, channels_last),
        lambda arrange, _: build(arrange(stock(module)), arrange),
        full=False,
    )


def head(setting: Setting, batch: int = 64) -> Case:
    values = torch.rand(3, batch, device=setting.device)

    def build(loss_of: Callable[..., Tensor]) -> Work:
        inputs = [row.clone().requires_grad_() for row in values]
        return lambda: with_grads(loss_of(*inputs), inputs)

    return line_up(
        "loss head",
        batch,
        setting,
        lambda: build(lambda *inputs: df.functional.critic_loss(*inputs).loss),
        lambda _, wrap: build(lambda *inputs: stock_head(*inputs, 1.0)[0]),
        full=False,
    )


def critic_step(
    setting: Setting, with_r1: bool, size: int = 64, width: int = 32, batch: int = 64
) -> Case:
    """The loss and all the critic's gradients."""
    critic = df.models.dudley_critic(size, 3, width).to(setting.device)
    real, fake = torch.randn(2, batch, 3, size, size, device=setting.device)

    def build(model: nn.Module, loss_of: Callable[[], Tensor]) -> Work:
        parameters = list(model.parameters())

        def work() -> list[Tensor]:
            with setting.autocast():
                loss = loss_of()
            return with_grads(loss, parameters)

        return work

    def ours() -> Work:
        model, objective = copy.deepcopy(critic), df.DudleyLoss(r1_weight=float(with_r1))
        return build(model, lambda: objective.critic(model, real, fake).loss)

    def theirs(arrange: Arrange, wrap: Callable[..., Any]) -> Work:
        model, loss_of = arrange(stock(critic)), wrap(stock_critic_loss)
        inputs = arrange(real).detach().requires_grad_(with_r1), arrange(fake)
        return build(model, lambda: loss_of(model, *inputs, with_r1)[0])

    name = f"critic step, {size} x {size}, {'with' if with_r1 else 'no'} R1"
    # Compiling takes a CPU most of a minute, and the step without R1 is only there for scale.
    full = with_r1 or real.is_cuda
    case = line_up(name, batch, setting, ours, theirs, full, with_r1)
    case.seconds = case.seconds if full else 3
    return case


def scaling(setting: Setting, size: int = 64, width: int = 32, batch: int = 64) -> Case:
    """Our critic step with R1 on one thread, and at ten times the batch."""
    small, large = (
        critic_step(setting, True, size, width, n).variants for n in (batch, 10 * batch)
    )

    def on_one_thread() -> Work:
        work, threads = small[OURS](), torch.get_num_threads()

        def run() -> Sequence[Tensor]:
            torch.set_num_threads(1)
            try:
                return work()
            finally:
                torch.set_num_threads(threads)

        return run

    others = {f"{OURS}, one thread": on_one_thread, f"{OURS}, 10 x the batch": large[OURS]}
    variants = {OURS: small[OURS], **others}
    return Case(
        "Scaling of the critic step with R1", batch, variants, 4, list(others)[1:], "scaling"
    )


def chores(setting: Setting, folder: Path, batch: int = 64) -> Case:
    """Loading a batch and certifying a critic, beside the smallest training iteration."""
    np.save(
        folder / "images.npy",
        np.random.default_rng(0).integers(256, size=(800 * batch, 28, 28), dtype=np.uint8),
    )
    batches = Batches(load_images(folder / "images.npy").train, batch, 1, 0, setting.device)
    dealt, critic = batches.between(0, 10**9), df.models.dudley_critic()
    networks = df.models.dudley_generator(32, 1), df.models.dudley_critic(32, 1)
    trainer, images = Trainer(*networks), next(dealt)
    others: dict[str, Callable[[], Work]] = {
        "loading its batch": lambda: lambda: [next(dealt)],
        "lipschitz_bound of the 64 x 64 critic": lambda: (
            lambda: [torch.tensor(df.lipschitz_bound(critic, (3, 64, 64)).upper)]
        ),
    }
    variants = {OURS: lambda: lambda: [trainer.step(images).loss], **others}
    return Case("Beside an iteration at 32 x 32", batch, variants, 3, list(others), "scaling")


def iteration(setting: Setting, size: int = 64, width: int = 32, batch: int = 64) -> Case:
    """Both networks' steps with fused Adam, and the multiplier's update."""
    device, half = setting.device, setting.precision == "bf16"
    networks = [
        build(size, 3, width).to(device)
        for build in (df.models.dudley_generator, df.models.dudley_critic)
    ]
    images = torch.randint(256, (batch, 3, size, size), dtype=torch.uint8, device=device)

    def ours() -> Work:
        recipe = Recipe(average=0, precision="bf16" if half else "fp32")
        trainer = Trainer(*copy.deepcopy(networks), recipe, graph=False)
        return lambda: [trainer.step(images).loss, trainer.generator[2].weight.grad]

    def theirs(arrange: Arrange, wrap: Callable[..., Any]) -> Work:
        generator, critic = (arrange(stock(network)) for network in networks)
        generator_optimiser, critic_optimiser = (
            torch.optim.Adam(
                model.parameters(), 1e-3, (0.0, 0.99), fused=True, capturable=images.is_cuda
            )
            for model in (generator, critic)
        )
        multiplier, pixels = torch.ones((), device=device), arrange(images)
        critic_loss, generate = wrap(stock_critic_loss), wrap(lambda noise: generator(noise))
        generator_loss = wrap(lambda noise: -critic(generator(noise)).float().mean())

        def work() -> list[Tensor]:
            real = (pixels / 127.5 - 1).requires_grad_()
            noise = torch.randn(
                2, batch, 100, device=device, dtype=torch.bfloat16 if half else None
            )
            critic_optimiser.zero_grad()
            with setting.autocast():
                with torch.no_grad():
                    fake = generate(noise[0])
                loss, penalty = critic_loss(critic, real, fake, True, multiplier)
            loss.backward(inputs=list(critic.parameters()))
            critic_optimiser.step()
            multiplier.add_(penalty.detach(), alpha=0.01)

            generator_optimiser.zero_grad()
            critic.requires_grad_(False)
            with setting.autocast():
                fooling = generator_loss(noise[1])
            fooling.backward()
            critic.requires_grad_(True)
            generator_optimiser.step()
            return [loss.detach(), generator[2].weight.grad]

        return work

    return line_up(f"whole iteration, {size} x {size}", batch, setting, ours, theirs, with_r1=True)

"""The variance paper's StyleGAN2, a whole iteration of its recipe."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import dudley_fast as df
from dudley_fast.models.stylegan2 import STYLE_LATENT_SIZE
from dudley_fast.train import RECIPES, Trainer

from ..racing.variants import Case, Setting, Work, line_up, stock_scores_and_r1

# The images' side, the first width, the largest, and the batch.
ON_GPU, ON_CPU, TOY = (128, 32, 256, 32), (32, 32, 256, 8), (32, 8, 8, 2)
RECIPE = RECIPES["10r1-1dv"]


def critic_loss(critic: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    scores, r1 = stock_scores_and_r1(critic, real)
    real, fake = scores.float(), critic(fake).float()
    variance = real.var(correction=0) + fake.var(correction=0)
    return fake.mean() - real.mean() + RECIPE.dv_weight * variance + RECIPE.r1_weight * r1.mean()


def iteration(setting: Setting) -> Case:
    """Both networks' steps with fused Adam."""
    device, half = setting.device, setting.precision == "bf16"
    size, *widths, batch = TOY if setting.toy else ON_CPU if device.type == "cpu" else ON_GPU
    builders = df.models.stylegan2_generator, df.models.stylegan2_critic
    networks = [build(size, 3, *widths).to(device) for build in builders]
    images = torch.randint(256, (batch, 3, size, size), dtype=torch.uint8, device=device)

    def ours() -> Work:
        recipe = replace(RECIPE, precision="bf16" if half else "fp32")
        models = copy.deepcopy(networks)
        trainer = Trainer(*models, recipe, latent_size=STYLE_LATENT_SIZE, graph=False)
        return lambda: [trainer.step(images).loss, trainer.generator.start.grad]

    def theirs(arrange: Callable[[Any], Any], wrap: Callable[..., Any]) -> Work:
        generator, critic = (arrange(df.restore(each)) for each in copy.deepcopy(networks))
        adam = {"betas": (0.0, RECIPE.beta2), "fused": True, "capturable": images.is_cuda}
        optimisers = {
            m: torch.optim.Adam(m.parameters(), RECIPE.lr, **adam) for m in (generator, critic)
        }
        loss_of, generate = wrap(critic_loss), wrap(lambda noise: generator(noise))
        fooling, pixels = (
            wrap(lambda noise: -critic(generator(noise)).float().mean()),
            arrange(images),
        )

        def update(model: nn.Module, loss: Tensor) -> None:
            optimisers[model].zero_grad()
            loss.backward(inputs=list(model.parameters()))
            optimisers[model].step()

        def work() -> list[Tensor]:
            real = (pixels / 127.5 - 1).requires_grad_()
            noise = torch.randn(2, batch, STYLE_LATENT_SIZE, device=device, dtype=setting.dtype)
            with setting.autocast():
                with torch.no_grad():
                    fake = generate(noise[0])
                loss = loss_of(critic, real, fake)
            update(critic, loss)
            critic.requires_grad_(False)
            with setting.autocast():
                generator_loss = fooling(noise[1])
            update(generator, generator_loss)
            critic.requires_grad_(True)
            return [loss.detach(), generator.start.grad]

        return work

    name = f"variance paper's iteration, {size} x {size}"
    return line_up(
        name, batch, setting, ours, theirs, full=images.is_cuda and not setting.toy, with_r1=True
    )

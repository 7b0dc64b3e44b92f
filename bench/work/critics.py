"""The steps of other people's critics, before and after `accelerate`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dudley_fast as df
from dudley_fast.convert.copying import copied

from ..families import FAMILIES, Committee
from ..racing.variants import OURS, Case, Setting, Work, line_up, stock_scores_and_r1
from .paper import with_grads

ScoresAndR1 = Callable[[nn.Module, Tensor], tuple[Tensor, Tensor]]
LAZY_INTERVAL = 16
FAMILY_SECONDS = 3


def least_squares(critic: nn.Module, real: Tensor, fake: Tensor, *_: ScoresAndR1) -> Tensor:
    return (1 - critic(real)[0].float()).square().mean() + critic(fake)[0].float().square().mean()


def logistic(critic: nn.Module, real: Tensor, fake: Tensor, _: ScoresAndR1) -> Tensor:
    return F.softplus(-critic(real).float()).mean() + F.softplus(critic(fake).float()).mean()


def logistic_r1(critic: nn.Module, real: Tensor, fake: Tensor, with_r1: ScoresAndR1) -> Tensor:
    scores, r1 = with_r1(critic, real)
    return F.softplus(-scores.float()).mean() + F.softplus(critic(fake).float()).mean() + r1.mean()


def relativistic(critic: nn.Module, real: Tensor, fake: Tensor, with_r1: ScoresAndR1) -> Tensor:
    (real_scores, r1), (fake_scores, r2) = with_r1(critic, real), with_r1(critic, fake)
    return (F.softplus((fake_scores - real_scores).float()) + r1 + r2).mean()


# Each family's usual loss, its penalty, and its batch on a GPU and on a CPU.
STEPS = {
    "HiFi-GAN multi-period": (least_squares, "no R1", 16, 1),
    "HiFi-GAN multi-scale": (least_squares, "no R1", 16, 1),
    "EnCodec STFT": (least_squares, "no R1", 16, 2),
    "DCGAN": (logistic, "no R1", 64, 16),
    "PatchGAN": (logistic_r1, "R1", 64, 8),
    "PatchGAN, InstanceNorm": (logistic_r1, "R1", 64, 8),
    "video PatchGAN": (logistic, "no R1", 32, 2),
    "StyleGAN2": (logistic_r1, "R1", 64, 8),
    "StyleGAN2, no deviation": (logistic_r1, "R1", 64, 8),
    "R3GAN": (relativistic, "R1 + R2", 256, 16),
}


def critic_and_data(name: str, setting: Setting) -> tuple[nn.Module, Tensor, Tensor]:
    (build, shape), (_, _, on_gpu, on_cpu) = FAMILIES[name], STEPS[name]
    batch = 2 if setting.toy else on_cpu if setting.device.type == "cpu" else on_gpu
    shape = (1, 301) if setting.toy and shape[0] == 1 else shape
    real, fake = torch.randn(2, batch, *shape, device=setting.device)
    critic = build(16 if setting.toy else 1).to(setting.device)
    return critic[-1:] if setting.toy and isinstance(critic, Committee) else critic, real, fake


def gradients(model: nn.Module, setting: Setting, loss_of: Callable[[], Tensor]) -> Work:
    def work() -> list[Tensor]:
        with setting.autocast():
            loss = loss_of()
        return with_grads(loss, list(model.parameters()))

    return work


def family_step(name: str, setting: Setting) -> Case:
    """The loss and all the critic's gradients."""
    critic, real, fake = critic_and_data(name, setting)
    loss_of, penalty, _, _ = STEPS[name]

    def ours() -> Work:
        model = df.accelerate(copied(critic))
        return gradients(model, setting, lambda: loss_of(model, real, fake, df.scores_and_r1))

    def theirs(arrange: Callable[[Any], Any], wrap: Callable[..., Any]) -> Work:
        model, wrapped = arrange(copied(critic)), wrap(loss_of)
        wanted = penalty != "no R1", penalty == "R1 + R2"
        inputs = [
            arrange(x).detach().requires_grad_(want)
            for x, want in zip((real, fake), wanted, strict=True)
        ]
        return gradients(model, setting, lambda: wrapped(model, *inputs, stock_scores_and_r1))

    case = line_up(
        f"{name}, {penalty}", len(real), setting, ours, theirs, real.is_cuda, penalty != "no R1"
    )
    if "scale" in name and real.is_cpu:  # 1-D weights have no other layout
        del case.variants["channels-last"]
    case.seconds, case.stateless = FAMILY_SECONDS, "scale" not in name  # spectral norm keeps state
    return case


def r1_methods(setting: Setting) -> Case:
    """One step's gradients with R1 exact, on every 16th step, and by a finite difference."""
    critic, real, fake = critic_and_data("StyleGAN2, no deviation", setting)
    real, fake = real[:4] if real.is_cpu else real, fake[:4] if real.is_cpu else fake

    def by_difference(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, step = model(x), 0.01
        moved = model(x + step * torch.randn_like(x))
        return scores, ((moved - scores).float() / step).square().flatten()

    def weighted(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, r1 = stock_scores_and_r1(model, x)
        return scores, LAZY_INTERVAL * r1

    def step(with_r1: ScoresAndR1, loss_of: Any = logistic_r1, model: nn.Module = critic) -> Work:
        x = real.detach().requires_grad_(with_r1 in (stock_scores_and_r1, weighted))
        work = gradients(model, setting, lambda: loss_of(model, x, fake, with_r1))
        return lambda: work()[1:]

    def lazy() -> Work:
        with_r1, without = step(weighted), step(by_difference, logistic)

        def interval() -> list[Tensor]:
            with_r1()
            for _ in range(LAZY_INTERVAL - 2):
                without()
            return list(without())  # what 15 steps in 16 get

        return interval

    lazy_name, difference_name = (
        f"eager, lazy (1 step in {LAZY_INTERVAL})",
        "eager, finite difference",
    )
    variants = {
        "eager": lambda: step(stock_scores_and_r1),
        lazy_name: lazy,
        difference_name: lambda: step(by_difference),
        OURS: lambda: step(df.scores_and_r1, model=df.accelerate(copied(critic))),
    }
    inexact, steps = (lazy_name, difference_name), {lazy_name: LAZY_INTERVAL}
    return Case("Ways to take R1", len(real), variants, 6, inexact, "approximations", steps)

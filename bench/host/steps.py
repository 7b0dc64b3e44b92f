"""Steps at toy sizes, whose time is mostly the host's. Few widths mean few kernels to compile."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import dudley_fast as df
from dudley_fast.convert.copying import copied

from ..families import FAMILIES
from ..racing.variants import backpropagated, stock, stock_critic_loss
from ..sweep.layers import Layer
from ..sweep.work import drop_in, stock_model
from ..work.critics import least_squares


class Step(NamedTuple):
    forward: Callable[[], Tensor]
    inputs: list[Tensor]
    seed: Tensor | None = None

    def __call__(self) -> object:
        return backpropagated(self.forward(), self.seed, self.inputs)


def critic_step() -> tuple[Step, Step]:
    """Ours, and eager's."""
    critic, objective = df.models.dudley_critic(width=8, max_width=8), df.DudleyLoss()
    twin, (real, fake) = stock(critic), torch.randn(2, 2, 3, 64, 64)
    source = real.detach().requires_grad_()
    return (
        Step(lambda: objective.critic(critic, real, fake).loss, list(critic.parameters())),
        Step(lambda: stock_critic_loss(twin, source, fake, True)[0], [source, *twin.parameters()]),
    )


def multi_period_step() -> tuple[Step, Step]:
    critic, (real, fake) = FAMILIES["HiFi-GAN multi-period"][0](32), torch.randn(2, 1, 1, 256)

    def step(model: nn.Module) -> Step:
        return Step(lambda: least_squares(model, real, fake), list(model.parameters()))

    return step(df.accelerate(copied(critic))), step(critic)


def one_layer() -> tuple[Step, Step]:
    layer = Layer(8, 8, (8, 8), (4, 4), (2, 2), (1, 1), batch=2, slope=0.2)
    twin = stock_model(layer, "hook")
    x, dy = torch.randn(layer.input_shape, requires_grad=True), torch.randn(layer.output_shape)

    def step(model: nn.Module) -> Step:
        return Step(lambda: model(x), [x, *model.parameters()], dy)

    return step(drop_in(layer, twin[0])), step(twin)


# Each step, and the back ends that it is measured on.
STEPS: dict[str, tuple[Callable[[], tuple[Step, Step]], tuple[str, ...]]] = {
    "The paper's critic step with R1": (critic_step, ("auto", "native")),
    "HiFi-GAN's multi-period step": (multi_period_step, ("auto",)),
    "One drop-in layer, forward and backward": (one_layer, ("auto", "native")),
}

"""One GAN iteration."""

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import graphed
from ..models import LATENT_SIZE
from .objective import Objective, StepTerms
from .ranks import world_size
from .recipes import RECIPES, Recipe

WARM_UP_STEPS = 3


def frozen_copy(model: nn.Module) -> nn.Module:
    # `deepcopy` refuses computed tensors, such as the weight that the old `weight_norm` keeps.
    kept = (value for module in model.modules() for value in vars(module).values())
    computed = {id(t): t.detach().clone() for t in kept if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(model, computed).requires_grad_(False)


class Trainer:
    """The critic's steps, then the generator's on fresh noise, replayed as a CUDA graph on a GPU.

    The networks must be on their device already. In a process group, they train under DDP.
    """

    def __init__(
        self,
        generator: nn.Module,
        critic: nn.Module,
        recipe: Recipe = RECIPES["default"],
        *,
        latent_size: int = LATENT_SIZE,
        graph: bool = True,
    ) -> None:
        if not isinstance(recipe, Recipe):
            raise TypeError(f"recipe must be a Recipe, such as RECIPES['default'], not {recipe!r}")
        self.generator, self.critic = generator, critic
        self.recipe, self.latent_size, self.steps = recipe, latent_size, 0
        self.generator_parameters, self.critic_parameters = (
            [p for p in model.parameters() if p.requires_grad] for model in (generator, critic)
        )
        first = self.generator_parameters[0]
        self.device, self.half = first.device, recipe.precision == "bf16"
        self.objective = Objective(recipe).to(self.device)
        self.generator_optimiser, self.critic_optimiser = (
            torch.optim.Adam(
                parameters,
                recipe.lr,
                (float(recipe.beta1), float(recipe.beta2)),
                weight_decay=recipe.weight_decay,
                fused=True,
            )
            for parameters in (self.generator_parameters, self.critic_parameters)
        )
        # A graph freezes Python's numbers, so on a GPU the rate is a tensor.
        self.rate = torch.zeros((), device=self.device) if first.is_cuda else None
        self.set_epoch(0)
        self.shared_generator, self.shared_critic = (
            DistributedDataParallel(model) if world_size() > 1 else model
            for model in (generator, critic)
        )
        self.average = frozen_copy(generator) if recipe.average else None
        self.black = torch.full((), -1.0, device=self.device, dtype=first.dtype)
        self.one = torch.ones((), device=self.device)  # which `backward` would fill anew each time
        self.graph = graph and world_size() == 1

    @cached_property
    def run_iteration(self) -> Callable[[Tensor], StepTerms]:
        # Weakly, so that a dropped trainer frees its graph without the garbage collector.
        iteration = partial(type(self).iteration, weakref.proxy(self))
        return graphed(iteration, WARM_UP_STEPS) if self.graph else iteration

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not run this trainer's iteration."""
        return {name: value for name, value in vars(self).items() if name != "run_iteration"}

    @property
    def start_up_steps(self) -> int:
        """The first steps, which compile and tune kernels, and on a GPU capture the graph."""
        return WARM_UP_STEPS + 1 if self.device.type == "cuda" else 1

    @property
    def sampler(self) -> nn.Module:
        """The generator to draw from."""
        return self.generator if self.average is None else self.average

    def set_epoch(self, epoch: int) -> None:
        rate = self.recipe.lr * (1 - self.recipe.lr_decay) ** epoch
        for optimiser in (self.generator_optimiser, self.critic_optimiser):
            optimiser.param_groups[0].update(
                lr=rate if self.rate is None else self.rate.fill_(rate),
                capturable=self.rate is not None,
            )

    def step(self, images: Tensor) -> StepTerms:
        """Trains on a batch for each critic step, joined. The next step may overwrite the terms.

        The images are on the device: uint8, or floats as the critic is to see them.
        """
        if images.dtype != torch.uint8 and not images.is_floating_point():
            raise TypeError(f"images must have dtype uint8 or a float one, not {images.dtype}")
        terms = self.run_iteration(images)
        self.steps += 1
        if self.average is not None:
            self.update_average(self.average)
        return terms

    def iteration(self, images: Tensor) -> StepTerms:
        dtype, turns = torch.bfloat16 if self.half else self.black.dtype, self.recipe.critic_steps
        if images.dtype == torch.uint8:
            blank = torch.empty_like(images, dtype=dtype)
            images = torch.add(self.black, images, alpha=2 / 255, out=blank)
        batches = images.to(dtype).unflatten(0, (turns, -1))
        noise = torch.randn(
            turns + 1, batches.shape[1], self.latent_size, device=self.device, dtype=dtype
        )

        for turn, real in enumerate(batches):
            self.critic_optimiser.zero_grad()
            with self.precision():
                with torch.no_grad():
                    fake = self.generator(noise[turn])
                terms, penalty = self.objective.of_critic(self.shared_critic, real, fake)
            terms.loss.backward(self.one, inputs=self.critic_parameters)
            self.update_critic(self.critic_parameters)
            self.objective.update_multiplier(terms)

        self.generator_optimiser.zero_grad()
        with self.precision():
            loss = self.objective.of_generator(self.critic, self.shared_generator(noise[-1]))
        loss.backward(self.one, inputs=self.generator_parameters)
        self.generator_optimiser.step()
        return StepTerms._make(t if t is None else t.detach() for t in (*terms, penalty, loss))

    @torch.no_grad()
    def update_critic(self, parameters: Sequence[Tensor]) -> None:
        if self.recipe.grad_clip:
            nn.utils.clip_grad_value_(parameters, self.recipe.grad_clip)
        if self.recipe.grad_norm:
            nn.utils.clip_grad_norm_(parameters, self.recipe.grad_norm)
        self.critic_optimiser.step()
        for parameter in parameters if self.recipe.weight_clip else ():
            parameter.clamp_(-self.recipe.weight_clip, self.recipe.weight_clip)

    @torch.no_grad()
    def update_average(self, average: nn.Module) -> None:
        # Short at first, so that the random start is soon forgotten.
        decay = min(self.recipe.average, self.steps / (self.steps + 9))
        old, new = (
            [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
            for model in (average, self.generator)
        )
        torch.optim.swa_utils.get_ema_multi_avg_fn(decay)(old, new, None)

    def precision(self) -> torch.autocast:
        # Without the cache of cast weights, which would outlive a graph's capture.
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(kind, torch.bfloat16, self.half, cache_enabled=False)

    def parts(self) -> dict[str, Any]:
        parts = {
            "generator": self.generator,
            "critic": self.critic,
            "objective": self.objective,
            "generator_optimiser": self.generator_optimiser,
            "critic_optimiser": self.critic_optimiser,
        }
        return parts if self.average is None else parts | {"average": self.average}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.steps} | {
            name: part.state_dict() for name, part in self.parts().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the state has no averaged generator, this trainer keeps none from here on."""
        self.steps = state["step"]
        if "average" not in state:
            self.recipe, self.average = replace(self.recipe, average=0), None
        for name, part in self.parts().items():
            part.load_state_dict(state[name])
        self.set_epoch(0)  # the state may come from another kind of device
        vars(self).pop("run_iteration", None)  # a graph would hold the optimisers' old tensors

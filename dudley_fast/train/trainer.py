"""One GAN iteration with the default recipe."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import CriticTerms, DudleyLoss, graphed
from ..models import LATENT_SIZE


class Trainer:
    """A critic step, then a generator step on fresh noise, replayed as a CUDA graph on a GPU.

    The networks must be on their device already. `autocast` may be `torch.bfloat16`.
    """

    def __init__(
        self,
        generator: nn.Module,
        critic: nn.Module,
        objective: DudleyLoss | None = None,
        *,
        latent_size: int = LATENT_SIZE,
        autocast: torch.dtype | None = None,
        graph: bool = True,
    ) -> None:
        if autocast not in (None, torch.bfloat16):
            raise ValueError(f"autocast must be None or torch.bfloat16, not {autocast}")
        self.generator, self.critic, self.latent_size = generator, critic, latent_size
        self.generator_parameters = [p for p in generator.parameters() if p.requires_grad]
        first = self.generator_parameters[0]
        self.device, self.autocast = first.device, autocast
        self.objective = (objective or DudleyLoss()).to(self.device)
        self.generator_optimiser, self.critic_optimiser = (
            torch.optim.Adam(
                model.parameters(), 1e-3, (0.0, 0.99), fused=True, capturable=first.is_cuda
            )
            for model in (generator, critic)
        )
        self.black = torch.full((), -1.0, device=self.device, dtype=first.dtype)
        self.one = torch.ones((), device=self.device)  # which `backward` would fill anew each time
        self.run_iteration = graphed(self.iteration) if graph else self.iteration

    def step(self, images: Tensor) -> CriticTerms:
        """Train on uint8 images on the device. The next step may overwrite the terms."""
        if images.dtype != torch.uint8:
            raise TypeError(f"images must have dtype uint8, not {images.dtype}")
        return self.run_iteration(images)

    def iteration(self, images: Tensor) -> CriticTerms:
        dtype = self.autocast or self.black.dtype
        real = torch.empty_like(images, dtype=dtype)
        torch.add(self.black, images, alpha=2 / 255, out=real)
        noise = torch.randn(2, len(real), self.latent_size, device=self.device, dtype=dtype)

        self.critic_optimiser.zero_grad()
        with self.precision():
            with torch.no_grad():
                fake = self.generator(noise[0])
            terms = self.objective.critic(self.critic, real, fake)
        terms.loss.backward(self.one)
        self.critic_optimiser.step()
        self.objective.update_multiplier(terms)

        self.generator_optimiser.zero_grad()
        with self.precision():
            loss = self.objective.generator(self.critic, self.generator(noise[1]))
        loss.backward(self.one, inputs=self.generator_parameters)
        self.generator_optimiser.step()
        return CriticTerms(*(term.detach() for term in terms))

    def precision(self) -> torch.autocast:
        # Without the cache of cast weights, which would outlive a graph's capture.
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return torch.autocast(kind, torch.bfloat16, self.autocast is not None, cache_enabled=False)

    def parts(self) -> dict[str, Any]:
        return {
            "generator": self.generator,
            "critic": self.critic,
            "objective": self.objective,
            "generator_optimiser": self.generator_optimiser,
            "critic_optimiser": self.critic_optimiser,
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self.parts().items():
            part.load_state_dict(state[name])
        for optimiser in (self.generator_optimiser, self.critic_optimiser):
            # The state may come from another kind of device.
            optimiser.param_groups[0]["capturable"] = self.device.type == "cuda"
        if isinstance(self.run_iteration, graphed):
            self.run_iteration = graphed(self.iteration)  # the optimisers' tensors are new

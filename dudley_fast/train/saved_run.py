"""The networks of a recipe, and those of a run on disk."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import models
from .checkpoint import load_checkpoint
from .data import Frame
from .errors import RunError
from .recipes import Recipe
from .samples import generated_batches


def networks(recipe: Recipe, frame: Frame) -> tuple[nn.Module, nn.Module, int]:
    """The generator, the critic and the size of the noise."""
    shape = frame.size, frame.channels, recipe.width
    if recipe.model == "dudley":
        generator = models.dudley_generator(*shape)
        critic = models.dudley_critic(
            *shape, weight_norm=recipe.weight_norm, batch_norm=recipe.batch_norm
        )
        return generator, critic, models.LATENT_SIZE
    if frame.size not in models.STYLE_SIZES:
        raise RunError(f"model=stylegan2 takes images of up to {max(models.STYLE_SIZES)} a side")
    return (
        models.stylegan2_generator(*shape, mapper_depth=recipe.mapper_depth),
        models.stylegan2_critic(*shape),
        models.STYLE_LATENT_SIZE,
    )


class SavedRun:
    def __init__(
        self, run: Path, device: torch.device, state: dict[str, Any] | None = None
    ) -> None:
        """`state` is its checkpoint, if that is at hand."""
        state = state or load_checkpoint(run)
        if "frame" not in state:
            raise RunError(
                f"{run} holds networks of your own; load them with `Trainer.load_state_dict`"
            )
        self.folder, self.step = run.parent if run.is_file() else run, state["step"]
        self.recipe, self.frame, self.size = (
            Recipe(**state["recipe"]),
            Frame(*state["frame"]),
            state["size"],
        )
        self.fingerprint = state["fingerprint"]
        self.generator, self.critic, self.latent_size = networks(self.recipe, self.frame)
        self.generator.to(device).load_state_dict(state.get("average", state["generator"]))
        self.critic.to(device).eval().load_state_dict(state["critic"])

    def framed_samples(self, count: int, seed: int) -> Iterator[Tensor]:
        """In [-1, 1], as the critic sees them."""
        for batch in generated_batches(self.generator, self.latent_size, count, seed):
            yield batch.clamp(-1, 1)

    def samples(self, count: int, seed: int) -> Iterator[Tensor]:
        """At the data's own size."""
        return map(self.frame.crop, self.framed_samples(count, seed))

"""The methods of both papers and their baselines, as named settings."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from .errors import RunError

CHOICES: dict[str, tuple[Any, ...]] = {
    "model": ("dudley", "stylegan2"),
    "weight_norm": (True, False),
    "batch_norm": (True, False),
    "loss": ("wasserstein", "logistic"),
    "bound": ("linear", "tanh", "softplus", None),
    "norm": ("rms", "l2"),
    "precision": ("fp32", "bf16"),
}
COUNTS = {
    "width": (1, 512),
    "batch_size": (1, 2**16),
    "critic_steps": (1, 100),
    "mapper_depth": (0, 32),
}
FRACTIONS = ("beta1", "beta2", "lr_decay", "average")
LARGEST = 1e30  # well within float32
WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Recipe:
    """docs/training.md explains each setting. For those that can be off, 0 is off."""

    model: Literal["dudley", "stylegan2"] = "dudley"
    width: int = 32
    weight_norm: bool = True
    batch_norm: bool = False

    loss: Literal["wasserstein", "logistic"] = "wasserstein"
    bound: Literal["linear", "tanh", "softplus"] | None = "linear"
    norm: Literal["rms", "l2"] = "rms"
    gamma: float = 0.5
    multiplier: float | None = None
    multiplier_lr: float = 0.01
    dv_weight: float = 1.0
    r1_weight: float = 1.0
    gp_weight: float = 0.0

    batch_size: int = 64
    critic_steps: int = 1
    lr: float = 1e-3
    beta1: float = 0.0
    beta2: float = 0.99
    weight_decay: float = 0.0
    lr_decay: float = 0.0
    weight_clip: float = 0.0
    grad_clip: float = 0.0
    grad_norm: float = 0.0
    average: float = 0.99
    precision: Literal["fp32", "bf16"] = "fp32"
    mapper_depth: int = 8

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if rule := broken_rule(name, value):
                raise ValueError(f"{name} must be {rule}, not {value!r}")
        if self.loss == "logistic" and self.bound is not None:
            raise ValueError("loss=logistic has its own bound, so it needs bound=none")
        if self.model == "stylegan2" and (self.batch_norm or not self.weight_norm):
            raise ValueError("weight_norm and batch_norm are settings of model=dudley")
        if self.model == "dudley" and self.mapper_depth != Recipe.mapper_depth:
            raise ValueError("mapper_depth is a setting of model=stylegan2")


def broken_rule(name: str, value: Any) -> str | None:
    if name in CHOICES:
        listed = ", ".join(str(choice).lower() for choice in CHOICES[name])
        return None if value in CHOICES[name] else f"one of {listed}"
    if name in COUNTS:
        least, most = COUNTS[name]
        fits = type(value) is int and least <= value <= most
        return None if fits else f"a whole number from {least} to {most}"
    if name == "multiplier" and value is None:
        return None
    limit = 1 if name in FRACTIONS else LARGEST
    fits = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < limit
    return None if fits else f"at least 0 and below {limit:g}"


# Under the 2-norm, tanh is far from saturating, and its usual multiplier of 10 collapses training.
PAPER = Recipe(
    norm="l2",
    multiplier=1,
    dv_weight=0,
    r1_weight=0,
    lr=1e-4,
    beta1=0.5,
    beta2=0.999,
    weight_decay=1e-3,
    average=0,
)
BASELINE = replace(PAPER, bound=None, weight_norm=False, batch_norm=True)
VARIANCE = Recipe(
    model="stylegan2", bound=None, r1_weight=10, batch_size=32, lr_decay=0.02, average=0
)

RECIPES = {
    "default": Recipe(),
    "dudley-linear": PAPER,
    "dudley-tanh": replace(PAPER, bound="tanh"),
    "dudley-softplus": replace(PAPER, bound="softplus"),
    "dudley-tanh-no-weight-norm": replace(PAPER, bound="tanh", weight_norm=False),
    "dudley-linear-no-weight-norm": replace(PAPER, weight_norm=False),
    "dudley-linear-batch-norm": replace(PAPER, batch_norm=True),
    "dudley-linear-grad-clip": replace(PAPER, grad_clip=2),
    "dudley-linear-grad-norm": replace(PAPER, grad_norm=10),
    "10r1-1dv": VARIANCE,
    "1dv": replace(VARIANCE, r1_weight=0),
    "10r1": replace(VARIANCE, dv_weight=0),
    "gan": replace(BASELINE, loss="logistic"),
    "wgan": replace(BASELINE, weight_clip=0.01),
    "wgan-gp": replace(
        BASELINE, batch_norm=False, gp_weight=10, beta1=0, beta2=0.9, weight_decay=0
    ),
}


def overridden(recipe: Recipe, settings: Iterable[str]) -> Recipe:
    """`settings` are NAME=VALUE, as typed on the command line."""
    changes: dict[str, Any] = {}
    for setting in settings:
        name, _, text = (part.strip().lower() for part in setting.partition("="))
        name = name.replace("-", "_")
        if name not in vars(recipe):
            names = ", ".join(field.name for field in fields(recipe))
            raise RunError(f"--set {setting}: there is no such setting; choose from {names}")
        try:
            changes[name] = (int if name in COUNTS else float)(text)
        except ValueError:
            changes[name] = WORDS.get(text, text)
    try:
        return replace(recipe, **changes)
    except ValueError as error:
        raise RunError(f"--set: {error}") from error

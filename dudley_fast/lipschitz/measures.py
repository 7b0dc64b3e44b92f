"""Section 4 of the Dudley paper, for a given critic and two sets of samples."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import checks, reference
from ..convert.fold import fold
from ..specs import Bound
from .bound import lipschitz_bound

SIGN_DRAWS = 1000


class CriticMeasures(NamedTuple):
    """For f = bound(critic), on inputs whose values lie in `value_range`."""

    lipschitz_upper: float  # of the critic's raw score
    lipschitz_lower: float
    bounded_lipschitz_norm: float  # sup |f| plus f's Lipschitz constant, from above
    dudley_distance: float  # between the two sets, from below
    rademacher: float
    error_bound: float  # Equation 4

    def __str__(self) -> str:
        vacuous = " (above 1, so it says nothing)" if self.error_bound > 1 else ""
        return (
            f"Lipschitz constant: at most {self.lipschitz_upper:.4g}, "
            f"and at least {self.lipschitz_lower:.4g}\n"
            f"Bounded-Lipschitz norm: at most {self.bounded_lipschitz_norm:.4g}\n"
            f"Dudley distance between the samples: at least {self.dudley_distance:.4g}\n"
            f"Empirical Rademacher complexity: {self.rademacher:.4g}\n"
            f"Bound on the critic's error rate: {self.error_bound:.4g}{vacuous}"
        )


def critic_measures(
    critic: nn.Module,
    real: Tensor,
    fake: Tensor,
    bound: Bound = "linear",
    gamma: float = 0.5,
    delta: float = 0.05,
    value_range: tuple[float, float] = (-1.0, 1.0),
) -> CriticMeasures:
    """`gamma` is Equation 4's margin, and that bound holds with probability 1 - `delta`."""
    checks.one_of("bound", bound, checks.BOUNDS)
    if not (gamma > 0 and 0 < delta < 1):
        raise ValueError(f"gamma must be above 0 and delta between 0 and 1, not {gamma}, {delta}")
    low, high = value_range
    for name, images in (("real", real), ("fake", fake)):
        checks.batch(name, images)
        checks.scores(name, images)
        if images.shape[1:] != real.shape[1:] or not low <= images.min() <= images.max() <= high:
            raise ValueError(f"{name} must hold samples of one shape, with values in {value_range}")

    slopes = lipschitz_bound(critic, real.shape[1:], torch.cat([real[:8], fake[:8]]).detach())
    model = fold(critic)

    @torch.no_grad()
    def raw_scores(images: Tensor) -> Tensor:
        scores = torch.cat([model(batch).flatten() for batch in images.split(256)])
        if len(scores) != len(images):
            raise ValueError("critic must give one score a sample")
        return scores.double().cpu()

    # All three bounds rise with the score, at a slope of at most 1.
    diameter = (high - low) * math.sqrt(real[0].numel())
    centre = raw_scores(torch.full_like(real[:1], (low + high) / 2))
    extremes = centre + slopes.upper * diameter / 2 * torch.tensor([-1, 1])
    norm = float(reference.bounded(extremes, bound).abs().max()) + slopes.upper

    f_real, f_fake = (reference.bounded(raw_scores(images), bound) for images in (real, fake))
    f = torch.cat([f_real, f_fake])
    # Clipped to its range on the samples and centred, f keeps its gap and has a smaller norm.
    smaller_norm = float(f.max() - f.min()) / 2 + slopes.upper
    distance = abs(float(f_real.mean() - f_fake.mean())) / smaller_norm if smaller_norm else 0.0
    margins = torch.cat([f_real, -f_fake])
    error = error_bound(margins, gamma, diameter, delta)
    return CriticMeasures(slopes.upper, slopes.lower, norm, distance, rademacher(f), error)


def rademacher(f: Tensor) -> float:
    """E |mean(sigma f)| over random signs: the paper's supremum, taken over f and -f alone."""
    dice = torch.Generator().manual_seed(0)
    draws = [
        (2 * torch.randint(2, f.shape, generator=dice) - 1).mul(f).mean() for _ in range(SIGN_DRAWS)
    ]
    return float(torch.stack(draws).abs().mean())


def error_bound(margins: Tensor, gamma: float, diameter: float, delta: float) -> float:
    count = len(margins)
    hinge = float((gamma - margins).clamp_min(0).mean()) / gamma
    complexity = 4 * math.sqrt(diameter / (count * gamma**2))
    return hinge + complexity + 3 * math.sqrt(math.log(2 / delta) / (2 * count))

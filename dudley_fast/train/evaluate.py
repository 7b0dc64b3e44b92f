"""`dudley-fast eval`. Each score is printed, and appended to the run's `scores.jsonl`."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import critic_measures, metrics
from .data import ImageSet, Pixels, load_images
from .errors import RunError
from .folder import SCORES
from .samples import as_bytes, signed
from .saved_run import SavedRun

PARZEN_SAMPLES, PARZEN_MAX_VALUES = 16_000, 3 * 64 * 64
PARZEN_VALIDATION, PARZEN_MAX_TESTS = 1000, 2000
MEASURED_SAMPLES = 1000
MAX_BYTES = 2**33
Score = dict[str, Any]


def spread_out(pixels: Pixels, count: int) -> Tensor:
    """Up to `count` images from all over the set, which may be sorted by class."""
    return pixels.read(np.sort(np.random.default_rng(0).permutation(len(pixels))[:count]))


def parzen(run: SavedRun, images: ImageSet) -> Score | None:
    if math.prod(run.frame) > PARZEN_MAX_VALUES:
        print("No Parzen score: it is for images of at most 3 x 64 x 64 values.")
        return None
    train, held_out = images.train, images.test or images.train
    samples = ((batch + 1) / 2 for batch in run.samples(PARZEN_SAMPLES, 0))
    validation = train.read(np.arange(len(train))[-PARZEN_VALIDATION:])
    tests = held_out.read(np.arange(0, len(held_out), max(5, len(held_out) // PARZEN_MAX_TESTS)))
    nats, width = metrics.parzen_score(samples, validation / 255, tests / 255)
    source = "test" if images.test else "training"
    print(
        f"Parzen score: {nats:.1f} nats (width {width:.3f}, {PARZEN_SAMPLES:,} samples, "
        f"{len(tests):,} {source} images)"
    )
    counts = {"samples": PARZEN_SAMPLES, "real_images": len(tests), "real_split": source}
    return {"score": "parzen", "value": nats, "features": "pixels", **counts, "width": width}


def lipschitz(run: SavedRun, images: ImageSet, device: torch.device) -> list[Score]:
    real = signed(run.frame.pad(spread_out(images.test or images.train, MEASURED_SAMPLES)))
    fake = torch.cat(list(run.framed_samples(len(real), 0)))
    found = critic_measures(
        run.critic, real.to(device), fake.to(device), run.recipe.bound, run.recipe.gamma or 0.5
    )
    print(found)
    counts = {"features": "critic", "samples": len(fake), "real_images": len(real)}
    return [{"score": name, "value": value, **counts} for name, value in found._asdict().items()]


def on_features(
    run: SavedRun,
    images: ImageSet,
    count: int,
    features: str,
    compare: Callable[..., dict[str, float]],
) -> list[Score]:
    real = spread_out(images.train, count)
    fake = torch.cat([as_bytes(batch) for batch in run.samples(count, 0)])
    try:
        values = compare(real, fake)
    except ImportError as error:
        raise RunError(
            f"{error}. Install the extra, with `pip install '.[eval]'` in a clone"
        ) from error
    except (OSError, ValueError) as error:
        raise RunError(f"no score on {features}: {error}") from error
    for name, value in values.items():
        print(f"{name}: {value:.3f} ({features}; {len(fake):,} samples, {len(real):,} real images)")
    counts = {"features": features, "samples": len(fake), "real_images": len(real)}
    return [{"score": name, "value": value, **counts} for name, value in values.items()]


def evaluate(
    folder: Path,
    data: Path | None,
    device: torch.device,
    count: int = 10_000,
    dinov2: str | None = None,
    inception: str | None = None,
) -> None:
    """`dinov2` names a model. `inception` is a weights file, or empty for the published one."""
    run = SavedRun(folder, device)
    if count * math.prod(run.frame) > MAX_BYTES:
        raise RunError(
            f"--count is past the limit of {MAX_BYTES // math.prod(run.frame)} images of this size"
        )
    if inception and not Path(inception).is_file():
        raise RunError(f"--inception: {inception} is not a file")
    images = load_images(data, run.size)
    is_own_data = images.train.fingerprint == run.fingerprint
    if data is None and not is_own_data:
        raise RunError(
            f"the run was not trained on the drawn shapes, so name its data: eval {folder} DATA"
        )
    if images.train.frame != run.frame:
        raise RunError(
            f"the run makes images of shape {tuple(run.frame)}, "
            f"but the data's are {tuple(images.train.frame)}"
        )
    print(images)
    if not is_own_data:
        print("These are not the images that the run was trained on.")

    def keep(found: list[Score]) -> None:
        rows = [{"step": run.step, "data": str(data or "drawn shapes"), **score} for score in found]
        with (run.folder / SCORES).open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    keep([score] if (score := parzen(run, images)) else [])
    keep(lipschitz(run, images, device))
    if dinov2 is not None:
        compare = partial(metrics.dinov2_distance, model=dinov2, device=device)
        keep(
            on_features(
                run, images, count, dinov2, lambda *sets: {"frechet_distance": compare(*sets)}
            )
        )
    if inception is not None:
        name = f"inception-v3-compat, weights {inception}" if inception else "inception-v3-compat"
        keep(
            on_features(
                run,
                images,
                count,
                name,
                partial(metrics.inception_scores, weights=inception or None, device=device),
            )
        )

"""Scores on a pretrained network's features. They need the `eval` extra. Images are uint8, NCHW."""

import pickle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset
from tqdm import tqdm

DINOV2 = "facebook/dinov2-small"
IMAGENET_MEAN, IMAGENET_SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """Between Gaussians fitted to two sets of feature rows."""
    if min(len(a), len(b)) < 2:
        raise ValueError(f"each set needs two samples or more, not {len(a)} and {len(b)}")
    a, b = a.double(), b.double()
    # With a covariance as R'R, the trace of the product's root is a sum of singular values.
    first, second = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, "r").R for x in (a, b))
    spreads = (
        first.square().sum()
        + second.square().sum()
        - 2 * torch.linalg.svdvals(first @ second.T).sum()
    )
    return float((a.mean(0) - b.mean(0)).square().sum() + spreads)


def dinov2_features(
    images: Tensor, model: str = DINOV2, device: torch.device | str = "cpu"
) -> Tensor:
    """The class token, on images enlarged to 224 a side. `model` is a hub name or a folder."""
    return class_tokens(load_dinov2(model, device), images, device)


def dinov2_distance(
    real: Tensor, fake: Tensor, model: str = DINOV2, device: torch.device | str = "cpu"
) -> float:
    network = load_dinov2(model, device)
    return frechet_distance(*(class_tokens(network, images, device) for images in (real, fake)))


def load_dinov2(model: str, device: torch.device | str) -> Any:
    from transformers import Dinov2Model

    return Dinov2Model.from_pretrained(model).to(device).eval()


@torch.no_grad()
def class_tokens(network: Any, images: Tensor, device: torch.device | str) -> Tensor:
    mean, spread = torch.tensor([IMAGENET_MEAN, IMAGENET_SPREAD], device=device)[..., None, None]
    rows = []
    for batch in tqdm(images.split(16), "DINOv2 features", unit="batch", leave=False):
        large = F.interpolate(batch.to(device) / 255, 224, mode="bicubic", antialias=True).clamp(
            0, 1
        )
        rows.append(network((large - mean) / spread).pooler_output.cpu())
    return torch.cat(rows)


class InColour(Dataset[Tensor]):
    def __init__(self, images: Tensor) -> None:
        self.images = images.expand(-1, 3, -1, -1)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Any) -> Tensor:
        return self.images[index]


def inception_scores(
    real: Tensor, fake: Tensor, weights: str | None = None, device: torch.device | str = "cpu"
) -> dict[str, float]:
    """FID and the Inception score by torch-fidelity, which can download its own `weights`."""
    import torch_fidelity

    if min(len(real), len(fake)) < 2:
        raise ValueError(f"each set needs two samples or more, not {len(real)} and {len(fake)}")
    device = torch.device(device)
    try:
        # torch-fidelity takes no index, and works on the current GPU.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            found = torch_fidelity.calculate_metrics(
                input1=InColour(fake),
                input2=InColour(real),
                fid=True,
                isc=True,
                isc_splits=min(10, len(fake)),
                feature_extractor_weights_path=weights,
                cuda=device.type == "cuda",
                cache=False,
                save_cpu_ram=True,
                verbose=False,
            )
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        raise ValueError(f"Inception's weights or its run failed: {str(error)[:200]}") from error
    except OSError as error:
        raise OSError(
            f"Inception's weights could not be fetched; name a local file ({error})"
        ) from error
    return {
        "fid": float(found["frechet_inception_distance"]),
        "inception_score": float(found["inception_score_mean"]),
    }

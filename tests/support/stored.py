"""The models and the run in tests/stored, which commit 53b404f wrote. The pickles name this file.

To store those of another release, run `python -m tests.support.stored FOLDER` with it installed.
"""

import contextlib
import copy
import json
import lzma
import shutil
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.nn.utils import parametrizations

import dudley_fast as df
from dudley_fast.cli import main
from dudley_fast.train.saved_run import networks

from .files import GREY, TRAIN, idx, saved, write

STORED = Path(__file__).parents[1] / "stored"
DIGITS = {TRAIN: idx(GREY), "t10k-images-idx3-ubyte": idx(GREY)}
TRAINED = 7


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.second = (norm(nn.Conv2d(2, 2, 3, padding=1)) for _ in range(2))
        self.last = nn.Linear(2, 1)

    def forward(self, x):
        x = F.leaky_relu(self.first(x), 0.1)
        return self.last((x + F.leaky_relu(self.second(x), 0.1)).mean((2, 3)))


def our_layers():
    return nn.Sequential(
        df.WNConv2d(2, 4, 3, 2, 1, groups=2, negative_slope=0.2),
        nn.Flatten(2),
        df.WNConv1d(4, 2, 2, dilation=2, bias=False, negative_slope=0.1),
        nn.Flatten(),
        df.WNLinear(4, 1),
    )


def chain(norm):
    return nn.Sequential(norm(nn.Conv2d(2, 3, 4)), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(3, 1))


MODELS = {
    "layers": our_layers,
    "accelerated layers": lambda: df.accelerate(our_layers()),
    "sequential, hooks": lambda: df.accelerate(chain(nn.utils.weight_norm)),
    "sequential, parametrized": lambda: df.accelerate(chain(parametrizations.weight_norm)),
    "captured, hooks": lambda: df.accelerate(Residual(nn.utils.weight_norm)),
    "captured, parametrized": lambda: df.accelerate(Residual(parametrizations.weight_norm)),
}


def critic_step(critic, objective, optimiser, images):
    """Everything that one step computes or changes, in one vector."""
    optimiser.zero_grad()
    terms = objective.critic(critic, *images)
    terms.loss.backward()
    optimiser.step()
    objective.update_multiplier(terms)
    results = *terms, objective.multiplier, *critic.parameters()
    return torch.cat([result.detach().flatten() for result in results])


def new_parts(name):
    critic = MODELS[name]()
    objective = df.DudleyLoss("linear", 0.01, r1_weight=3, multiplier_lr=0.5)
    return critic, objective, torch.optim.SGD(critic.parameters(), 0.1, momentum=0.9)


def store_models(path):
    images, stored = torch.randn(2, 3, 2, 4, 4), {}
    for name in MODELS:
        parts = new_parts(name)
        critic_step(*parts, images)
        pickled = saved(partial(torch.save, parts))  # with whatever a step leaves on them
        states = copy.deepcopy([part.state_dict() for part in parts])
        stored[name] = {"pickled": pickled, "states": states, "next": critic_step(*parts, images)}
    path.write_bytes(lzma.compress(saved(partial(torch.save, (images, stored)))))


def compressible(recipe, frame):
    """Networks whose weights repeat, and of which only each tensor's first few are trained."""
    *models, latent_size = networks(recipe, frame)
    for weight in (p for model in models for p in model.parameters()):
        places = torch.arange(weight.numel()).view_as(weight)
        weight.data.copy_(weight.flatten()[places % TRAINED])
        weight.register_hook(lambda grad, places=places: torch.where(places < TRAINED, grad, 0))
    return *models, latent_size


def trained_weights(run):
    state = torch.load(f"{run}/checkpoint.pt", weights_only=True)
    return {
        f"{part}.{name}": tensor.flatten()[:TRAINED].tolist()
        for part in ("generator", "critic", "average", "objective")
        for name, tensor in state[part].items()
    }


def store_run(path):
    """A run's folder at step 2, with its scores, and the weights that its next step gives."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(Path("digits"), DIGITS)
        settings = "--seed=3", "--set=width=1", "--set=batch_size=4", "--set=average=0.9"
        with mock.patch("dudley_fast.train.commands.networks", compressible):
            main(["train", "digits", "--out=run", "--steps=2", "--save-every=1", *settings])
        main(["eval", "run", "digits"])
        shutil.copytree("run", "later")
        main(["train", "digits", "--out=later", "--steps=3", "--resume"])
        Image.open("later/curves.png").reduce(40).save("run/curves.png")
        with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
            archive.writestr("step-3.json", json.dumps(trained_weights("later")))
            for file in sorted(Path("run").iterdir()):
                archive.write(file)


if __name__ == "__main__":
    from tests.support import stored  # so that the pickles do not name __main__

    torch.manual_seed(0)
    stored.store_models(Path(sys.argv[1], "models.pt.xz"))
    stored.store_run(Path(sys.argv[1], "run.zip").resolve())

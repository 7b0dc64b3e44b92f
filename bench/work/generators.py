"""The steps of other people's generators, before and after `accelerate`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dudley_fast as df
from dudley_fast.convert.copying import copied

from ..families.audio import Vocoder
from ..families.images import BatchNormGenerator
from ..racing.variants import Case, Setting, Work, line_up
from .critics import FAMILY_SECONDS, gradients

# Each one's class, its arguments in a rehearsal, and its input's shape on a GPU and on a CPU.
GENERATORS: dict[str, tuple[Any, tuple[Any, ...], tuple[int, ...], tuple[int, ...]]] = {
    "DCGAN generator": (BatchNormGenerator, (4,), (64, 100, 1, 1), (16, 100, 1, 1)),
    "HiFi-GAN vocoder": (Vocoder, (16, (2,), (3,)), (16, 80, 32), (1, 80, 16)),
}


def squared_error(model: nn.Module, source: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(model(source).float(), target)


def generator_step(name: str, setting: Setting) -> Case:
    """The loss and all the generator's gradients. A random target stands for the critic."""
    build, toy_arguments, gpu_shape, cpu_shape = GENERATORS[name]
    on_gpu = setting.device.type != "cpu"
    generator = build(*toy_arguments * setting.toy).to(setting.device)
    shape = gpu_shape if on_gpu and not setting.toy else cpu_shape
    source = torch.randn(shape, device=setting.device)
    with torch.no_grad():
        target = torch.randn_like(generator(source))

    def ours() -> Work:
        model = df.accelerate(copied(generator))
        return gradients(model, setting, lambda: squared_error(model, source, target))

    def theirs(arrange: Callable[[Any], Any], wrap: Callable[..., Any]) -> Work:
        model, loss_of, arranged = arrange(copied(generator)), wrap(squared_error), arrange(target)
        return gradients(model, setting, lambda: loss_of(model, source, arranged))

    case = line_up(name, len(source), setting, ours, theirs, full=on_gpu)
    if source.ndim == 3 and not on_gpu:  # 1-D weights have no other layout
        del case.variants["channels-last"]
    case.seconds, case.stateless = FAMILY_SECONDS, True
    return case

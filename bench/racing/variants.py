"""What is timed: dudley_fast and the ways to do the same in PyTorch alone."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

import dudley_fast as df

from .three_primitives import on_three_primitives

OURS = "dudley_fast"
WITHOUT_ONEDNN = "eager, without oneDNN"
ON_ATEN = f"{OURS}, aten only"
WARM_UP_CALLS = 2
Work = Callable[[], Sequence[Tensor]]


@dataclass
class Case:
    name: str
    images: int  # real images, or clips, in one call
    # Each builds a function whose first call returns values that must match eager's.
    variants: dict[str, Callable[[], Work]] = field(default_factory=dict)
    seconds: float = 12  # for all rounds together
    inexact: Sequence[str] = ()  # variants that do not give eager's result
    apart: str = ""  # a table of its own: "scaling" or "approximations"
    steps: dict[str, int] = field(default_factory=dict)  # where one call holds several
    turn_seconds: float = 0.02  # a variant's turn repeats its call for at least this long
    stateless: bool = False  # every call gives the same results
    one_layer: bool = False  # its results are checked one by one, and warm on every back end


@dataclass(frozen=True)
class Setting:
    device: torch.device
    precision: str  # "fp32", "tf32", or "bf16" under autocast
    compile: bool
    toy: bool = False  # a rehearsal, whose figures mean nothing
    clock: Callable[[], float] = time.perf_counter

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def autocast(self) -> torch.autocast:
        half = self.precision == "bf16"
        kind = "cuda" if self.device.type == "cuda" else "cpu"  # meta tensors have no autocast
        return torch.autocast(kind, torch.bfloat16, half, cache_enabled=False)


def backpropagated(outputs: Any, seeds: Any, leaves: Sequence[Tensor]) -> list[Any]:
    """The leaves' gradients, taken as a training loop takes them."""
    for leaf in leaves:
        leaf.grad = None
    torch.autograd.backward(outputs, seeds)
    return [leaf.grad for leaf in leaves]


def best_peer(seconds: dict[str, float]) -> str:
    return min((name for name in seconds if OURS not in name), key=seconds.__getitem__)


def stock(module: nn.Module) -> nn.Module:
    """An independent copy made of torch's own layers, as a user would write it."""
    if isinstance(module, nn.Sequential):
        return nn.Sequential(*map(stock, module))
    if isinstance(module, nn.ReLU):
        return nn.ReLU(inplace=True)
    if not isinstance(module, df.WNConv1d | df.WNConv2d):
        return copy.deepcopy(module)
    kind: Any = nn.Conv1d if isinstance(module, df.WNConv1d) else nn.Conv2d
    shape = module.kernel_size, module.stride, module.padding, module.dilation, module.groups
    conv = weight_norm(kind(module.in_channels, module.out_channels, *shape))
    conv.to(module.weight_v.device).load_state_dict(module.state_dict())
    if module.negative_slope is None:
        return nn.Sequential(conv)
    return nn.Sequential(conv, nn.LeakyReLU(module.negative_slope, inplace=True))


def channels_last(value: Any) -> Any:
    ndim = value.ndim if isinstance(value, Tensor) else max(p.ndim for p in value.parameters())
    if ndim < 4:
        return value
    return value.to(memory_format=torch.channels_last_3d if ndim == 5 else torch.channels_last)


def stock_head(
    real: Tensor, fake: Tensor, r1: Tensor | None, multiplier: Any
) -> tuple[Tensor, Tensor]:
    """The default objective's loss, and its bound penalty."""
    real, fake = real.float(), fake.float()
    penalty = (torch.cat([real, fake]).square().mean().sqrt() - 0.5).square()
    loss = fake.mean() - real.mean() + multiplier * penalty
    loss = loss + real.var(correction=0) + fake.var(correction=0)
    return (loss if r1 is None else loss + r1.mean()), penalty


def stock_scores_and_r1(critic: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    scores = critic(x)
    (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return scores, slopes.float().square().flatten(1).sum(1)


def stock_critic_loss(
    critic: nn.Module, real: Tensor, fake: Tensor, with_r1: bool, multiplier: Any = 1.0
) -> tuple[Tensor, Tensor]:
    """With R1, `real` must require grad."""
    scores, r1 = stock_scores_and_r1(critic, real) if with_r1 else (critic(real), None)
    return stock_head(scores, critic(fake), r1, multiplier)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.trace_autograd_ops = True
    return torch.compile(function, dynamic=False)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def in_graph(build: Callable[[], Work], device: torch.device) -> Work:
    work = build()
    replay, token = df.graphed(lambda _: work(), WARM_UP_CALLS), torch.zeros(1, device=device)
    return lambda: replay(token)


def with_cudnn_benchmark(work: Work) -> Work:
    def run() -> Sequence[Tensor]:
        torch.backends.cudnn.benchmark = True
        try:
            return work()
        finally:
            torch.backends.cudnn.benchmark = False

    return run


def on_backend(name: str, work: Work) -> Work:
    def run() -> Sequence[Tensor]:
        with df.use_backend(name):
            return work()

    return run


def line_up(
    name: str,
    images: int,
    setting: Setting,
    ours: Callable[[], Work],
    theirs: Callable[[Callable[[Any], Any], Callable[..., Any]], Work],
    full: bool = True,
    with_r1: bool = False,
) -> Case:
    """`theirs(arrange, wrap)` builds PyTorch's version. Short of `full`, only eager ones run."""
    on_gpu = setting.device.type == "cuda"

    def tuned(wrap: Callable[..., Any]) -> Work:
        return with_cudnn_benchmark(theirs(channels_last, wrap))

    variants: dict[str, Callable[[], Work]] = {
        "eager": lambda: theirs(lambda value: value, uncompiled),
        "channels-last": lambda: tuned(uncompiled),
    }
    if with_r1:
        variants["three primitives"] = lambda: on_three_primitives(tuned(uncompiled))
    if full and setting.compile:
        variants["torch.compile"] = lambda: tuned(compiled)
    variants[OURS] = lambda: with_cudnn_benchmark(ours())
    if not on_gpu:
        variants[ON_ATEN] = lambda: on_backend("aten", ours())
    elif full:
        replayed = variants | {f"{OURS}, Triton only": lambda: on_backend("triton", ours())}
        variants |= {
            f"{label}, graph": partial(in_graph, build, setting.device)
            for label, build in replayed.items()
        }
    return Case(name, images, variants)

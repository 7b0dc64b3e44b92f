"""How `scores_and_r1` and `explain` reach an accelerated model through any wrappers around it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn

from .._torch import saving_hooks
from ..backends import backend_name
from ..plan.steps import ConvStep

PRODUCTS = {2: "linear", 3: "conv1d", 4: "conv2d", 5: "conv3d"}  # by the weight's dimensions


class LayerReport(NamedTuple):
    name: str
    work: str
    why_not_fused: str | None
    backend: str | None = None  # if it is fused


class Break(NamedTuple):
    """A line that runs as it is, between graphs."""

    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.reason} ({self.file}:{self.line})"


class Finding(NamedTuple):
    """How one accelerated module ran."""

    layers: list[LayerReport]
    closed_form: bool
    reason: str
    breaks: tuple[Break, ...] = ()
    multiply_adds: Sequence[int] = ()  # of each layer


class Request(NamedTuple):
    saving_hooks: Any
    findings: list[tuple[nn.Module, Finding]] | None


current: ContextVar[Request | None] = ContextVar("dudley_fast_request", default=None)


@contextmanager
def input_gradient_to_follow(
    findings: list[tuple[nn.Module, Finding]] | None = None,
) -> Iterator[None]:
    token = current.set(Request(saving_hooks(), findings))
    try:
        yield
    finally:
        current.reset(token)


def wants_closed_form() -> bool:
    request = current.get()
    # A checkpoint inside the request will run its forward pass again outside it.
    return (
        request is not None and torch.is_grad_enabled() and request.saving_hooks == saving_hooks()
    )


def findings_so_far() -> list[tuple[nn.Module, Finding]] | None:
    """None unless `explain` is asking."""
    request = current.get()
    return request and request.findings


def activation_name(slope: float | None) -> str:
    return f"LeakyReLU({slope})" if slope else "ReLU"


def fused_report(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    step: ConvStep,
    weight_ndim: int,
    gain: float = 1,
    shape: tuple[int, ...] | None = None,
) -> LayerReport:
    parts = {
        "weight norm": step.normed,
        "transposed " * step.transposed + PRODUCTS[weight_ndim]: True,
        "bias": step.biased,
        "residual": (step.residual, step.shortcut) != (None, None),
        activation_name(step.slope): step.slope is not None,
        "gain": gain != 1,
    }
    work = " + ".join(part for part, present in parts.items() if present)
    return LayerReport(name, work, None, backend_name(device, dtype, step.geometry, shape))

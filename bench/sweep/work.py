"""A trial as a case. Every variant takes and returns tensors in the drawn memory format."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrizations

import dudley_fast as df
from dudley_fast.convert.copying import copied
from dudley_fast.layout import memory_format

from ..racing.three_primitives import on_three_primitives
from ..racing.variants import OURS, Case, Setting, Work, backpropagated, with_cudnn_benchmark
from .layers import Layer
from .trials import Trial

Forward = Callable[[Tensor], Tensor]
GPU_BATCHES = 16  # times the drawn one


def conv_options(layer: Layer) -> dict[str, Any]:
    names = "stride", "padding", "dilation", "groups"
    return {name: getattr(layer, name) for name in names} if layer.sides else {}


def class_name(layer: Layer) -> str:
    return f"Conv{'Transpose' * layer.transposed}{len(layer.sides)}d" if layer.sides else "Linear"


def stock_model(layer: Layer, weight_norm: str | None) -> nn.Sequential:
    sizes = layer.inputs, layer.outputs, *[layer.kernel] * bool(layer.sides)
    module = getattr(nn, class_name(layer))(*sizes, bias=layer.bias, **conv_options(layer))
    if weight_norm:
        wrap = nn.utils.weight_norm if weight_norm == "hook" else parametrizations.weight_norm
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            wrap(module)
    if layer.slope is None:
        return nn.Sequential(module)
    return nn.Sequential(module, nn.LeakyReLU(layer.slope, True) if layer.slope else nn.ReLU(True))


def drop_in(layer: Layer, stock: nn.Module) -> nn.Module:
    kind = getattr(df, f"WN{class_name(layer)}")
    sizes = layer.inputs, layer.outputs, *[layer.kernel] * bool(layer.sides)
    module = kind(*sizes, bias=layer.bias, negative_slope=layer.slope, **conv_options(layer))
    module.to(stock.weight_v.device).load_state_dict(stock.state_dict())
    return module


def as_function(layer: Layer, module: Any, ours: bool) -> Forward:
    name = class_name(layer).replace("Transpose", "_transpose").lower()
    v, g, bias, options = module.weight_v, module.weight_g, module.bias, conv_options(layer)
    if ours:
        op = getattr(df.functional, f"wn_{name}")
        return lambda x: op(x, v, g, bias, negative_slope=layer.slope, **options)

    def forward(x: Tensor) -> Tensor:
        y = getattr(F, name)(x, torch._weight_norm(v, g, 0), bias, **options)
        return (
            y
            if layer.slope is None
            else F.leaky_relu_(y, layer.slope)
            if layer.slope
            else y.relu_()
        )

    return forward


def differentiated(
    order: str, forward: Forward, parameters: list[Tensor], x: Tensor, dy: Tensor
) -> Work:
    """At second order the layer is as one inside a critic with R1: `dy` gets a gradient too."""
    x, seed, dy = x.detach(), dy, dy.detach().requires_grad_()
    source = x.detach().requires_grad_()

    def no_grad() -> list[Tensor]:
        with torch.no_grad():
            return [forward(x)]

    def first() -> list[Tensor]:
        y = forward(source)
        return [y, *backpropagated(y, seed, [source, *parameters])]

    def second() -> list[Tensor]:
        y = forward(source)
        (dx,) = torch.autograd.grad(y, source, dy, create_graph=True)
        return [y, dx, *backpropagated([y, dx], [seed, x], [source, dy, *parameters])]

    return {"no_grad": no_grad, "first": first, "second": second}[order]


def case_of(trial: Trial, setting: Setting) -> Case:
    on_gpu, layer = setting.device.type == "cuda", trial.layer
    if setting.toy:
        layer = layer._replace(batch=2, sides=tuple(min(side, 8) for side in layer.sides))
    elif on_gpu:
        layer = layer._replace(batch=GPU_BATCHES * layer.batch)
    ndim, has_formats = len(layer.input_shape), len(layer.sides) > 1
    given, other = (
        memory_format(not layer.channels_last, ndim),
        memory_format(layer.channels_last, ndim),
    )
    stock = stock_model(layer, trial.weight_norm).to(setting.device)
    x, dy = (
        torch.randn(shape, device=setting.device).to(setting.dtype, memory_format=given)
        for shape in (layer.input_shape, layer.output_shape)
    )

    def build(ours: bool, converts: bool = False) -> Work:
        model = copied(stock)
        if trial.weight_norm is None and has_formats:  # weight norm's result is planar
            model.to(memory_format=other if converts else given)
        inner: Forward = model
        if trial.interface == "functional":
            inner = as_function(layer, model[0], ours)
        elif ours and trial.interface == "layer":
            inner = model = drop_in(layer, model[0])
        elif ours:
            df.accelerate(model)

        def converting(x: Tensor) -> Tensor:
            return inner(x.contiguous(memory_format=other)).contiguous(memory_format=given)

        forward = converting if converts else inner
        if trial.precision == "bf16":
            forward = setting.autocast()(forward)
        work = differentiated(trial.order, forward, list(model.parameters()), x, dy)
        return with_cudnn_benchmark(work) if on_gpu else work

    peers = {"eager": partial(build, False)}
    if has_formats:
        peers["eager, other format"] = partial(build, False, converts=True)
    if trial.order == "second" and layer.sides:
        peers |= {
            name.replace("eager", "three primitives"): lambda peer=peer: on_three_primitives(peer())
            for name, peer in peers.items()
        }
    variants = {**peers, OURS: partial(build, True)}
    return Case(
        str(trial),
        layer.batch,
        variants,
        seconds=0.15,
        turn_seconds=0.004,
        stateless=True,
        one_layer=True,
    )

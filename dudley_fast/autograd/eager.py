"""Stepping aside: a plan as the very calls that eager PyTorch makes, with no Function around them.

Where the convs are PyTorch's anyway, a Function adds its host time, and gains only on a penalty's
second order, on weights that it need not write out, or by keeping images channels-last.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch, reference
from ..backends.aten.backend import AtenBackend
from ..backends.aten.convs import trips_onednn
from ..layout import memory_format
from ..plan.steps import SOURCE, ConvStep
from .operands import layers_of, taps_of
from .passes import Passes
from .resampling import resample
from .sharding import may_be_sharded
from .walking import walked

# A step's multiply-adds, from which the Function's time is lost in the convs', by the
# bytes of a value.
LEAST_WORK_FOR_A_FUNCTION = {2: 2**27, 4: 2**25}
MOST_GROUPS = 4  # torch's double backward takes a conv for each
ALWAYS_IN_FUNCTIONS = (torch.float64,)  # in which their formulas are checked
SMALLEST_NORM = torch.finfo(torch.float32).tiny ** 0.5


def leaves_to_eager(backend: object, x: Tensor) -> bool:
    return type(backend) is AtenBackend and x.dtype not in ALWAYS_IN_FUNCTIONS


def steps_aside(passes: Passes, x: Tensor, parameters: Sequence[Tensor], records: bool) -> bool:
    backend: Any = passes.backend
    steps = passes.plan.steps
    if not leaves_to_eager(backend, x) or not (backend.planar or len(steps) == 1):
        return False
    for k, (step, layer) in enumerate(zip(steps, layers_of(passes.plan, parameters), strict=True)):
        shape, size = step.geometry, passes.input_size(k)
        # oneDNN's channels-last conv can crash on the first, and be wrong on the second.
        if layer.v.ndim != x.ndim or shape.may_miss_input(size) or shape.is_cramped(size):
            return False
        if records and any(step.output_padding or ()):  # torch's third derivative raises
            return False
        if records and trips_onednn(shape, size, x):
            return False
        if layer.g is not None and not suits_fused_norm(layer.v, layer.g):
            return False
    work = sum(
        math.prod(passes.read_shapes[k] if step.transposed else passes.shapes[k + 1])
        * step.geometry.filter_length
        for k, step in enumerate(steps)
        if not step.geometry.is_linear  # whose double backward is as fast in torch
    )
    has_few_groups = all(step.geometry.groups <= MOST_GROUPS for step in steps)
    is_small = has_few_groups and work < LEAST_WORK_FOR_A_FUNCTION[x.itemsize] * len(steps)
    may_be_penalised = records and passes.plan.from_outside
    if may_be_penalised and may_be_sharded():
        return False
    are_heavy = (step.normed and step.geometry in backend.heavy for step in steps)
    spares_large_weights = x.itemsize > 2 and any(are_heavy)
    gains_nothing = is_small or not (may_be_penalised or spares_large_weights)
    return gains_nothing and all(output.ndim == x.ndim for output in passes.plan.outputs)


def suits_fused_norm(v: Tensor, g: Tensor) -> bool:
    """`normalised` reads the norms, which a GPU would have to wait for, and a tracer cannot."""
    is_readable = v.is_cpu and not _torch.dispatch_mode_count()
    return is_readable and v.dtype == torch.float32 and g.shape[:1] + (1,) * (v.ndim - 1) == g.shape


def normalised(v: Tensor, g: Tensor) -> Tensor:
    """By torch's fused op, which has NaN for a zero filter, and a wrong second derivative."""
    weight, norms = _torch.weight_and_norms(v.contiguous(), g.contiguous(), 0)
    if not norms.min().item() > SMALLEST_NORM:
        return reference.weight_norm(v, g)
    if (node := weight.grad_fn) is not None:
        node.register_hook(partial(with_right_history, v, g))
    return weight


def with_right_history(v: Tensor, g: Tensor, grads: Sequence[Any], given: Sequence[Any]) -> Any:
    if not torch.is_grad_enabled() or given[0] is None:
        return None
    pairs = zip(grads, reference.weight_norm_backward(given[0], v, g), strict=True)
    return tuple(None if old is None else new for old, new in pairs)


def product_of(step: ConvStep, ndim: int) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """torch's function, and its arguments after the bias."""
    if ndim == 2:
        return torch.nn.functional.linear, ()
    if ndim == 5:
        return torch.conv3d, (*step.geometry.options, step.geometry.groups)
    shape, axes = step.geometry, slice(4 - ndim, 2)
    stride, padding, dilation = shape.stride[axes], shape.padding[axes], shape.dilation[axes]
    if step.output_padding is None:
        return (torch.conv1d, torch.conv2d)[ndim - 3], (stride, padding, dilation, shape.groups)
    options = stride, padding, step.output_padding[axes], shape.groups, dilation
    return (torch.conv_transpose1d, torch.conv_transpose2d)[ndim - 3], options


def activated(z: Tensor, slope: float | None, keeps_its_input: bool) -> Tensor:
    """In place, or else so that the result may be written to, which ReLU's own may not."""
    if slope == 0 and keeps_its_input:
        return torch.threshold(z, 0, 0)
    return reference.activated(z, slope, not keeps_its_input)


class EagerCalls:
    def __init__(self, passes: Passes, records: bool) -> None:
        plan, ndim = passes.plan, len(passes.source_shape)
        self.plan, self.products = plan, [product_of(step, ndim) for step in plan.steps]
        self.is_lone = plan.slopes[1:] == (None,) and not plan.residual_readers
        written = [output.step for output in plan.outputs if output.written and records]
        self.keeps_its_input = {SOURCE, *plan.residual_readers, *written}
        self.outputs = [
            (o.step + 1, None if o.any_format else memory_format(passes.is_planar(o), ndim))
            for o in plan.outputs
        ]

    def read(self, parameters: Sequence[Tensor], k: int, x: Tensor) -> Tensor:
        if (blur := self.plan.steps[k].blur) is None:
            return x
        taps = taps_of(self.plan, k, parameters, x.dtype).clone()  # as in `copied_taps`
        return resample(x, taps, blur, planar=True)

    def affine(self, parameters: Sequence[Tensor], k: int, x: Tensor) -> Tensor:
        step, (product, options) = self.plan.steps[k], self.products[k]
        v, *others = parameters[self.plan.places[k]]
        weight = normalised(v, others[0]) if step.normed else reference.scaled(v, step.gains.weight)
        bias = reference.scaled(others[-1], step.gains.bias) if step.biased else None
        return product(x, weight, bias, *options)

    def activated(self, k: int, z: Tensor) -> Tensor:
        return activated(z, self.plan.slopes[k], k in self.keeps_its_input)

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if self.is_lone:
            y, ((_, layout),) = self.activated(0, self.affine(parameters, 0, x)), self.outputs
            return (y if layout is None else y.contiguous(memory_format=layout),)
        read, affine = partial(self.read, parameters), partial(self.affine, parameters)
        results = walked(self.plan, x, read, affine, self.activated)
        return tuple(
            [
                results[k] if layout is None else results[k].contiguous(memory_format=layout)
                for k, layout in self.outputs
            ]
        )

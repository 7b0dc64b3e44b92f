"""What a known module computes, as lines that hold no tensors."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm

from ... import _torch, checks
from ...nn.layers import WNLayer
from ...plan.geometry import same_padding
from ...plan.steps import ConvStep
from ..graph.calls import step_of
from ..lazy_weight import lazy_weight
from ..recognise import (
    DROPOUTS,
    FUNCTIONS,
    INPUT_DIMENSIONS,
    is_a,
    is_bare,
    is_unpatched,
    normalised_weight,
    original_class,
)
from .snapshot import Snapshot

# By the input's dimensions, and by whether it is transposed.
PRODUCTS: dict[tuple[int, bool], Callable[..., Any]] = {
    (2, False): F.linear,
    (3, False): torch.conv1d,
    (4, False): torch.conv2d,
    (3, True): torch.conv_transpose1d,
    (4, True): torch.conv_transpose2d,
}
NORMS = _torch.WeightNormStep, _torch.SpectralNormStep
# The numbers of dimensions that each normalisation's batched input may have.
NORMALISATIONS: dict[type, tuple[int, ...]] = {
    nn.BatchNorm1d: (2, 3),
    nn.BatchNorm2d: (4,),
    nn.InstanceNorm1d: (3,),
    nn.InstanceNorm2d: (4,),
    nn.GroupNorm: (2, 3, 4),
}
# The attributes that are read below, of whichever module has them.
SETTINGS = (
    *("stride", "padding", "output_padding", "dilation", "groups", "padding_mode", "transposed"),
    *("negative_slope", "start_dim", "end_dim", "momentum", "eps", "track_running_stats", "dim"),
    *("num_features", "num_channels", "num_groups"),
)


class Line(NamedTuple):
    """`function(x, *tensors, *options)`. If it is `normed`, the first two tensors are v and g."""

    function: Callable[..., Any]
    options: tuple[Any, ...] = ()
    tensors: tuple[Any, ...] = ()  # each one's shape and dtype, or None where there is none
    normed: bool = False
    product: ConvStep | None = None  # for its shapes, if it is a conv or a linear layer
    normalises: tuple[int, tuple[int, ...]] | None = None  # so many channels, in these dimensions


class Spelling(NamedTuple):
    lines: tuple[Line, ...]
    # Does the work of the module's hooks or parametrizations, given its place among the tensors.
    prepare: Callable[[Any, list[Tensor], int], None] | None = None


def leave_lazy_weight(module: nn.Module, tensors: list[Tensor], place: int) -> None:
    module.__dict__["weight"] = lazy_weight(tensors[place], tensors[place + 1])


def compute_weight(module: Any, tensors: list[Tensor], place: int) -> None:
    for hook in _torch.pre_hooks_of(module).values():
        hook(module, ())
    tensors[place] = module.weight


def spelling_of(module: Any, snapshot: Snapshot) -> Spelling | None:
    """None unless it is certain. Gives `snapshot` all that this rests on, the tensors in order."""
    kind = original_class(module)
    has_modes = isinstance(module, (*DROPOUTS, *NORMALISATIONS))
    snapshot.add_module(module, (*SETTINGS, "training") if has_modes else SETTINGS)
    if kind in INPUT_DIMENSIONS and is_unpatched(kind):
        return layer_spelling(module, INPUT_DIMENSIONS[kind], snapshot)
    if is_a(module, nn.Identity) or (is_a(module, *DROPOUTS) and not module.training):
        return Spelling(())
    line = None
    if is_a(module, nn.ReLU):
        line = activation(0)
    elif is_a(module, nn.LeakyReLU):
        line = activation(module.negative_slope)
    elif is_a(module, nn.Flatten) and (axes := whole_numbers(module.start_dim, module.end_dim)):
        line = Line(torch.flatten, axes)
    elif is_a(module, *NORMALISATIONS):
        line = normalisation(module, snapshot)
    return line and Spelling((line,))


def activation(slope: Any) -> Line | None:
    if not isinstance(slope, Real) or not float(slope) >= 0:
        return None
    return Line(F.leaky_relu, (float(slope),)) if slope else Line(F.relu)


def whole_numbers(*values: Any) -> tuple[int, ...] | None:
    return tuple(map(int, values)) if all(isinstance(n, Integral) for n in values) else None


def per_axis(axes: int, *options: Any) -> list[tuple[int, ...]] | None:
    found = [whole_numbers(*each) if isinstance(each, tuple | list) else None for each in options]
    fitting = [each for each in found if each and len(each) == axes]
    return fitting if len(fitting) == len(options) else None


def forms(*tensors: Any) -> tuple[tuple[torch.Size, torch.dtype], ...] | None:
    if not all(type(tensor) in checks.PLAIN_TYPES and tensor.numel() for tensor in tensors):
        return None
    return tuple((tensor.shape, tensor.dtype) for tensor in tensors)


def weight_source(module: Any, snapshot: Snapshot) -> tuple[Any, tuple[str, ...], Any] | None:
    """The module that holds the weight's tensors, their names, and a `Spelling.prepare`."""
    hooks, normed = (
        list(_torch.pre_hooks_of(module).values()),
        normalised_weight(module) is not None,
    )
    if "parametrizations" in _torch.children_of(module):
        for member in module.parametrizations.modules():
            snapshot.add_module(member, SETTINGS)
        if isinstance(module, WNLayer) or list(module.parametrizations) != ["weight"]:
            return None
        steps = module.parametrizations["weight"]
        if not (len(steps) == 1 and is_bare(module) and is_bare(steps) and is_a(steps[0], *NORMS)):
            return None
        if type(steps[0]) is _torch.SpectralNormStep:
            return steps, ("original",), compute_weight
        return (steps, ("original1", "original0"), None) if normed else None
    if isinstance(module, WNLayer):
        return (module, ("weight_v", "weight_g"), None) if is_bare(module) else None
    if not is_bare(module, allowed_pre_hooks=1):
        return None
    if not hooks:
        return module, ("weight",), None
    if normed:
        snapshot.add_hook(hooks[0])
        return module, ("weight_v", "weight_g"), leave_lazy_weight
    if type(hooks[0]) is SpectralNorm and hooks[0].name == "weight":
        snapshot.add_hook(hooks[0])
        return module, ("weight_orig",), compute_weight
    return None


def layer_spelling(module: Any, dimensions: int, snapshot: Snapshot) -> Spelling | None:
    """Any odd layer runs by itself, so that it broadcasts, dispatches or raises as in eager."""
    if (source := weight_source(module, snapshot)) is None:
        return None
    holder, names, prepare = source
    v, *gains = (snapshot.add_tensor(holder, name) for name in names)
    biases = [bias for bias in [snapshot.add_tensor(module, "bias")] if bias is not None]
    if gains and not isinstance(module, WNLayer):
        # torch's own kernel would write out of bounds.
        checks.weight_norm(v.shape, gains[0].shape, dimensions)
    tensors = forms(v, *gains, *biases)
    if tensors is None or v.ndim != dimensions or v.dtype not in checks.FLOAT_DTYPES:
        return None
    options = conv_options(module, v.shape) if dimensions > 2 else ()
    if options is None:
        return None
    step = step_of(v, options, None, False, False)
    if biases and tensors[-1] != ((step.out_channels,), v.dtype):
        return None
    if not (checks.is_sound(step.geometry) and checks.is_input_gradient(step)):
        return None
    if step.transposed:  # in the order of its function
        stride, padding, dilation, groups, output_padding = options
        options = stride, padding, output_padding, groups, dilation
    line = Line(PRODUCTS[dimensions, step.transposed], options, tensors, bool(gains), step)
    if not isinstance(module, WNLayer) or module.negative_slope is None:
        return Spelling((line,), prepare)
    last = activation(module.negative_slope)
    return last and Spelling((line, last))


def conv_options(module: Any, shape: torch.Size) -> tuple[Any, ...] | None:
    axes, padding = len(shape) - 2, module.padding
    if padding == "valid":
        padding = (0,) * axes
    elif padding == "same" and per_axis(axes, module.dilation):
        padding, extra = same_padding(shape[2:], module.dilation)
        if any(extra):
            return None
    ends = [module.output_padding] if module.transposed else []
    options = per_axis(axes, module.stride, padding, module.dilation, *ends)
    if options is None or module.padding_mode != "zeros" or not whole_numbers(module.groups):
        return None
    return *options[:3], int(module.groups), *options[3:]


def normalisation(module: Any, snapshot: Snapshot) -> Line | None:
    """As the module's `forward` calls its function. A last, fifth tensor counts the batches."""
    function, names = getattr(*FUNCTIONS[type(module)]), ["weight", "bias"]
    if not isinstance(module.eps, Real):
        return None
    if function is F.group_norm:
        options: Any = whole_numbers(module.num_groups)
        channels = module.num_channels
    else:
        channels, momentum = module.num_features, module.momentum
        names, tracks = ["running_mean", "running_var", *names], bool(module.track_running_stats)
        counts = function is F.batch_norm and tracks and bool(module.training)
        names += ["num_batches_tracked"] * counts
        if not (momentum is None or isinstance(momentum, Real)):
            return None
        share = None if counts and momentum is None else float(momentum or 0)
        options = bool(module.training) or not tracks, share
    tensors = [snapshot.add_tensor(module, name) for name in names]
    # Statistics that were added or removed by hand are left to the module.
    statistics = tensors[:2] + tensors[4:] if len(tensors) > 2 else []
    if not options or any((each is not None) != tracks for each in statistics):
        return None
    if forms(*(each for each in tensors if each is not None)) is None:
        return None
    if tensors[4:] and (tensors[4].ndim, tensors[4].dtype) != (0, torch.int64):
        return None
    given = tuple(None if each is None else (each.shape, each.dtype) for each in tensors)
    takes = channels, NORMALISATIONS[type(module)]
    return Line(function, (*options, float(module.eps)), given, normalises=takes)

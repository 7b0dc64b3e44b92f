"""What a single module computes, where that is certain.

Types must match exactly and hooks must be absent, since a subclass or a hook can do anything.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..geometry import Geometry, conv_geometry, same_padding
from ..nn import WNConv1d, WNConv2d, WNLinear
from ..nn.layers import WNLayer
from ..specs import Layer

# The number of dimensions of each layer's batched input.
INPUT_DIMENSIONS: dict[type, int] = {
    nn.Linear: 2,
    WNLinear: 2,
    nn.Conv1d: 3,
    WNConv1d: 3,
    nn.Conv2d: 4,
    WNConv2d: 4,
}
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)


def is_bare(module: nn.Module, allowed_pre_hooks: int = 0) -> bool:
    """Whether calling `module` does nothing but run its class's `forward`."""
    return not (
        len(module._forward_pre_hooks) > allowed_pre_hooks
        or module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
        or _has_any_global_hook()
    )


def is_a(module: nn.Module, *kinds: type) -> bool:
    return type(module) in kinds and is_bare(module)


def is_identity(module: nn.Module) -> bool:
    return is_a(module, nn.Identity) or (is_a(module, *DROPOUTS) and not module.training)


def activation_slope(module: Any) -> float | None:
    if is_a(module, nn.ReLU):
        return 0.0
    if is_a(module, nn.LeakyReLU) and module.negative_slope >= 0:
        return float(module.negative_slope)
    return None


def weight_of(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """(v, g) under either of torch's weight norms or ours, or (weight, None) under none."""
    hooks = list(module._forward_pre_hooks.values())
    if hooks and type(hooks[0]) is WeightNorm and (hooks[0].name, hooks[0].dim) == ("weight", 0):
        if not is_bare(module, allowed_pre_hooks=1):
            return None
        hooks[0](module, ())  # keeps `module.weight` current for whoever reads it
        return module.weight_v, module.weight_g
    if not is_bare(module):
        return None
    if isinstance(module, WNLayer):
        return module.weight_v, module.weight_g
    if not parametrize.is_parametrized(module):
        return module.weight, None
    if list(module.parametrizations) != ["weight"]:
        return None
    steps = module.parametrizations["weight"]
    if len(steps) == 1 and type(steps[0]) is _WeightNorm and steps[0].dim == 0:
        return steps.original1, steps.original0
    return None


def as_layer(module: Any, dimensions: int) -> Layer | None:
    """`module` as a fused layer on an input with so many dimensions, if it is one."""
    kind = type(module)
    if kind not in INPUT_DIMENSIONS:
        kind = parametrize.type_before_parametrizations(module)
    if INPUT_DIMENSIONS.get(kind) != dimensions or (weight := weight_of(module)) is None:
        return None
    v, g = weight
    if v.numel() == 0:
        return None
    slope = module.negative_slope if isinstance(module, WNLayer) else None
    if dimensions == 2:
        return Layer(Geometry(v.shape[1], v.shape[0], is_linear=True), slope, v, g, module.bias)
    padding = module.padding
    if padding == "valid":
        padding = (0,) * (dimensions - 2)
    elif padding == "same":
        padding, extra = same_padding(v.shape[2:], module.dilation)
        if any(extra):
            return None
    options = module.stride, padding, module.dilation
    if module.padding_mode != "zeros" or any(len(option) != dimensions - 2 for option in options):
        return None
    return Layer(conv_geometry(v.shape, *options, module.groups), slope, v, g, module.bias)


def is_plain_sequence(module: nn.Module) -> bool:
    """A Sequential whose call is just its children's, in order."""
    kind = type(module)
    return (
        isinstance(module, nn.Sequential)
        and (kind.forward is nn.Sequential.forward or "fuses_its_children" in vars(kind))
        and kind.__call__ is nn.Module.__call__
        and is_bare(module)
    )


def leaves(sequence: nn.Sequential) -> Iterator[nn.Module]:
    for module in sequence:
        if isinstance(module, nn.Sequential) and is_plain_sequence(module):
            yield from leaves(module)
        else:
            yield module

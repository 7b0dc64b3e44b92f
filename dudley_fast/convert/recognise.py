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

from .. import checks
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


def original_class(module: nn.Module) -> Any:
    """`module`'s class before `accelerate` and any parametrizations."""
    kind = type(module).__bases__[0] if "parametrizations" in module._modules else type(module)
    return vars(kind).get("accelerates", kind)


def is_accelerated(module: nn.Module) -> bool:
    return hasattr(type(module), "accelerates")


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


def normalised_weight(module: Any) -> tuple[Tensor, Tensor] | None:
    """(v, g) under either of torch's weight norms, with one norm a filter."""
    hook = next(iter(module._forward_pre_hooks.values()), None)
    if type(hook) is WeightNorm and (hook.name, hook.dim) == ("weight", 0):
        return module.weight_v, module.weight_g
    if parametrize.is_parametrized(module, "weight"):
        steps = module.parametrizations["weight"]
        if len(steps) == 1 and type(steps[0]) is _WeightNorm and steps[0].dim == 0:
            return steps.original1, steps.original0
    return None


def weight_of(module: Any, dimensions: int) -> tuple[Tensor, Tensor | None] | None:
    """(v, g) under either of torch's weight norms or ours, or (weight, None) under none."""
    if isinstance(module, WNLayer):
        plain = is_bare(module) and "parametrizations" not in module._modules
        return (module.weight_v, module.weight_g) if plain else None
    pair = normalised_weight(module)
    if "parametrizations" in module._modules:
        if pair is None or len(module.parametrizations) > 1 or not is_bare(module):
            return None
    elif not is_bare(module, allowed_pre_hooks=int(pair is not None)):
        return None
    if pair is not None:
        checks.weight_norm(*pair, dimensions)  # torch's own kernel would write out of bounds
    for hook in module._forward_pre_hooks.values():
        hook(module, ())  # keeps `module.weight` current for whoever reads it
    return pair or (module.weight, None)


def as_layer(module: Any, dimensions: int) -> Layer | None:
    """`module` as a fused layer on an input with so many dimensions, if it is one."""
    kind = type(module) if type(module) in INPUT_DIMENSIONS else original_class(module)
    if (
        INPUT_DIMENSIONS.get(kind) != dimensions
        or (weight := weight_of(module, dimensions)) is None
    ):
        return None
    v, g = weight
    if not isinstance(v, Tensor) or v.ndim != dimensions or v.numel() == 0:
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


def is_plain_sequence(module: nn.Module, ignore_hooks: bool = False) -> bool:
    """A Sequential whose call is just its children's, in order."""
    kind = original_class(module)
    return (
        isinstance(module, nn.Sequential)
        and kind.forward is nn.Sequential.forward
        and kind.__iter__ is nn.Sequential.__iter__
        and kind.__call__ is nn.Module.__call__
        and (ignore_hooks or is_bare(module))
    )


def leaves(sequence: nn.Sequential) -> Iterator[nn.Module]:
    for module in sequence:
        if isinstance(module, nn.Sequential) and is_plain_sequence(module):
            yield from leaves(module)
        else:
            yield module

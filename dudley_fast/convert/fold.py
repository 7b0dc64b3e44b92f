"""`fold`: a copy of a model with nothing of this library in it, and no weight to compute."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .. import _torch, reference
from ..capture.recognise import normalised_weight, original_class
from ..capture.running import CAPTURE
from ..nn.layers import WNConv, WNLayer
from .accelerated import unwrapped
from .copying import copied, old_key_hooks


def fold(model: nn.Module) -> nn.Module:
    """An independent copy made of ordinary torch modules, for export.

    Weight norm, spectral norm, parametrizations and pruning become plain weights, as in eval mode.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    with torch.no_grad():
        replica = copied(unwrapped(model))
        for module in replica.modules():  # first, because a norm may read a pruned tensor
            for hook in list(_torch.pre_hooks_of(module).values()):
                if isinstance(hook, prune.BasePruningMethod):
                    prune.remove(module, _torch.pruned_name(hook))
        return folded(replica, {})


def folded(module: Any, done: dict[nn.Module, nn.Module]) -> nn.Module:
    if module not in done:
        fold_weights(module)
        for name, child in _torch.children_of(module).items():
            _torch.children_of(module)[name] = None if child is None else folded(child, done)
        done[module] = plain_layer(module) if isinstance(module, WNLayer) else module
    return done[module]


def fold_weights(module: Any) -> None:
    kind, weights = original_class(module), {}
    if pair := normalised_weight(module):
        weights["weight"] = reference.weight_norm(*pair)  # which keeps a zero filter finite
    if parametrize.is_parametrized(module):
        # Not by `remove_parametrizations`: it edits the class that a copy shares with its source.
        steps = _torch.children_of(module).pop("parametrizations").eval()
        weights = {name: step() for name, step in steps.items()} | weights
    module.__class__ = kind
    vars(module).pop(CAPTURE, None)
    for hook in list(_torch.pre_hooks_of(module).values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
    for key in old_key_hooks(module):
        del _torch.load_hooks_of(module)[key]
    for name, weight in weights.items():
        module.register_parameter(name, as_parameter(weight))


def as_parameter(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach().clone())


def plain_layer(layer: Any) -> nn.Module:
    plain: Any
    if isinstance(layer, WNConv):
        kind = getattr(nn, f"Conv{'Transpose' * layer.transposed}{layer.axes}d")
        names = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"
        others = "groups", "padding_mode", *["output_padding"] * layer.transposed
        settings = {name: getattr(layer, name) for name in (*names, *others)}
        plain = kind(**settings, bias=False, device="meta")
    else:
        plain = nn.Linear(layer.in_features, layer.out_features, False, "meta")
    plain.weight = as_parameter(reference.weight_norm(layer.weight_v, layer.weight_g))
    plain.bias = layer.bias
    if layer.negative_slope is not None:
        slope = layer.negative_slope
        plain = nn.Sequential(plain, nn.LeakyReLU(slope) if slope else nn.ReLU())
    for hooks in (_torch.FORWARD_HOOKS, _torch.PRE_HOOKS):
        for table in (hooks, f"{hooks}_with_kwargs"):
            getattr(plain, table).update(getattr(layer, table))
    result: nn.Module = plain.train(layer.training)
    return result

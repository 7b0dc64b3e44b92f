"""Lets modules under torch's weight norms be copied and pickled, which torch itself refuses."""

import copy
import copyreg
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import _torch
from ..capture.running import CAPTURE
from ..nn.keys import load_old_keys

Model = TypeVar("Model", bound=nn.Module)


def detach_into(memo: dict[int, Any], model: nn.Module) -> None:
    """Tells `deepcopy` what to do with the computed `weight` that the hook-based norms leave."""
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf and id(value) not in memo:
                memo[id(value)] = value.detach().clone()


def copied(model: Model) -> Model:
    memo: dict[int, Any] = {}
    detach_into(memo, model)
    return copy.deepcopy(model, memo)


def pickles_itself(kind: Any) -> bool:
    return (
        kind in copyreg.dispatch_table
        or kind.__reduce_ex__ is not object.__reduce_ex__
        or kind.__reduce__ is not object.__reduce__
    )


def as_instance_of(kind: type, module: nn.Module) -> Any:
    """A twin of `module` that shares its attributes."""
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(module))
    return twin


def own_reduction(module: nn.Module, kind: type, protocol: int) -> Any:
    """What `module` would be pickled as, if its class were still `kind`."""
    twin = as_instance_of(kind, module)
    vars(twin).pop(CAPTURE, None)
    reducer = copyreg.dispatch_table.get(kind)
    reduction = reducer(twin) if reducer else twin.__reduce_ex__(protocol)
    if isinstance(reduction, str) or not getattr(reduction[0], "__name__", "").startswith(
        "__newobj"
    ):
        return reduction
    # Pickle would hold these two functions to the class that `module` has now.
    return functools.partial(reduction[0]), *reduction[1:]


def allow_pickling(module: Any) -> None:
    if parametrize.is_parametrized(module):
        kind: Any = type(module)  # torch makes one for each module
        kind.__reduce_ex__ = reduce_parametrized
        for wrapper in old_key_hooks(module).values():
            if list(module.parametrizations) == ["weight"]:
                wrapper.hook = load_old_keys  # in place of a local function


def old_key_hooks(module: nn.Module) -> dict[int, Any]:
    """The hooks by which the parametrized weight norm loads the old one's keys."""
    names = (_torch.OLD_KEYS_HOOK, load_old_keys.__name__)
    hooks: dict[int, Any] = _torch.load_hooks_of(module)
    return {key: each for key, each in hooks.items() if getattr(each.hook, "__name__", "") in names}


def reduce_parametrized(module: Any, protocol: int) -> tuple[Any, ...]:
    plain = as_instance_of(parametrize.type_before_parametrizations(module), module)
    return parametrized, (plain, list(module.parametrizations))


def parametrized(module: nn.Module, names: Sequence[str]) -> nn.Module:
    """Pickled models name this function, so it must stay where it is."""
    _torch.reparametrize(module, names)
    allow_pickling(module)
    return module

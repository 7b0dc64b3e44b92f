"""The two sets of state_dict keys that torch's weight norms save."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from .. import _torch, checks

PARAMETRIZED = {
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


def adopt_keys(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Renames the other API's keys for a module that holds `weight_g` and `weight_v`."""
    if "weight_g" in vars(module)[_torch.PARAMETERS]:
        for ours, theirs in PARAMETRIZED.items():
            if prefix + theirs in state_dict and prefix + ours not in state_dict:
                state_dict[prefix + ours] = state_dict.pop(prefix + theirs)


def load_old_keys(state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """The other way round, as a hook. Pickled models name it, so it must stay where it is."""
    for old, new in PARAMETRIZED.items():
        if prefix + old in state_dict:
            state_dict[prefix + new] = state_dict.pop(prefix + old)


def rename_weight_norm_keys(
    state_dict: Mapping[str, Any], to: Literal["weight_g", "parametrizations"]
) -> dict[str, Any]:
    """`state_dict` with the keys of the old weight norm, or of the parametrization."""
    checks.one_of("to", to, ("weight_g", "parametrizations"))
    names = PARAMETRIZED if to == "parametrizations" else {b: a for a, b in PARAMETRIZED.items()}
    ending = re.compile(rf"(.*\.|)({'|'.join(map(re.escape, names))})")

    def renamed(key: str) -> str:
        found = ending.fullmatch(key)
        # Both keys must be there: the old spectral norm also saves a `weight_v`.
        paired = found and all(found[1] + name in state_dict for name in names)
        return found[1] + names[found[2]] if found and paired else key

    result = OrderedDict((renamed(key), value) for key, value in state_dict.items())
    if hasattr(state_dict, _torch.STATE_METADATA):
        setattr(result, _torch.STATE_METADATA, getattr(state_dict, _torch.STATE_METADATA))
    return result

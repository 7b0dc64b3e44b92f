"""Lists the convs and matrix products of a call as eager runs it, on copies of its modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .. import _torch
from ..nn.layers import WNConv
from .accelerated import unwrapped
from .copying import copied


class Product(NamedTuple):
    module: nn.Module | None  # the innermost one
    is_conv: bool
    work: str
    flop: int


class Survey(_torch.DispatchMode):
    """Each outermost module takes on a copy's state when it is first called."""

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # which loads Triton

        super().__init__()
        self.formulas = flop_registry
        self.products: list[Product] = []
        self.inside: list[nn.Module] = []
        self.own_states: dict[nn.Module, dict[str, Any]] = {}

    def enter(self, module: nn.Module, args: Any) -> None:
        if unwrapped(module) is not module:
            return
        if not self.inside and module not in self.own_states:
            self.own_states[module], module.__dict__ = vars(module), vars(copied(module))
        self.inside.append(module)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.inside and self.inside[-1] is module:
            self.inside.pop()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if formula := self.formulas.get(op.overloadpacket):
            module = self.inside[-1] if self.inside else None
            is_conv, work = op is torch.ops.aten.convolution.default, "matrix product"
            if is_conv:
                work = f"conv{'_transpose' * args[6]}{args[1].ndim - 2}d"
            flop = formula(*args, **(kwargs or {}), out_val=result)
            self.products.append(Product(module, is_conv or isinstance(module, WNConv), work, flop))
        return result


@contextmanager
def surveyed(call: Callable[[], object]) -> Iterator[Survey]:
    """Runs `call`. The modules that it reached stay copies until the block ends."""
    survey = Survey()
    try:
        with (
            register_module_forward_pre_hook(survey.enter),
            register_module_forward_hook(survey.leave, always_call=True),
            survey,
        ):
            call()
        yield survey
    finally:
        for module, state in survey.own_states.items():
            module.__dict__ = state

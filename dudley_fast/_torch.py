"""Every private name of torch's that the library uses. tests/test_private_names.py tries each."""

from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import Function, forward_ad
from torch.utils import _pytree

# Tracers and transforms, under which no Function of ours may run.
jit_tracing_state = torch._C._get_tracing_state
transforms_are_active = torch._C._are_functorch_transforms_active
outside_transforms = temporarily_clear_interpreter_stack
dispatch_mode_count = torch._C._len_torch_dispatch_stack


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    # torch 2.11's Dynamo takes `torch.compiler.is_exporting()` to be true under any compile.
    return torch.compiler._is_exporting_flag


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


# Whether a tensor's values lie at its address.
has_storage = torch._C._has_storage
is_zero_tensor = Tensor._is_zerotensor
version_of = attrgetter("_version")


def form_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Compares classes, kinds, dtypes, devices, shapes, strides and `requires_grad` in one call."""
    guards: Any = torch._C._dynamo.guards
    firsts: dict[int, int] = {}
    twins = [firsts.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]
    unique = list(firsts.values())
    check: Callable[..., bool] = guards.TensorGuards(
        *map(tensors.__getitem__, unique), dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check

    def with_repeats(*given: Tensor) -> bool:
        """`check` refuses a tensor that comes twice."""
        alike = all(map(is_, given, map(given.__getitem__, twins)))
        return alike and check(*map(given.__getitem__, unique))

    return check if len(unique) == len(tensors) else with_repeats


# Settings, at a tenth of the cost of their public getters.
float32_precision = torch._C._get_fp32_precision_getter
is_deterministic = torch._C._get_deterministic_algorithms
cudnn_benchmarks = torch._C._get_cudnn_benchmark
any_autocast_is_on = torch._C._is_any_autocast_enabled
autocast_off = torch._C._DisableAutocast

# Autograd's engine.
engine_will_execute = torch._C._will_engine_execute_node


def saving_hooks() -> Any:
    """The innermost `saved_tensors_hooks`, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def output_forms(ctx: Any) -> list[tuple[list[int], torch.dtype]]:
    return [(output.shape, output.dtype) for output in ctx._input_metadata]


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that looks at each argument for `torch.func`."""
    apply: Callable[..., Any] = super(Function, function).apply  # type: ignore[misc]
    return apply


# Fused, and given the norms, so a zero filter's can be 1. On CPUs and GPUs, for contiguous tensors.
weight_norm_backward = torch.ops.aten._weight_norm_interface_backward.default
multiply_each = torch._foreach_mul  # one launch for many tensors
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)

"""Every private name of torch's that the library uses. See tests/test_private_names.py."""

from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import Function, forward_ad
from torch.nn.utils import parametrizations, parametrize
from torch.utils import _python_dispatch, _pytree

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


# `torch.empty_strided(shape, strides, dtype)` on the current device, at half the cost.
allocators = {
    kind: getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}") for kind in ("cpu", "cuda")
}

# Settings, at a tenth of the cost of their public getters.
float32_precision = torch._C._get_fp32_precision_getter
is_deterministic = torch._C._get_deterministic_algorithms
cudnn_benchmarks = torch._C._get_cudnn_benchmark
any_autocast_is_on = torch._C._is_any_autocast_enabled
autocast_off = torch._C._DisableAutocast

# Autograd's engine.
gradient_hooks_of = attrgetter("_backward_hooks")  # a tensor's
engine_will_execute = torch._C._will_engine_execute_node
engine_run = torch._C._current_graph_task_id  # -1 outside any


def saving_hooks() -> Any:
    """The innermost `saved_tensors_hooks`, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def clear_saved_unless_retained(ctx: Any) -> None:
    ctx.maybe_clear_saved_tensors()


def output_forms(ctx: Any) -> list[tuple[list[int], torch.dtype]]:
    return [(output.shape, output.dtype) for output in ctx._input_metadata]


tensor_hooks = attrgetter("_backward_hooks")


def offer_tensor_hooks(function: type[Function], takes: Callable[[Any, Tensor], bool]) -> None:
    """Autograd will not call the hooks of an output of `function` that `takes(ctx, output)`."""
    node: Any = function._backward_cls
    register = node._register_hook_dict
    node._register_hook_dict = lambda ctx, output: takes(ctx, output) or register(ctx, output)


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that looks at each argument for `torch.func`."""
    apply: Callable[..., Any] = super(Function, function).apply  # type: ignore[misc]
    return apply


# Fused, and given the norms, so a zero filter's can be 1. On CPUs and GPUs, for contiguous tensors.
weight_norm_backward = torch.ops.aten._weight_norm_interface_backward.default
weight_and_norms = torch._weight_norm_interface
multiply_each, add_to_each = torch._foreach_mul, torch._foreach_add_  # each is one launch
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


subclasses_off = torch._C.DisableTorchFunctionSubclass
STATE_METADATA = "_metadata"  # a state dict's versions


def active_ddp_module() -> Any:
    """The DistributedDataParallel whose `forward` is running, or None."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def stop_workers(batches: Any) -> None:
    """Those of a DataLoader's iterator."""
    batches._shutdown_workers()


# Modes, which may replace any op.
DispatchMode = _python_dispatch.TorchDispatchMode
function_mode_count = torch._C._len_torch_function_stack
function_modes = torch.overrides._get_current_function_mode_stack

# A module's own tables, by their keys in its `__dict__`. Nothing public lists its hooks.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
PRE_HOOKS, FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
LATER_HOOKS = FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks"
children_of, pre_hooks_of = attrgetter(CHILDREN), attrgetter(PRE_HOOKS)
later_hooks_of, load_hooks_of = attrgetter(*LATER_HOOKS), attrgetter("_load_state_dict_pre_hooks")
has_global_hooks = nn.modules.module._has_any_global_hook

# The methods that a module's call passes through, and others that a subclass may take over.
CALL_WITH_HOOKS, CONV_FORWARD = "_call_impl", "_conv_forward"
INSTANCE_NORM_FORWARD = "_apply_instance_norm"
LOAD_STATE, REPLICATE = "_load_from_state_dict", "_replicate_for_data_parallel"
# Torch calls this in place of a module's hooks and `forward`, and leaves it out of copies.
CALL_OVERRIDE = "_compiled_call_impl"
COMPILED_MODULE, IS_REPLICA = "_orig_mod", "_is_replica"  # of `torch.compile`; of DataParallel


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


# The norms, as graphs and modules hold them.
WEIGHT_NORM, OLD_KEYS_HOOK = "_weight_norm", "_weight_norm_compat_hook"
weight_norm = torch._weight_norm
WeightNormStep, SpectralNormStep = parametrizations._WeightNorm, parametrizations._SpectralNorm
pruned_name = attrgetter("_tensor_name")


def reparametrize(module: nn.Module, names: Sequence[str]) -> None:
    """Gives a module that holds parametrizations the class that runs them."""
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)


def tensor_without_memory(kind: type[Tensor], like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)


# What Dynamo's graphs hold.
nn_builtins = torch._C._nn
set_grad_enabled = torch._C._set_grad_enabled
log_api_usage = torch._C._log_api_usage_once  # from making a module, as a ModuleList's slice does
Overload, HigherOrderOperator = torch._ops.OpOverload, torch._ops.HigherOrderOperator
arguments_of_overload = attrgetter("_schema.arguments")


def storage_id(tensor: Tensor) -> int:
    """Fake and meta tensors have no address to tell their storages apart by."""
    return int(tensor.untyped_storage()._cdata)


def size_at_capture(size: torch.SymInt) -> int:
    """`int` would pin a size that varies."""
    return int(size.node.hint or 0)


def validates_distributions() -> bool:
    return torch.distributions.Distribution._validate_args


never_compiled = _disable_dynamo  # `torch.compiler.disable` would load Dynamo on import
WRAPPED_CALLBACK = "_torchdynamo_orig_backend"


class Dynamo(NamedTuple):
    """The parts that `capture/tracing.py` sets up, and that `capture/meaning.py` steps into."""

    optimize: Any
    configured: Any
    lock: Any
    unsupported: Any
    guards: Any
    attribute_source: Any
    variable: Any
    constant: Any
    # Each is a class with one of its methods.
    reads_a_value: tuple[type, str]
    calls_numpy: tuple[type, str]
    calls_a_wrapper: tuple[type, str]


def dynamo() -> Dynamo:
    """Loading it takes seconds, and loads Triton."""
    from torch._dynamo import config, convert_frame, exc, guards, optimize, source, variables

    return Dynamo(
        optimize,
        config.patch,
        convert_frame.compile_lock,
        exc.Unsupported,
        guards.GuardBuilder,
        source.AttrSource,
        variables.VariableTracker.build,
        variables.ConstantVariable.create,
        (variables.builder.VariableBuilder, "_wrap"),
        (variables.misc.NumpyVariable, "call_function"),
        (variables.functions.WrapperUserFunctionVariable, "call_function"),
    )


forget_compiled = torch._C._dynamo.eval_frame.reset_code

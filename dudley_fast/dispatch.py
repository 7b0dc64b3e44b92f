"""From a plan and its operands to a Function: autocast, binding, and what plain PyTorch serves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _torch, checks, reference
from .autograd.eager import EagerCalls, activated, leaves_to_eager, steps_aside
from .autograd.engine import autocast_dtype
from .autograd.library import layer_op
from .autograd.linearised import OpenForward, apply_open_stack, by_row, selected, stock_open_results
from .autograd.loss_scale import LossScale
from .autograd.normalisation import NormPasses, apply_normalise
from .autograd.operands import check_layers
from .autograd.passes import Passes
from .autograd.preparing import AllFilters, SharedWeights
from .autograd.stack import Forward, apply_stack
from .autograd.upsampling import Trunk, apply_upsampling
from .autograd.walking import stock_results
from .autograd.whole_chain import ScoresWithR1, apply_scores_and_r1
from .backends import backend_for, forced_name
from .binding import Binding, Bindings
from .layout import as_images, from_images, image_size, looks_planar, memory_format
from .plan.plans import Plan
from .plan.steps import ConvStep, UpsamplingStep
from .specs import Epilogue, Layer, Normalisation

__all__ = [
    "SharedWeights",
    "is_traced",
    "prepare_all",
    "run_norm",
    "run_plan",
    "run_trunk",
    "scores_and_r1_of_plan",
]

FORWARD_PASSES = Bindings(2048)


def is_traced() -> bool:
    """Tracers never see the Functions. Dynamo would silently drop their second order."""
    return (
        torch.compiler.is_compiling()
        or _torch.jit_tracing_state() is not None
        or _torch.transforms_are_active()
        or _torch.in_forward_mode()
    )


def cast(x: Tensor) -> tuple[Tensor, bool]:
    """`x` in the dtype that the layers will compute in, and whether autocast chose that."""
    dtype = autocast_dtype(x) if _torch.any_autocast_is_on() else None
    return (x, False) if dtype is None else (x.to(dtype), True)


def safe_to_save(x: Tensor, weight: Tensor) -> Tensor:
    """A frozen linear layer does not save its input in eager, so the caller may write to it."""
    return x if weight.requires_grad or not torch.is_grad_enabled() else x.clone()


def waits_on_launches(x: Tensor) -> bool:
    """Whether its back end does. As with a pass, only the first such call reads the environment."""
    key = forced_name.get(), x.device, x.dtype
    binding = FORWARD_PASSES.find(key, ()) or FORWARD_PASSES.add(key, (), backend_for(x))
    waits: bool = binding.work.waits_on_launches
    return waits


def checked_passes(
    plan: Plan, x: Tensor, parameters: Sequence[Tensor], casts: bool
) -> tuple[Passes, bool | None] | None:
    """With whether x learns, or None for that if nothing does. None for what no kernel can read."""
    suits_kernels = checks.in_plain_memory([x, *parameters]) and x.numel() > 0
    check_layers(plan, x, parameters, casts)
    if not (suits_kernels and all(map(checks.is_input_gradient, plan.steps))):
        checks.conv_input(x.shape[1], image_size(as_images(x)), plan.for_input(x.shape).steps[0])
        return None
    passes = Passes(plan, backend_for(x), x, parameters)
    records = torch.is_grad_enabled() and (x.requires_grad or bool(passes.learning_steps))
    return passes, x.requires_grad if records else None


def run_plan(
    plan: Plan,
    x: Tensor,
    parameters: Sequence[Tensor],
    unit: Tensor | None = None,
    weights: SharedWeights | None = None,
    sums: list[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """The plan's outputs, outside any trace. `unit` comes from `autograd.linearised`.

    For a `summed` output, `sums` gets what `run_norm` takes, where that spares a launch.
    """
    x, casts = cast(x)
    x = safe_to_save(x, parameters[0]) if plan.starts_with_linear else x
    records, sharing, given = torch.is_grad_enabled(), None, None
    tensors = x, *parameters
    if unit is not None:
        weights = None  # its filters are made for one size
    if weights is not None:
        planar = looks_planar(as_images(x))  # which can decide the back end
        sharing = plan.steps, plan.from_outside, x.shape, planar, x.dtype, records
        given = weights.find(sharing, x.dtype)
        tensors += given.tensors if given else ()
    role = "open" if unit is not None else given.layouts if given else weights is not None
    key = plan, x.shape, role, records, casts, forced_name.get()
    if (binding := FORWARD_PASSES.find(key, tensors)) is None:
        if (checked := checked_passes(plan, x, parameters, casts)) is None:
            return stock_outputs(plan, x, parameters, unit)
        passes, source_learns = checked
        work: object = Forward(passes, source_learns, weights is not None, given)
        if unit is not None:
            work = OpenForward(passes)
        elif steps_aside(passes, x, parameters, source_learns is not None):
            work = EagerCalls(passes, source_learns is not None)
        comes_again = not given or given.layouts[0].is_replayed
        binding = (
            FORWARD_PASSES.add(key, tensors, work, bool(given)) if comes_again else Binding(work)
        )
    if type(binding.work) is EagerCalls:
        outputs = binding.work(x, parameters)
    elif unit is not None:
        outputs = apply_open_stack(binding, parameters, x, by_row(unit, x))
    elif records or casts or weights is not None or sums is not None:
        outputs = apply_stack((binding, weights, sharing, sums), x, *parameters)
    else:
        outputs, _ = binding.run(*tensors)  # a Function would add nothing but its cost
    results: tuple[Tensor, ...] = outputs
    return results


def prepare_all(
    plans: tuple[Plan, ...], parameters: Sequence[Tensor]
) -> Sequence[SharedWeights | None]:
    """The `weights` of each plan, from one launch, where launches count."""
    first, name, apart = parameters[0], forced_name.get(), (None,) * len(plans)
    if first.is_cpu and name is None:
        return apart
    dtype = autocast_dtype(first) or first.dtype
    if (binding := FORWARD_PASSES.find(key := (plans, dtype, name), parameters)) is None:
        if not checks.in_plain_memory(parameters):
            return apart
        like, work = first.new_empty(0, dtype=dtype), None
        if (backend := backend_for(like)).waits_on_launches:
            work = AllFilters(plans, backend, dtype)
            work.check(like, parameters)
        binding = FORWARD_PASSES.add(key, parameters, work)
    if binding.work is None:
        return apart
    with _torch.autocast_off(), torch.no_grad():
        _, saved = binding.run(*parameters)
    return [SharedWeights((dtype, each)) for each in saved.apart()]


def stock_outputs(
    plan: Plan, x: Tensor, parameters: Sequence[Tensor], unit: Tensor | None
) -> tuple[Tensor, ...]:
    images, plan, outputs = as_images(x), plan.for_input(x.shape), []
    if unit is not None and x.numel() > 0:
        results = stock_open_results(plan, images, parameters, unit)
    else:
        results = stock_results(plan, images, parameters)
    for output in plan.outputs:
        layout = memory_format(looks_planar(images) if output.planar is None else output.planar)
        y = results[output.step + 1].contiguous(memory_format=layout)
        outputs.append(from_images(y, *plan.output_form(output)))
    return tuple(outputs)


def traced_layer(images: Tensor, step: ConvStep, layer: Layer, planar: bool) -> Tensor:
    dtype = autocast_dtype(images)
    checks.conv_input(images.shape[1], image_size(images), step)
    checks.operands(images, layer, dtype is not None, step.transposed)
    images = images if dtype is None else images.to(dtype)
    needs_stock_ops = step.transposed or _torch.is_exporting() or _torch.transforms_are_active()
    if torch.compiler.is_dynamo_compiling() and images.numel() > 0 and not needs_stock_ops:
        return layer_op(images, layer, planar)
    y = reference.step(images, layer, step.output_padding)
    return y.contiguous(memory_format=memory_format(planar))


def scores_and_r1_of_plan(
    plan: Plan, x: Tensor, parameters: Sequence[Tensor], penalised: int
) -> tuple[Tensor, Tensor]:
    """For a plan whose one output is a score a sample. The first `penalised` get an R1."""
    x, casts = cast(x)
    x = safe_to_save(x, parameters[0]) if plan.starts_with_linear else x
    tensors: Sequence[Tensor] = x, *parameters
    records = torch.is_grad_enabled()
    scale = LossScale() if x.dtype == torch.float16 and records else None
    if scale:
        tensors = scale.around_inputs(tensors)
    key = plan, x.shape, "R1", penalised, records, casts, forced_name.get()
    if (binding := FORWARD_PASSES.find(key, tensors)) is None:
        if (checked := checked_passes(plan, tensors[0], tensors[1:], casts)) is None:
            scores, r1 = reference.scores_and_r1(lambda x: run_plan(plan, x, parameters)[0], x)
            return scores, r1[:penalised]
        binding = FORWARD_PASSES.add(key, tensors, ScoresWithR1(*checked, penalised))
    scores, r1 = apply_scores_and_r1(binding, *tensors)
    if scale:
        scores, r1 = scale.around_outputs(scores, r1, ())
    return selected(scores) if plan.steps[-1].slope == 0 else scores, r1


def run_norm(
    x: Tensor,
    norm: Normalisation,
    planar: bool | None,
    written: bool = True,
    sums: Sequence[Tensor] = (),
) -> Tensor:
    """For an x of 2 to 5 dimensions. `planar` is None where any format will do."""
    step, weight, bias = norm[:3]
    if step.kind == "group" and not x.is_cpu and autocast_dtype(x):  # the one that autocast widens
        weight, bias = (None if each is None else each.float() for each in (weight, bias))
        x, norm = x.float(), Normalisation(step, weight, bias)
    affine = [each for each in (weight, bias) if each is not None]
    running = [each for each in (*norm[3:], *sums) if each is not None]
    tensors, records = (x, *affine, *running), torch.is_grad_enabled()
    given = weight is None, bias is None, norm.running_mean is None, len(running), len(sums)
    key = step, x.shape, given, planar, written, records, forced_name.get()
    if (binding := FORWARD_PASSES.find(key, tensors)) is None:
        if not (checks.in_plain_memory(tensors) and checks.suits_norm(x, x.shape, norm)):
            return stock_norm(x, norm, planar, written)
        records = records and any(tensor.requires_grad for tensor in tensors)
        ending = Epilogue(planar=bool(planar) and x.ndim > 2, written=written)
        backend = backend_for(x)
        work = (
            None if leaves_to_eager(backend, x) else NormPasses(backend, x, norm, ending, records)
        )
        binding = FORWARD_PASSES.add(key, tensors, work)
    if binding.work is None:
        return stock_norm(x, norm, planar, written)
    result: Tensor = apply_normalise(binding, running, x, *affine)
    return result


def stock_norm(x: Tensor, norm: Normalisation, planar: bool | None, written: bool) -> Tensor:
    step = norm.step
    # torch's channels-last GroupNorm lets a large mean drown the variance.
    x = x.contiguous() if step.kind == "group" else x
    z = reference.stock_normalised(x, norm._replace(step=step._replace(slope=None)))
    y = activated(z, step.slope, keeps_its_input=written)
    if planar is None or x.ndim < 3:
        return y
    return y.contiguous(memory_format=memory_format(planar, x.ndim))


def run_trunk(
    steps: tuple[UpsamplingStep, ...],
    x: Tensor,
    parameters: Sequence[Tensor],
    statistics: Sequence[Tensor],
    planar: bool,
) -> Tensor:
    """A generator's trunk, on operands in the order of `Trunk`."""
    x, casts = cast(x)
    tensors, records = (x, *parameters, *statistics), torch.is_grad_enabled()
    key = steps, x.shape, planar, records, casts, forced_name.get()
    if (binding := FORWARD_PASSES.find(key, tensors)) is None:
        records = records and any(tensor.requires_grad for tensor in tensors)
        trunk = Trunk(steps, backend_for(x), planar, records)
        blocks = trunk.blocks(*tensors)
        for block in blocks:
            checks.operands(x, block.layer, casts)
        if not (checks.in_plain_memory(tensors) and checks.suit_trunk(x, blocks)):
            return reference.upsample(x, blocks, updates_statistics=True)
        work = trunk if trunk.is_worth_it(len(x), blocks) else (trunk, trunk.plans())
        binding = FORWARD_PASSES.add(key, tensors, work)
    if type(binding.work) is tuple:
        trunk, plans = binding.work
        for plan, (layer, _, norm) in zip(plans, trunk.blocks(*tensors), strict=True):
            (x,) = run_plan(plan, x, [layer.v])
            x = x if norm is None else run_norm(x, norm, planar=None, written=False)
        return x
    y: Tensor = apply_upsampling(binding, statistics, x, *parameters)
    return y

"""Every op in plain PyTorch: the specification that the kernels are held to."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import as_images, unstacked
from .plan.geometry import Geometry, Size
from .plan.resampling import Resampling
from .plan.steps import NO_GAINS, Modulation
from .specs import Bound, CriticTerms, Layer, Normalisation, Objective, Upsampler


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32, the precision of all norms and penalties."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def filter_norms(v: Tensor) -> Tensor:
    """Each filter's norm. A zero filter's counts as 1, so it stays zero and can still learn."""
    squares = widened(v).square().sum(tuple(range(1, v.ndim)), keepdim=True)
    return torch.where(squares < torch.finfo(squares.dtype).tiny, 1.0, squares).sqrt()


def weight_norm(v: Tensor, g: Tensor) -> Tensor:
    norms = filter_norms(v)
    return (v * (g.reshape(norms.shape) / norms)).to(v.dtype)


def weight_norm_backward(d_weight: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    norms = filter_norms(v)
    unit = v / norms
    d_g = (unit * d_weight).sum(tuple(range(1, v.ndim)), keepdim=True)
    d_v = torch.addcmul(d_weight, unit, d_g, value=-1) * (g.reshape(norms.shape) / norms)
    return d_v.to(v.dtype), d_g.reshape(g.shape).to(g.dtype)


def activated(x: Tensor, slope: float | None, in_place: bool = False) -> Tensor:
    """A slope of 0 selects, as ReLU does: a product with it would turn infinities into NaN."""
    if slope is None:
        return x
    return F.leaky_relu(x, slope, in_place) if slope else F.relu(x, in_place)


def passes(y: Tensor, slope: float) -> Tensor:
    """Where the activation whose result is `y` has derivative 1. ReLU counts NaN in."""
    return y > 0 if slope else y != 0


def gated(values: Tensor, mask: Tensor, slope: float) -> Tensor:
    """`values` times the activation's derivative. `mask` is its result, or where it `passes`."""
    signs = mask.to(values.dtype)
    if slope:
        return cast(Tensor, torch.ops.aten.leaky_relu_backward(values, signs, slope, False))
    return cast(Tensor, torch.ops.aten.threshold_backward(values, signs, 0))


def scaled(value: Tensor, gain: float) -> Tensor:
    return value if gain == 1 else value * gain


def with_gains_applied(layer: Layer) -> Layer:
    if layer.gains == NO_GAINS:
        return layer
    bias = None if layer.bias is None else scaled(layer.bias, layer.gains.bias)
    return layer._replace(v=scaled(layer.v, layer.gains.weight), bias=bias, gains=NO_GAINS)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Geometry) -> Tensor:
    if shape.frames is None:
        return F.conv2d(x, weight, bias, shape.stride, shape.padding, shape.dilation, shape.groups)
    clips, weight = unstacked(x, shape.frames.inputs), unstacked(weight, shape.frames.taps)
    stride, padding, dilation = shape.options
    return as_images(F.conv3d(clips, weight, bias, stride, padding, dilation, shape.groups))


def conv_backward(
    x: Tensor, weight: Tensor, dy: Tensor, shape: Geometry, wanted: tuple[bool, bool, bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Those that are `wanted` of the gradients of x, the weight and the bias."""
    if frames := shape.frames:
        x, weight, dy = map(
            unstacked, (x, weight, dy), (frames.inputs, frames.taps, frames.outputs)
        )
    options = *shape.options, False, (0,) * (x.ndim - 2), shape.groups
    dx, d_weight, d_bias = torch.ops.aten.convolution_backward.default(
        dy, x, weight, (shape.out_channels,), *options, wanted
    )
    return (
        as_images(dx) if wanted[0] else dx,
        as_images(d_weight) if wanted[1] else d_weight,
        d_bias,
    )


def stack(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    for shape, slope, v, g, bias, _ in map(with_gains_applied, layers):
        weight = v if g is None else weight_norm(v, g)
        if weight.dtype != x.dtype:  # autocast has chosen that of `x`
            weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        if shape.is_linear:
            x = F.linear(x.flatten(1), weight, bias)[:, :, None, None]
        else:
            x = conv(x, weight.reshape(shape.weight_shape), bias, shape)
        x = activated(x, slope)
    return x


def step(x: Tensor, layer: Layer, output_padding: Size | None) -> Tensor:
    """One layer. With an `output_padding`, its conv is transposed."""
    if output_padding is None:
        return stack(x, [layer])
    shape, slope, v, g, bias, _ = with_gains_applied(layer)
    weight = (v if g is None else weight_norm(v, g)).to(x.dtype).reshape(shape.weight_shape)
    options = shape.stride, shape.padding, output_padding, shape.groups, shape.dilation
    bias = None if bias is None else bias.to(x.dtype)
    return activated(F.conv_transpose2d(x, weight, bias, *options), slope)


def normalised(x: Tensor, norm: Normalisation) -> Tensor:
    """Written out, since torch's BatchNorm has a wrong third derivative. It updates nothing."""
    step, (sets, _, channels, width) = norm.step, norm.step.sets_of(x.shape)
    grouped = widened(x).reshape(sets, len(x) // sets, channels // width, width, -1)
    weight, bias, mean, variance = (
        None if each is None else widened(each).reshape(-1, width, 1) for each in norm[1:5]
    )
    if not step.frozen:
        variance, mean = torch.var_mean(grouped, (1, 3, 4), correction=0, keepdim=True)
    assert mean is not None
    assert variance is not None
    y = (grouped - mean) * (variance + step.eps).rsqrt()
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return activated(y.reshape(x.shape).to(x.dtype), step.slope)


def stock_normalised(x: Tensor, norm: Normalisation) -> Tensor:
    """By torch's own functions, with their errors and their updates."""
    step, weight, bias, mean, variance, batches = norm
    if step.kind == "group":
        return activated(F.group_norm(x, step.groups or 0, weight, bias, step.eps), step.slope)
    count = None if batches is None else batches.add_(1)
    momentum = 1 / float(cast(Tensor, count)) if step.momentum is None else step.momentum
    function = F.batch_norm if step.kind == "batch" else F.instance_norm
    y = function(x, mean, variance, weight, bias, not step.frozen, momentum, step.eps)
    return activated(y, step.slope)


def upsample(x: Tensor, blocks: Sequence[Upsampler], updates_statistics: bool = False) -> Tensor:
    for layer, size, norm in blocks:
        least = layer.geometry.transposed_size((x.shape[2], x.shape[3]), (0, 0))
        x = step(x, layer, (size[0] - least[0], size[1] - least[1]))
        if norm is not None:
            x = stock_normalised(x, norm) if updates_statistics else normalised(x, norm)
    return x


def padded(x: Tensor, *sides: int) -> Tensor:
    """`F.pad`, which by itself refuses to crop more than there was before the padding."""
    for limit in (max, min):
        if any(amounts := [limit(side, 0) for side in sides]):
            x = F.pad(x, amounts)
    return x


def resample(x: Tensor, taps: Tensor, step: Resampling) -> Tensor:
    (rows, columns), margin = step.axes, int(step.replicates)
    x = F.pad(x, (margin,) * 4, "replicate") if margin else x
    batch, channels, height, width = x.shape
    spaced = F.pad(x[:, :, :, None, :, None], (0, columns.up - 1, 0, 0, 0, rows.up - 1))
    spaced = spaced.reshape(batch, channels, height * rows.up, width * columns.up)
    sides = [side - margin * axis.up for axis in (columns, rows) for side in axis[3:]]
    weight = (taps.flip(2, 3) if step.flipped else taps).expand(channels, -1, -1, -1)
    return F.conv2d(
        padded(spaced, *sides), weight, None, (rows.down, columns.down), groups=channels
    )


def modulate(
    x: Tensor, scale: Tensor, noise: Tensor | None, bias: Tensor | None, step: Modulation
) -> Tensor:
    z = x * scale
    for term in noise, bias:
        z = z if term is None else z + term
    return scaled(activated(z, step.slope), step.gain)


def kernel_energy(weight: Tensor) -> Tensor:
    return weight.square().sum((-2, -1)).reshape(weight.shape[-4:-2])


def demodulation(energy: Tensor, scale: Tensor, eps: float) -> Tensor:
    """The reciprocal norm of each filter, once each sample's `scale` is on its channels."""
    return (F.linear(scale.reshape(-1, energy.shape[1]).square(), energy) + eps).rsqrt()


def scores_and_r1(critic: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """The general double backward: right for any critic."""
    differentiable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        x = x.clone() if x.is_inference() else x
        x = x if x.requires_grad else x.detach().requires_grad_()
        scores = critic(x)
        if not isinstance(scores, Tensor):
            raise TypeError(why_not_scores(scores))
        (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=differentiable)
    r1 = widened(slopes).square().unsqueeze(-1).flatten(1).sum(1)
    return (scores if differentiable else scores.detach()), r1


def why_not_scores(returned: object) -> str:
    fault = f"critic must return a tensor of scores, not {type(returned).__name__}."
    advice = "If it returns (scores, anything else), pass `has_aux=True`."
    if isinstance(returned, list | tuple):
        joined = "lambda x: torch.cat([s.flatten(1) for s in critic(x)], 1)"
        return f"{fault} Join several sets of scores, as in `{joined}`. {advice}"
    return f"{fault} Pick them out, as in `lambda x: critic(x)['scores']`. {advice}"


def bounded(scores: Tensor, bound: Bound) -> Tensor:
    scores = widened(scores)
    if bound == "tanh":
        return scores.tanh()
    if bound == "softplus":
        return F.logsigmoid(scores)
    return scores


def bound_penalty(f: Tensor, objective: Objective) -> Tensor:
    if objective.bound is None:
        return f.new_zeros(())
    if objective.bound == "softplus":
        return (f - math.log(0.5)).square().mean()
    squares = f.square().mean() if objective.norm == "rms" else f.square().sum()
    return size_penalty(squares, objective.gamma)


def size_penalty(squares: Tensor, gamma: float) -> Tensor:
    # The square root has no derivative at zero; take 0 there, at every order.
    zero = squares == 0
    size = torch.where(zero, 0.0, torch.where(zero, 1.0, squares).sqrt())
    return (size - gamma).square()


def critic_loss(
    real_scores: Tensor,
    fake_scores: Tensor,
    r1: Tensor | None,
    multiplier: Tensor | float,
    objective: Objective,
) -> CriticTerms:
    real = bounded(real_scores, objective.bound).flatten()
    fake = bounded(fake_scores, objective.bound).flatten()
    gap = real.mean() - fake.mean()
    penalty = bound_penalty(torch.cat([real, fake]), objective)
    variance = real.var(correction=0) + fake.var(correction=0)
    r1_mean = gap.new_zeros(()) if r1 is None else widened(r1).mean()
    if isinstance(multiplier, Tensor):
        # A copy, because the multiplier may be updated in place before the backward pass.
        multiplier = multiplier.to(gap.dtype, copy=True)
    loss = multiplier * penalty + objective.dv_weight * variance + objective.r1_weight * r1_mean
    return CriticTerms(loss - gap, gap, penalty, variance, r1_mean)


def generator_loss(fake_scores: Tensor, bound: Bound) -> Tensor:
    return -bounded(fake_scores, bound).mean()

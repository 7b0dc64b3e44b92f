"""Seeded trials that each change one tensor's form, before or during a step.

Whatever the change, the step must raise or give the right values. For a long run:

    python -m tests.support.malformed FIRST_SEED COUNT
"""

import copy
import random
import sys
from collections import Counter
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import dudley_fast as df
from dudley_fast.autograd import library

from . import cases, plain


def spread(t):
    return torch.stack([t, torch.zeros_like(t)], -1)[..., 0]


def reversed_strides(t):
    axes = tuple(reversed(range(t.ndim)))
    return t.permute(axes).contiguous().permute(axes)


def with_storage(t, fraction):
    t = t.clone()
    t.untyped_storage().resize_(int(t.nbytes * fraction))
    return t


def resized(t, dice, by):
    shape = list(t.shape) or [1]
    axis = dice.randrange(len(shape))
    shape[axis] = by(shape[axis])
    return t.new_ones(shape)


# These keep the values, so nothing may raise.
HARMLESS = {
    "spread out": lambda t, dice: spread(t),
    "reversed strides": lambda t, dice: reversed_strides(t),
    "offset": lambda t, dice: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
    "planar": lambda t, dice: t.clone(memory_format=torch.contiguous_format),
    "channels-last": lambda t, dice: (
        t.clone(memory_format=torch.channels_last) if t.ndim == 4 else t.clone()
    ),
}
HARMFUL = {
    "lazily negated": lambda t, dice: torch._neg_view(-t) if t.is_floating_point() else t,
    "shorter": lambda t, dice: resized(t, dice, lambda side: side // 2),
    "longer": lambda t, dice: resized(t, dice, lambda side: 2 * side + 1),
    "one value": lambda t, dice: t.new_ones(dice.choice([(), (1,)])),
    "empty": lambda t, dice: t.new_empty(0),
    "one more axis": lambda t, dice: torch.stack([t, t], dice.randint(0, t.ndim)),
    "one axis fewer": lambda t, dice: t[..., 0] if t.ndim else t,
    "wider dtype": lambda t, dice: t.double(),
    "released": lambda t, dice: with_storage(t, 0),
    "half released": lambda t, dice: with_storage(t, 0.5),
}
ERRORS = ValueError, TypeError, RuntimeError, IndexError


def conv_of(dice, kind, widths):
    geometry, shape = cases.random_conv(dice.random(), widths)
    options = geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, geometry.groups
    if dice.random() < 0.4:  # the shapes that have kernels of their own
        options = *dice.choice([(4, 2), (3, 1), (4, 1)]), 1, 1, 1
        shape = (*shape[:2], dice.randint(3, 9), dice.randint(3, 9))
    return kind(geometry.in_channels, geometry.out_channels, *options), torch.randn(shape)


def critic(dice, widths):
    kind = dice.choice(("plain", "normalised", "own"))
    wrap = weight_norm if kind == "normalised" else lambda layer: layer
    conv, x = conv_of(dice, df.WNConv2d if kind == "own" else nn.Conv2d, widths)
    with df.use_backend("aten"):
        features = conv(x)[0].numel()
    linear = df.WNLinear if kind == "own" else nn.Linear
    modules = wrap(conv), nn.LeakyReLU(dice.choice((0, 0.2))), nn.Flatten()
    head = wrap(linear(features, 3)), nn.LeakyReLU(0.1), wrap(linear(3, 1))
    return cases.shaken(nn.Sequential(*modules, *head)), x


def generator(dice, widths):
    channels = [dice.choice(widths) for _ in range(3)]
    first, last = (nn.ConvTranspose2d(*channels[k : k + 2], 4, 2, 1, bias=False) for k in (0, 1))
    model = nn.Sequential(first, nn.BatchNorm2d(channels[1]), nn.ReLU(), last)
    return model, torch.randn(2, channels[0], 2, 3)


def first_order(api, model, x):
    return model(x).sin().sum()


def penalised(api, model, x):
    scores, r1 = api.scores_and_r1(model, x)
    return scores.sin().sum() + r1.sum()


def penalised_through_a_call(api, model, x):
    return penalised(api, lambda x: model(x), x)


def double_backward(api, model, x):
    return penalised(plain, model, x)


def dudley(api, model, x):
    fake = torch.arange(x.numel()).cos().view(x.shape).to(x.device, x.dtype)
    if api is plain:
        return plain.critic_loss(model, x, fake)
    return df.DudleyLoss().critic(model, x, fake).loss


LOSSES = first_order, penalised, penalised_through_a_call, double_backward, dudley
MOMENTS = "before", "between the passes", "as it is saved", "in a gradient"


def operands(model, x):
    return [x, *model.parameters(), *model.buffers()]


def step(api, loss_of, model, x, between=lambda loss: None, saving=None):
    with saving or nullcontext():
        loss = loss_of(api, model, x)
    between(loss)
    return [loss, *torch.autograd.grad(loss, [x, *model.parameters()])]


def tidied(tensor):
    return tensor.to(torch.float32, copy=True)


def eager_step(loss_of, model, x):
    for tensor in [x, *model.parameters()]:
        tensor.data = tidied(tensor.data)
    return step(plain, loss_of, plain.stock_twin(model), x.detach().requires_grad_())


def function_nodes(loss):
    found, waiting = {}, [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found[node] = isinstance(node, torch.autograd.function.BackwardCFunction)
            waiting += [below for below, _ in node.next_functions]
    return [node for node, is_function in found.items() if is_function]


def model_trial(dice, change, widths, device):
    """The values of a step with one change, and a function that gives the right ones."""
    build = dice.choice((critic, critic, critic, generator))
    loss_of = dice.choice(LOSSES if build is critic else (first_order, double_backward))
    model, x = build(dice, widths)
    model, x, moment = model.to(device), x.to(device).requires_grad_(), dice.choice(MOMENTS)
    twin, twin_x = copy.deepcopy(model), x.detach().clone()
    place = dice.randrange(len(operands(model, x)))
    df.accelerate(model)

    def replace(tensor, state=dice.getstate()):  # noqa: B008
        dice.setstate(state)
        tensor.data = change(tensor.data, dice)

    def between(loss):
        if moment == "between the passes":
            replace(operands(model, x)[place])
        elif moment == "in a gradient" and (nodes := function_nodes(loss)):
            dice.choice(nodes).register_prehook(on_gradients)

    def on_gradients(grads):
        grads = [None if grad is None else grad.clone() for grad in grads]
        for grad in [grad for grad in grads if grad is not None][:1]:
            replace(grad)
        return tuple(grads)

    def truth():
        if moment == "before":
            replace(operands(twin, twin_x)[place])
        return eager_step(loss_of, twin, twin_x)

    if moment == "before":
        replace(operands(model, x)[place])
    saving = changing_what_functions_save(change, dice) if moment == "as it is saved" else None
    return lambda: step(df, loss_of, model, x, between, saving), truth


def changing_what_functions_save(change, dice):
    """PyTorch's own nodes trust such a hook too, so they get their tensors back unchanged."""

    def unpack(tensor):
        node = torch._C._current_autograd_node()
        ours = hasattr(node, "layouts")
        return change(tensor, dice) if ours and dice.random() < 0.3 else tensor

    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack)


def op_trial(dice, change, widths, device):
    """The same for a direct call of a `torch.library` op or a loss head."""
    geometry, shape = cases.random_conv(dice.random(), widths)
    numbers, size = [int(number) for number in geometry[:-1]], shape[2:]
    options = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
    outputs = shape[0], geometry.out_channels, *geometry.output_size(size)
    filters, stock = geometry.weight_shape, torch.nn.grad
    shapes, ours, theirs = dice.choice(
        [
            (
                (shape, filters, filters[:1]),
                lambda *given: [library.conv(*given, numbers, None, True)],
                lambda *given: [nn.functional.conv2d(*given, *options)],
            ),
            (
                (outputs, filters),
                lambda *given: [library.input_grad(*given, numbers, size, True)],
                lambda dy, weight: [
                    stock.conv2d_input((len(dy), *shape[1:]), weight, dy, *options)
                ],
            ),
            (
                (shape, outputs),
                lambda *given: [library.weight_grad(*given, numbers)],
                lambda x, dy: [stock.conv2d_weight(x, filters, dy, *options)],
            ),
            (((5, 1), (3, 2), (5,)), df.functional.critic_loss, plain.head),
        ]
    )
    tensors = [torch.randn(sides, device=device) for sides in shapes]
    place = dice.randrange(len(tensors))
    tensors[place] = change(tensors[place], dice)
    return lambda: ours(*tensors), lambda: theirs(*map(tidied, tensors))


def trial(seed, widths=(1, 3, 8, 16, 17), device="cpu"):
    """Returns "right" or "refused", and fails on anything else."""
    dice = random.Random(seed)
    torch.manual_seed(seed)
    name, change = dice.choice([*HARMLESS.items(), *HARMFUL.items()])
    run, truth = dice.choice((model_trial, model_trial, op_trial))(dice, change, widths, device)
    try:
        values = run()
    except ERRORS:
        if name in HARMLESS:
            raise
        return "refused"
    for value, right in zip(values, truth(), strict=True):
        slack = 1e-3 * max(1.0, float(right.detach().norm()))
        torch.testing.assert_close(value, right.to(value), rtol=0, atol=slack, equal_nan=True)
    return "right"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with df.use_backend("native"):
        print(Counter(map(trial, range(first, first + count))))

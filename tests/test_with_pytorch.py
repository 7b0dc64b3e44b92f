"""Accelerated models under autocast, GradScaler, checkpointing and torch.compile."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dudley_fast as df
from bench.families import FAMILIES
from dudley_fast.autograd import library
from dudley_fast.convert.copying import copied

from .support import cases, critics, plain
from .support.critics import Around, images, pair


def residual():
    return Around(critics.STEPS[1][0])


def penalised_grads(function, model, x, scale=1.0):
    scores, r1 = function(model, x)
    loss = scores.double().tanh().sum() + r1.sum()
    return [grad / scale for grad in plain.grads(loss * scale, model.parameters())]


def flat(grads):
    return torch.cat([grad.flatten() for grad in grads])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["R3GAN", "StyleGAN2, no deviation", "DCGAN"])
def test_under_autocast_the_error_is_within_twice_eagers(name, dtype, in_functions):
    build, shape = FAMILIES[name]
    eager = build(16)
    fast, exact = df.accelerate(copied(eager)), copied(eager).double()
    errors = [[], []]
    for _ in range(4):
        x = torch.randn(2, *shape)
        truth = flat(penalised_grads(plain.scores_and_r1, exact, x.double()))
        for found, function, model in zip(
            errors, (df.scores_and_r1, plain.scores_and_r1), (fast, eager), strict=True
        ):

            def cast(model, x, function=function):
                with torch.autocast("cpu", dtype):
                    return function(model, x)

            found.append([plain.error(flat(penalised_grads(cast, model, x, 128.0)), truth)])
    plain.assert_within_twice(*errors)
    with torch.autocast("cpu", dtype):
        assert fast(x).dtype == eager(x).dtype
        assert "Stack" in cases.graph_nodes(fast(x))


def test_grad_scaler_skips_overflows_and_then_steps_as_float32_would():
    model, x = df.accelerate(residual()), torch.randn(4, 3, 8, 8)
    truth = flat(penalised_grads(df.scores_and_r1, model, x))
    start = flat(model.parameters()).detach()
    optimiser = torch.optim.SGD(model.parameters(), 1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    while torch.equal(flat(model.parameters()), start):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scores, r1 = df.scores_and_r1(model, x)
        scaler.scale(scores.float().tanh().sum() + r1.sum()).backward()
        scaler.step(optimiser)
        scaler.update()
    assert 2.0**8 < scaler.get_scale() < 2.0**24
    assert plain.error(start - flat(model.parameters()), truth) < 0.02


@pytest.mark.parametrize("place", ["around the penalty", "around the critic"])
def test_checkpointing_gives_the_same_gradients(place):
    def checkpointed(model, x):
        if place == "around the penalty":
            return checkpoint(df.scores_and_r1, model, x, use_reentrant=False)
        return df.scores_and_r1(lambda x: checkpoint(model, x, use_reentrant=False), x)

    (fast, twin), x = pair(residual()), images()
    plain.assert_close(
        penalised_grads(checkpointed, fast, x), penalised_grads(plain.scores_and_r1, twin, x)
    )


def test_retain_graph_accumulation_and_a_stale_graph():
    (fast, twin), x = pair(residual()), images()
    for function, model in ((df.scores_and_r1, fast), (plain.scores_and_r1, twin)):
        scores, r1 = function(model, x)
        for loss in (r1.sum(), scores.sum(), r1.square().sum()):
            loss.backward(retain_graph=True)
    plain.assert_close(*([p.grad for p in model.parameters()] for model in (fast, twin)))
    _, r1 = df.scores_and_r1(fast, x)
    with torch.no_grad():
        fast.conv.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        r1.sum().backward()


@pytest.mark.parametrize("seed", range(3))
def test_opcheck(seed):
    geometry, shape = cases.random_conv(seed)
    numbers, planar = [int(number) for number in geometry[:-1]], seed != 1
    x, weight, bias, dy = (
        torch.randn(sides, requires_grad=True)
        for sides in (
            shape,
            geometry.weight_shape,
            geometry.out_channels,
            (shape[0], geometry.out_channels, *geometry.output_size(shape[2:])),
        )
    )
    g = bias.detach().clone().requires_grad_()
    torch.library.opcheck(library.conv, (x, weight, bias, numbers, 0.2, planar))
    torch.library.opcheck(library.input_grad, (dy, weight, numbers, shape[2:], planar))
    torch.library.opcheck(library.weight_grad, (x, dy, numbers))
    torch.library.opcheck(library.LAYER, (x, weight, g, bias, numbers, None, planar))


def test_the_ops_are_right_at_both_orders():
    geometry, shape = cases.random_conv(4, widths=(1, 2), spare=2)
    sides = shape, geometry.weight_shape, geometry.out_channels, geometry.out_channels
    inputs = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in sides]

    def layer(*tensors):
        return library.LAYER(*tensors, [int(number) for number in geometry[:-1]], 0.2, True)

    assert torch.autograd.gradcheck(layer, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.compiles)]
)
def test_first_order_compiles_whole_and_keeps_the_fused_ops(backend):
    torch.compiler.reset()
    critic, objective = cases.tiny_critic().double(), df.DudleyLoss(r1_weight=0.0)
    step = torch.compile(
        lambda real, fake: objective.critic(critic, real, fake).loss,
        fullgraph=True,
        backend=backend,
    )
    for batch in (3,) if backend == "inductor" else (3, 5):
        real, fake = images(batch).detach(), images(batch).detach()
        twin = plain.twin(critic)
        truths = plain.grads(plain.critic_loss(twin, real, fake, r1_weight=0), twin.parameters())
        plain.assert_close(plain.grads(step(real, fake), critic.parameters()), truths)
    with torch.profiler.profile() as profile:
        step(real, fake).backward()
    ops = {f"dudley_fast::{name}" for name in ("conv", "input_grad", "weight_grad")}
    assert ops <= {event.name for event in profile.events()}


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_only_stock_ops(strict):
    critic, x = cases.tiny_critic().double(), images().detach()
    program = torch.export.export(critic, (x,), strict=strict)
    assert not [node for node in program.graph.nodes if "dudley_fast" in str(node.target)]
    torch.testing.assert_close(program.module()(x), critic(x))


def test_an_accelerated_module_compiles_whole():
    torch.compiler.reset()
    (fast, twin), x = pair(residual()), images()
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    plain.assert_close(
        *(plain.grads(model(x).sum(), [x, *model.parameters()]) for model in (compiled, twin))
    )


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("chain", [True, False])
def test_the_second_order_under_compile_is_right_or_raises(backend, chain):
    torch.compiler.reset()
    fast, twin = pair(residual())
    if chain:
        twin = plain.twin(fast := cases.tiny_critic().double())
    x, compiled = images(), torch.compile(fast, backend=backend)
    truths = penalised_grads(plain.scores_and_r1, twin, x)
    plain.assert_close(penalised_grads(df.scores_and_r1, compiled, x), truths)
    step = torch.compile(lambda model, x: df.scores_and_r1(model, x), backend=backend)
    plain.assert_close(penalised_grads(step, fast, x), truths)
    for function in (plain.scores_and_r1, lambda m, x: df.scores_and_r1(lambda x: m(x), x)):
        if backend == "eager":
            plain.assert_close(penalised_grads(function, compiled, x), truths)
        else:
            with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
                penalised_grads(function, compiled, x)


def test_vmap_and_dispatch_modes_see_plain_pytorch():
    (fast, twin), x = pair(Around(lambda m, x: nn.functional.relu(m.conv(x)))), images()
    slopes = torch.func.vmap(torch.func.grad(lambda x: fast(x[None]).sum()))(x)
    plain.assert_close([slopes], plain.grads(twin(x).sum(), [x]))
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        fast(x.detach())
    assert counter.get_total_flops() > 0
    assert "Stack" in cases.graph_nodes(fast(x))

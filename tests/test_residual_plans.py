"""Plans with an activation before the first conv, residual sums, shortcuts and blurs."""

import random

import pytest
import torch
import torch.nn.functional as F

import dudley_fast as df
from dudley_fast import dispatch
from dudley_fast.plan.geometry import Geometry
from dudley_fast.plan.plans import Output, plan_of
from dudley_fast.plan.resampling import Axis, Resampling
from dudley_fast.plan.steps import SOURCE, ConvStep

from .support import plain

SLOPES = 0.1, 0.0, None
BLUR = Resampling(Axis(3, before=1, after=1), Axis(2, before=1))


class Drawn:
    """Convs that keep the shape, then one that gives a score."""

    def __init__(self, seed, width, dtype, device="cpu", depth=4, branches=False):
        dice, steps, untaken = random.Random(seed), [], [SOURCE]
        for k in range(depth):
            dilation, takes = dice.choice((1, 2)), dice.random() < 0.7
            shape = Geometry(width, width, 3, 3, 1, 1, *[dilation] * 4)
            residual = untaken.pop(dice.randrange(len(untaken))) if takes else None
            flags = dice.random() < 0.5, dice.random() < 0.8, dice.choice((None, None, (0, 0)))
            steps.append(ConvStep(shape, dice.choice(SLOPES), *flags, residual))
            untaken.append(k)
        if branches:
            sources = {2: dice.choice((SOURCE, 0)), 3: 1} if seed % 3 else {1: SOURCE}
            for k, source in sources.items():
                steps[k] = steps[k]._replace(residual=None, shortcut=source)
            for k in dice.sample(range(1, depth), 2):
                steps[k] = steps[k]._replace(blur=BLUR)
        steps.append(ConvStep(Geometry(width, 1, 4, 5), None, False, True))
        outputs = Output(dice.randrange(depth)), Output(depth, 1)
        self.plan, self.scoring = (
            plan_of(tuple(steps), each, True, SLOPES[seed % 3]) for each in (outputs, outputs[1:])
        )
        self.parameters = [
            (torch.randn(shape, dtype=dtype, device=device) / width).requires_grad_()
            for geometry, _, normed, biased, *_ in steps
            for shape in (geometry.weight_shape, *[geometry.out_channels] * (normed + biased))
        ]
        self.taps = [
            torch.randn(dice.choice((1, width)), 1, 3, 2, dtype=dtype, device=device) / 2
            for step in steps
            if step.blur
        ]
        x = torch.randn(3, width, 4, 5, dtype=dtype, device=device)
        self.x = x.to(memory_format=torch.channels_last) if seed % 2 else x

    def fused(self, x):
        return dispatch.run_plan(self.plan, x, self.parameters + self.taps)

    def eager(self, x):
        flat, taps, sums = iter(self.parameters), iter(self.taps), {SOURCE: x}
        results = {SOURCE: (x := plain.activated(x, self.plan.slopes[SOURCE]))}
        for k, step in enumerate(self.plan.steps):
            weight, shape = next(flat), step.geometry
            if step.normed:
                weight = plain.normalised(weight, next(flat).view(-1, 1, 1, 1))
            conv, bias = F.conv_transpose2d if step.transposed else F.conv2d, None
            bias = next(flat) if step.biased else None
            read, width = results.get(step.shortcut, x), shape.in_channels
            if step.blur:
                filters = next(taps).expand(width, -1, -1, -1)
                read = F.conv2d(F.pad(read, (1, 0, 1, 1)), filters, groups=width)
            z = conv(read, weight, bias, padding=shape.padding, dilation=shape.dilation)
            sums[k] = z + (sums.get(step.residual, 0) if step.shortcut is None else x)
            results[k] = x = plain.activated(sums[k], step.slope)
        return results[self.plan.outputs[0].step], x.flatten()

    def derivatives(self, run, x, use):
        inputs = [x, *self.parameters]
        if use == "closed form" and run == self.fused:
            values = dispatch.scores_and_r1_of_plan(self.scoring, x, self.parameters + self.taps, 2)
        elif use in ("closed form", "penalty"):
            scores, r1 = plain.scores_and_r1(lambda x: run(x)[1], x)
            values = scores, r1[:2]
        else:
            values = run(x)[: 1 if use == "feature alone" else 2]
        loss = sum(value.sin().sum() for value in values)
        if use == "second order":
            loss = sum(g.square().sum() for g in plain.grads(loss, inputs, create_graph=True))
        return [*values, *plain.grads(loss, inputs)]

    def check(self, use, tolerance, calls):
        for _ in range(calls):
            x = torch.randn_like(self.x).requires_grad_()
            values, truths = (self.derivatives(run, x, use) for run in (self.fused, self.eager))
            plain.assert_close(values, truths, tolerance)


USES = "first order", "feature alone", "penalty", "closed form", "second order"


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("seed", range(12))
def test_in_float64(seed, use):
    Drawn(seed, 3, torch.float64, branches=seed >= 6).check(use, 1e-9, calls=1)


@pytest.mark.parametrize("use", USES[:4])
@pytest.mark.parametrize("seed", range(12))
def test_on_the_cpu_kernels_until_they_are_replayed(seed, use):
    with df.use_backend("native"):
        Drawn(seed, (16, 19)[seed % 2], torch.float32, branches=seed >= 6).check(use, 1e-4, calls=4)


@pytest.mark.parametrize(("seed", "use"), [(12, "first order"), (15, "closed form")])
def test_the_gpu_kernels_take_all_of_it_in_their_epilogues(seed, use, device, launches):
    model = Drawn(seed, 8, torch.float32, device, depth=3)
    assert len(model.plan.residual_readers) > 1
    model.check(use, 1e-4, calls=1)
    assert launches.count("epilogue") == (1 if use == "first order" else 2)  # the first activation


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("seed", range(6, 9))
def test_branches_that_step_aside(seed, use):
    with df.use_backend("aten"):
        Drawn(seed, 8, torch.float32, branches=True).check(use, 1e-4, calls=1)


@pytest.mark.parametrize(("seed", "use"), [(7, "first order"), (9, "closed form"), (8, "penalty")])
def test_branches_on_the_gpu_kernels(seed, use, device, launches):
    Drawn(seed, 4, torch.float32, device, branches=True).check(use, 1e-4, calls=1)
    assert "resample" in launches


@pytest.mark.parametrize("use", ["closed form", "first order"])
@pytest.mark.parametrize("backend", ["auto", "aten"])
def test_the_taps_may_change_before_the_backward_pass(backend, use):
    """As they do whenever DDP broadcasts buffers."""
    model = Drawn(7, 16, torch.float32, branches=True)
    for _ in range(4):
        truths = plain.grads(model.eager(model.x)[1].sum(), model.parameters)
        operands = model.scoring, model.x, model.parameters + model.taps
        with df.use_backend(backend):
            if use == "closed form":
                scores, _ = dispatch.scores_and_r1_of_plan(*operands, 2)
            else:
                (scores,) = dispatch.run_plan(*operands)
        model.taps = [taps.neg_().clone() for taps in model.taps]
        plain.assert_close(plain.grads(scores.sum(), model.parameters), truths, 1e-4)


def test_a_residual_of_few_channels_takes_a_planar_gradient(device, launches):
    step = ConvStep(Geometry(3, 3, 3, 3, 1, 1, 1, 1), None, False, False, residual=SOURCE)
    x, weight, dy = (torch.randn(3, 3, 3, 3, device=device, requires_grad=True) for _ in range(3))
    (y,) = dispatch.run_plan(plan_of((step,), (Output(0),)), x, [weight])
    truths = plain.grads(x + F.conv2d(x, weight, padding=1), [x, weight], dy)
    plain.assert_close(plain.grads(y, [x, weight], dy), truths, 1e-5)
    assert "conv_input_grad" in launches

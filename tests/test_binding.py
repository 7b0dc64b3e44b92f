"""A replayed pass does what the pass itself does, and is replayed only where that holds."""

import copy
import cProfile
import gc
import pstats
import random
import threading
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dudley_fast as df
from dudley_fast import dispatch
from dudley_fast.autograd import saved
from dudley_fast.binding import Binding, Bindings, bindings, forget_bindings
from dudley_fast.measuring import peak_bytes
from dudley_fast.plan.geometry import Geometry
from dudley_fast.plan.plans import Output, plan_of
from dudley_fast.plan.steps import ConvStep

from .support import cases, critics, malformed, plain

pytestmark = pytest.mark.usefixtures("in_functions")

WARM = 3  # calls until a pass, and those after it, are all replayed
ANOTHER = torch.ones(())


@pytest.fixture
def unbound(monkeypatch):
    """Counts the passes that were not replayed."""
    counts, flattened = Counter(), bindings.flattened

    def counted(trees):
        counts["passes"] += 1
        return flattened(trees)

    monkeypatch.setattr(bindings, "flattened", counted)
    return counts


def assert_replayed_alike(step, draw, unbound, hands_over=False):
    """Warms `step` up on other values, and compares it with its first call, bit for bit."""
    x = draw()
    first = step(x)
    for _ in range(WARM + hands_over):  # a pass that is handed pairs follows their maker
        step(draw())
    unbound.clear()
    again = step(x)
    assert not unbound
    assert [t.stride() for t in again] == [t.stride() for t in first]
    torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.parametrize("loss_of", malformed.LOSSES)
@pytest.mark.parametrize("backend", ["native", "aten"])
@pytest.mark.parametrize("seed", range(6))
def test_drawn_critics(seed, backend, loss_of, unbound):
    model, x = malformed.critic(random.Random(seed), (1, 3, 8, 16, 17))
    df.accelerate(model)
    with df.use_backend(backend):
        assert_replayed_alike(
            lambda x: malformed.step(df, loss_of, model, x),
            lambda: torch.randn_like(x).requires_grad_(),
            unbound,
            hands_over=loss_of is malformed.double_backward,
        )


def whole_step(critic, generator):
    def step(real):
        fake = generator(real[:, 0, 0, :5])
        objective = df.DudleyLoss().to(real.device)
        losses = objective.critic(critic, real, fake).loss, objective.generator(critic, fake)
        pairs = zip(losses, (critic, generator), strict=True)
        return [*losses, *(g for loss, net in pairs for g in plain.grads(loss, net.parameters()))]

    return step


def test_both_steps_of_a_gan_on_the_cpu_kernels(unbound):
    generator = cases.tiny_generator()
    step = whole_step(cases.tiny_critic(16), generator)
    assert_replayed_alike(step, lambda: torch.randn(4, 3, 8, 8), unbound)
    counters = [m.num_batches_tracked for m in generator.modules() if type(m) is nn.BatchNorm2d]
    assert set(map(int, counters)) == {WARM + 2}


def test_the_same_on_the_gpu_kernels(device, native, launches, unbound):
    step = whole_step(cases.tiny_critic().to(device), cases.tiny_generator().to(device))
    assert_replayed_alike(step, lambda: torch.randn(2, 3, 8, 8, device=device), unbound)
    assert {"conv_weight_grad", "normalise_backward", "critic_head"} <= set(launches)


@pytest.mark.parametrize(
    ("middle", "is_smooth"),
    [(lambda m, x: x + m.conv(x).relu(), False), (lambda m, x: m.conv(x).tanh(), True)],
)
def test_captured_critics(middle, is_smooth, unbound):
    model = df.accelerate(critics.Around(middle))
    assert_replayed_alike(
        lambda x: malformed.step(df, malformed.penalised, model, x),
        lambda: torch.randn(3, 3, 8, 8, requires_grad=True),
        unbound,
        hands_over=is_smooth,
    )


class Features:
    """Three convs that all return their results, as a plan and in eager."""

    def __init__(self, planar, device="cpu", dtype=torch.float32):
        shapes = (
            Geometry(3, 16, 3, 3, 1, 1, 1, 1),
            Geometry(16, 8, 3, 2, 2, 1),
            Geometry(8, 5, 2, 4),
        )
        self.steps = tuple(map(ConvStep, shapes, (0.2, None, 0.0), (True, False, True), [True] * 3))
        self.plan = plan_of(self.steps, tuple(Output(k, 4, planar) for k in range(3)))
        self.parameters = [
            torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
            for geometry, _, normed, *_ in self.steps
            for shape in (geometry.weight_shape, *[(geometry.out_channels,)] * (1 + normed))
        ]

    def fused(self, x, weights=None):
        return dispatch.run_plan(self.plan, x, self.parameters, weights=weights)

    def eager(self, x, weights=None):
        flat = iter(self.parameters)
        for shape, slope, normed, *_ in self.steps:
            v = next(flat)
            weight = plain.normalised(v, next(flat).view(-1, 1, 1, 1)) if normed else v
            x = F.conv2d(x, weight, next(flat), shape.stride, shape.padding)
            x = x if slope is None else F.leaky_relu(x, slope)
            yield x

    def derivatives(self, run, x, used, order):
        """Order 1.5 is a penalty on the input's gradient."""
        weights, inputs = dispatch.SharedWeights(), [x, *self.parameters]
        outputs = [list(run(each, weights)) for each in (x.detach().flip(0), x)]
        loss = sum((features[k] / 9).sin().sum() for features in outputs for k in used)
        if order > 1:
            first = plain.grads(loss, inputs if order == 2 else [x], create_graph=True)
            loss = sum(grad.square().sum() for grad in first)
        return [*outputs[1], *plain.grads(loss, inputs)]


@pytest.mark.parametrize("order", [1, 1.5, 2])
@pytest.mark.parametrize("used", [(0, 1, 2), (0, 2), (1,), (0,)])
@pytest.mark.parametrize("planar", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_plan_with_several_outputs_and_shared_weights(dtype, planar, used, order):
    model = Features(planar, dtype=dtype)
    for _ in range(WARM + 2):
        x = torch.randn(2, 3, 6, 5, dtype=dtype, requires_grad=True)
        with df.use_backend("native" if dtype == torch.float32 else "aten"):
            values = model.derivatives(model.fused, x, used, order)
        truths = model.derivatives(model.eager, x, used, order)
        plain.assert_close(values, truths, 1e-3 if dtype == torch.float32 else 1e-9)
    assert [y.is_contiguous() for y in values[:2]] == [planar] * 2


@pytest.mark.parametrize("planar", [True, False])
def test_the_gpu_kernels_add_each_features_gradient_in_an_epilogue(
    planar, device, native, launches
):
    model = Features(planar, device)
    x = torch.randn(2, 3, 6, 5, device=device, requires_grad=True)
    values, truths = (model.derivatives(run, x, (0, 1, 2), 1) for run in (model.fused, model.eager))
    plain.assert_close(values, truths, 1e-4)
    assert native.launches.count("prepare_filters") == 1
    assert launches.count("epilogue") == 2  # for the last layer's gradient, on each batch


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("used", [(0, 2), (2,), (1,)])
def test_hooks_and_retain_grad_see_a_features_whole_gradient(used, create_graph):
    model = Features(planar=True, dtype=torch.float64)
    x = torch.randn(2, 3, 6, 5, dtype=torch.float64, requires_grad=True)

    def observations(run):
        features, seen = list(run(x)), []
        features[0].retain_grad()
        features[0].register_hook(lambda grad: 2 * grad)
        features[1].register_hook(seen.append)
        features[1].register_hook(lambda grad: 1 / 0).remove()
        features[2].register_hook(lambda grad: None if grad is None else -grad)
        loss, first = sum(features[k].sin().sum() for k in used), features[0]
        del features
        grads = plain.grads(loss, [x, *model.parameters], create_graph=create_graph)
        return [*grads, *seen, first.grad]

    plain.assert_close(observations(model.fused), observations(model.eager))


def warm(step, *inputs):
    for _ in range(WARM + 1):
        step(*inputs)


def gradients(critic, x, api=df):
    return malformed.step(api, malformed.penalised, critic, x.detach().requires_grad_())


def test_nothing_that_autograd_saved_is_overwritten():
    critic, batches = cases.tiny_critic(16), torch.randn(3, 4, 3, 8, 8)

    def interleaved(api, model):
        losses = [
            loss_of(api, model, x.clone().requires_grad_())
            for x in batches
            for loss_of in (malformed.penalised, malformed.first_order, malformed.double_backward)
        ]
        return [
            grad
            for loss in (*losses[::-1], *losses)
            for grad in plain.grads(loss, model.parameters(), retain_graph=True)
        ]

    truths = interleaved(plain, plain.twin(critic))
    for _ in range(2):
        plain.assert_close(interleaved(df, critic), truths, 1e-4)


def test_a_checkpoint_may_meet_a_replay_when_it_recomputes():
    critic, x = cases.tiny_critic(16), torch.randn(4, 3, 8, 8)
    truths = plain.grads(critic(x).sin().sum(), critic.parameters())
    for _ in range(WARM + 1):
        loss = checkpoint(critic, x, use_reentrant=False).sin().sum()
        plain.assert_close(plain.grads(loss, critic.parameters()), truths, 1e-6)
        checkpoint(critic, x, use_reentrant=False)  # so that the calls fall out of step


def test_threads_share_bindings():
    critic, batches, results = cases.tiny_critic(16), torch.randn(4, 4, 3, 8, 8), {}

    def work(k):
        results[k] = [gradients(critic, batches[k]) for _ in range(2 * WARM)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for k, x in enumerate(batches):
        torch.testing.assert_close(results[k], [gradients(critic, x)] * 2 * WARM)


@pytest.mark.parametrize("name", [*malformed.HARMLESS, *malformed.HARMFUL])
@pytest.mark.parametrize("place", ["input", "v", "bias"])
def test_a_warm_call_notices_a_changed_operand(place, name):
    critic, x = cases.tiny_critic(16), torch.randn(4, 3, 8, 8)
    warm(gradients, critic, x)
    tensor = {"input": x, "v": critic[1].weight_v, "bias": critic[1].bias}[place]
    change = (malformed.HARMLESS | malformed.HARMFUL)[name]
    tensor.data = change(tensor.data, random.Random(0))

    def outcome():
        try:
            return gradients(critic, x)
        except malformed.ERRORS as error:
            assert name not in malformed.HARMLESS
            return [torch.tensor(hash(str(error)))]

    warm_outcome = outcome()
    forget_bindings()
    torch.testing.assert_close(warm_outcome, outcome(), rtol=0, atol=0)


def test_a_warm_backward_pass_notices_an_update_and_released_memory():
    layer, x = df.WNConv2d(3, 8, 3), torch.randn(2, 3, 6, 6)
    warm(lambda: layer(x).sum().backward())
    losses = layer(x).sum(), layer(x).sum()
    x.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="has been released"):
        losses[0].backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[1].backward()


def test_a_warm_call_notices_the_precision_and_the_back_end(device, launches, precision):
    layer, x = df.WNConv2d(8, 2, 1).to(device), torch.randn(4, 8, 2, 2, device=device)
    truth = plain.twin(layer, torch.float64)(x.double())
    for name in ("ieee", "tf32", "ieee"):
        precision(name)
        for _ in range(WARM):
            assert (plain.error(layer(x), truth) > 1e-5) == (name == "tf32")
    with df.use_backend("aten"):
        y = layer(x)
    assert y.grad_fn.passes.backend is not layer(x).grad_fn.passes.backend


def test_an_op_that_changes_its_results_format_is_put_right():
    layer = df.WNConv2d(8, 8, 3, groups=2, negative_slope=0.2)
    x = torch.randn(2, 8, 6, 6).to(memory_format=torch.channels_last)
    with df.use_backend("aten"):
        warm(layer, x)
        truth = layer(x)
        with torch.backends.mkldnn.flags(enabled=False):
            y = layer(x)
    assert y.stride() == truth.stride()
    torch.testing.assert_close(y, truth)


def test_a_warm_step_reads_no_environment_and_builds_no_layers():
    step = whole_step(cases.tiny_critic(), cases.tiny_generator())
    warm(step, x := torch.randn(4, 3, 8, 8))
    with cProfile.Profile() as profile:
        step(x)
    called = {name for _, _, name in pstats.Stats(profile).stats}
    assert "replay" in called
    assert not called & {"chosen_name", "backend_for", "layers_of", "plan_of", "output_size"}


def test_a_tensor_that_was_given_twice_may_be_two():
    binding, (a, b) = Binding(lambda a, b: (a - 2 * b, [])), torch.randn(2, 5)
    warm(binding.run, a, a)
    assert binding.replay is not None
    assert torch.equal(binding.run(a, b)[0], a - 2 * b)


@pytest.mark.parametrize("reads", [float, torch.Tensor.data_ptr, lambda x: ANOTHER])
def test_a_pass_that_reads_a_value_an_address_or_another_tensor_is_not_replayed(reads):
    binding = Binding(lambda x: (x * reads(x), []))
    warm(binding.run, torch.ones(()))
    assert binding.replay is None


def test_bindings_hold_no_tensors_and_are_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "FORWARD_PASSES", Bindings(4))
    monkeypatch.setattr(saved, "BACKWARD_PASSES", Bindings(4))
    critic, references = cases.tiny_critic(), []
    for batch in range(1, 8):
        x = torch.randn(batch, 3, 8, 8)
        warm(gradients, critic, x)
        references += [weakref.ref(t.untyped_storage()) for t in (x, *gradients(critic, x))]
    assert len(dispatch.FORWARD_PASSES.by_key) == len(saved.BACKWARD_PASSES.by_key) == 4
    references += [weakref.ref(parameter.untyped_storage()) for parameter in critic.parameters()]
    del critic, x
    gc.collect()
    assert not [each for each in references if each() is not None]


def test_a_bias_edited_through_data_leaves_recorded_weight_gradients_as_in_eager():
    def grads(model):
        loss = model(x).sin().sum()
        model[0].bias.data.add_(1)
        return plain.grads(loss, model.parameters(), create_graph=True)

    x = torch.randn(2, 3, 8, 8)
    twin = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.2), nn.Conv2d(4, 2, 3))
    critic = df.accelerate(copy.deepcopy(twin))
    plain.assert_close(grads(critic), grads(twin), 1e-5)


@pytest.mark.parametrize("backend", ["native", "aten"])
@pytest.mark.parametrize("loss_of", [malformed.first_order, malformed.penalised])
def test_autograd_takes_a_warm_steps_gradients_without_copying_them(loss_of, backend):
    critic, x, addresses = cases.tiny_critic(16), torch.randn(2, 3, 8, 8), {}
    for parameter in critic.parameters():
        parameter.register_hook(lambda grad, p=parameter: addresses.update({p: grad.data_ptr()}))
    with df.use_backend(backend):
        warm(lambda: (critic.zero_grad(), loss_of(df, critic, x).backward()))
    assert addresses == {parameter: parameter.grad.data_ptr() for parameter in critic.parameters()}


@pytest.mark.parametrize("name", ["critic", "generator"])
def test_a_replayed_backward_pass_frees_as_it_goes_unless_the_graph_is_retained(name):
    def block():
        if name == "critic":
            return [nn.Conv2d(128, 128, 5, 1, 2), nn.LeakyReLU(0.2)]
        return [nn.ConvTranspose2d(128, 128, 5, 1, 2, bias=False), nn.BatchNorm2d(128), nn.ReLU()]

    model = df.accelerate(nn.Sequential(*block(), *block(), *block(), *block()[:1]))
    x, found = torch.randn(9, 128, 16, 16), {}

    def step(retains):
        loss = model(x).square().sum()
        found[retains] = torch.autograd.grad(loss, list(model.parameters()), retain_graph=retains)
        if retains:
            loss.backward(inputs=[model[0].weight])
            assert torch.equal(model[0].weight.grad, found[True][0])
            model.zero_grad()

    for _ in range(WARM + 1):
        step(False), step(True)
    assert all(map(torch.equal, found[False], found[True]))

    def peak(retains):
        def work():
            plain.grads(model(x).sum(), model.parameters(), retain_graph=retains)

        return [peak_bytes(work, x.device) for _ in range(3)][-1]

    assert peak(False) <= peak(True) - x.nbytes

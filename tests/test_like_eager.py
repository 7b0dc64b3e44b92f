"""Where eager selects, so do we, and what runs in eager runs here."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune

import dudley_fast as df
from dudley_fast import reference
from dudley_fast.autograd import library
from dudley_fast.convert.copying import copied
from dudley_fast.specs import Layer

from .support import cases, plain
from .support.critics import Around, images, pair

pytestmark = pytest.mark.usefixtures("in_functions")

BACKENDS = ["aten", "native"]


def assert_same(values, truths):
    """Also in where they are infinite or NaN."""
    for value, truth in zip(values, truths, strict=True):
        torch.testing.assert_close(value, truth, rtol=1e-3, atol=1e-3, equal_nan=True)


def rectifier(route):
    """A conv with ReLU, by one of the library's routes, and its eager twin."""
    eager = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    model, numbers = copied(eager), [3, 8, 3, 3, 1, 1, 0, 0, 1, 1, 1, 0]
    weight, bias = model.parameters()
    layer = Layer(library.as_geometry(numbers), 0.0, weight, None, bias)
    functions = {
        "fused": df.accelerate(model),
        "library op": lambda x: library.conv(x, weight, bias, numbers, 0.0, True),
        "reference": lambda x: reference.stack(x, [layer]),
    }
    return (functions[route], [weight, bias]), (eager, list(eager.parameters()))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("route", ["fused", "library op", "reference"])
def test_relu_drops_an_infinite_gradient_where_it_is_off(route, backend, create_graph):
    x = torch.randn(2, 3, 6, 6, requires_grad=True)
    with df.use_backend(backend):
        values, truths = (
            plain.grads(function(x).sqrt().sum(), [x, *parameters], create_graph=create_graph)
            for function, parameters in rectifier(route)
        )
    assert all(truth.isfinite().all() for truth in truths)
    assert_same(values, truths)


@pytest.mark.parametrize("value", [-torch.inf, torch.nan])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("route", ["fused", "library op", "reference"])
def test_relu_turns_minus_infinity_into_zero_and_lets_nan_through(route, backend, value):
    x = torch.randn(2, 3, 6, 6)
    x[0, 0, 3, 3] = value
    x.requires_grad_()
    with df.use_backend(backend):
        values, truths = (
            [y := function(x), *plain.grads(y, [x, parameters[1]], torch.ones_like(y))]
            for function, parameters in rectifier(route)
        )
    assert_same(values, truths)


@pytest.mark.parametrize(
    "hide",
    [lambda y: y.amax(3, keepdim=True), lambda y: F.max_pool2d(y, (1, 6)), F.relu],
    ids=["amax", "max_pool2d", "relu"],
)
def test_the_closed_form_behind_a_mask_of_minus_infinity(hide):
    mask = torch.tensor([0, 0, 0, 0, -torch.inf, -torch.inf], dtype=torch.float64)
    (fast, twin), x = pair(Around(lambda m, x: hide(m.conv(x) + mask))), images()
    values, truths = (
        [
            *(terms := function(model, x)),
            *plain.grads(sum(map(torch.sum, terms)), model.parameters()),
        ]
        for function, model in ((df.scores_and_r1, fast), (plain.scores_and_r1, twin))
    )
    assert "LinearisedGradient" in cases.graph_nodes(values[1])
    plain.assert_close(values, truths)


class Energy(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mean((1, 2, 3))


@pytest.mark.parametrize("name", ["chain", "chain in a function", "captured"])
def test_a_score_that_relu_turned_off_drops_an_infinite_gradient(name):
    twin = (Energy if name == "captured" else nn.Sequential)(nn.Conv2d(3, 1, 4), nn.ReLU())
    fast, x = df.accelerate(copied(twin)), torch.randn(8, 3, 4, 4, requires_grad=True)

    def grads(api, critic, model):
        scores, r1 = api.scores_and_r1(critic, x)
        assert 0 < scores.count_nonzero() < len(x)
        assert api is plain or {"LinearisedGradient", "ScoresAndR1"} & set(cases.graph_nodes(r1))
        return plain.grads(scores.sqrt().sum() + r1.sum(), [x, *model.parameters()])

    critic = fast if name == "chain" else lambda x: fast(x)
    plain.assert_close(grads(df, critic, fast), grads(plain, twin, twin), 1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_input_gradient_after_a_step_is_that_of_the_old_weights(backend, create_graph, fused):
    conv = parametrizations.weight_norm(nn.Conv2d(8, 8, 3))
    model, x = nn.Sequential(conv, nn.LeakyReLU(0.2)), torch.randn(2, 8, 6, 6, requires_grad=True)
    truths = plain.grads(model(x).sum(), [x])
    with df.use_backend(backend):
        y = df.accelerate(model)(x).sum()
    assert "Stack" in cases.graph_nodes(y)
    y.backward(retain_graph=True)
    torch.optim.Adam(model.parameters(), 0.1, fused=fused).step()
    plain.assert_close(plain.grads(y, [x], create_graph=create_graph), truths, 1e-5)


def test_a_captured_critic_copies_its_weights_only_for_an_inputs_gradient():
    conv = parametrizations.weight_norm(nn.Conv2d(4, 8, 3, padding=1))
    twin = Around(lambda m, x: m.wide(x.sin()).sin()[:, :4], wide=conv)
    fast, x = df.accelerate(copied(twin)), torch.randn(2, 3, 8, 8, requires_grad=True)
    v, saved = fast.wide.parametrizations.weight.original1, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fast(x.detach())
    assert [t.data_ptr() for t in saved if t.shape == v.shape] == [v.data_ptr()]
    y = fast(x).sum()
    with torch.no_grad():
        v.neg_()
    plain.assert_close(plain.grads(y, [x]), plain.grads(twin(x).sum(), [x]), 1e-5)


def test_the_weight_gradient_after_a_step_is_refused_as_in_eager():
    layer = df.WNConv2d(3, 8, 3)
    y = layer(torch.ones(2, 3, 6, 6)).sum()
    y.backward(retain_graph=True)
    torch.optim.SGD(layer.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def critic_pair(name):
    if name == "chain":
        return (model := cases.tiny_critic()), plain.twin(model)
    middles = {
        "residual": lambda m, x: x + m.conv(x).relu(),
        "smooth": lambda m, x: m.conv(x).tanh(),
    }
    twin = Around(middles[name])
    return df.accelerate(copied(twin)), twin


CRITICS = ["chain", "residual", "smooth"]


def check_with_changed_biases(name, counted, device="cpu"):
    def grads(api, model):
        scores, r1 = api.scores_and_r1(model, x)
        for bias in (p for p in model.parameters() if p.ndim == 1):
            (bias.detach() if counted else bias.data).add_(1)
        return plain.grads(scores.sin().sum() + r1.sum(), model.parameters())

    (fast, twin), x = critic_pair(name), torch.randn(4, 3, 8, 8, device=device)
    plain.assert_close(grads(df, fast.to(device)), grads(plain, twin.to(device)), 1e-4)


@pytest.mark.parametrize("counted", [True, False], ids=["in place", "through .data"])
@pytest.mark.parametrize("name", ["chain", "residual"])
def test_biases_may_change_before_the_backward_pass(name, counted):
    check_with_changed_biases(name, counted)


def test_the_same_on_tritons_weight_norm(device, launches):
    check_with_changed_biases("residual", False, device)
    assert "weight_norm" in launches


def test_the_same_on_the_cuda_extension(device, native):
    check_with_changed_biases("chain", False, device)
    assert "prepare_filters" in native.launches


@pytest.mark.parametrize("name", CRITICS)
def test_the_loss_under_inference_mode(name):
    (fast, twin), x = critic_pair(name), torch.randn(4, 3, 8, 8)
    with torch.inference_mode():
        loss = df.DudleyLoss().critic(fast, x.clone(), -x).loss
    plain.assert_close([loss], [plain.critic_loss(twin, x, -x)], 1e-5)


@pytest.mark.parametrize("name", CRITICS)
def test_batched_gradients_of_scores_r1_and_the_loss(name):
    (fast, twin), x = critic_pair(name), torch.randn(3, 3, 8, 8, requires_grad=True)

    def rows(api, model):
        scores, r1 = api.scores_and_r1(model, x)
        head = plain.head if api is plain else df.functional.critic_loss
        outputs = torch.cat([scores.flatten(), r1, head(scores, model(-x), r1)[0][None]])
        inputs = [x, *model.parameters()]
        return torch.autograd.grad(outputs, inputs, torch.eye(7), is_grads_batched=True)

    plain.assert_close(rows(df, fast), rows(plain, twin), 1e-4)


@pytest.mark.parametrize("name", [*CRITICS, "generator"])
def test_vectorised_jacobians_and_hessians(name):
    if name == "generator":
        fast, x = cases.tiny_generator(), torch.randn(3, 5)
        twin = plain.twin(fast)
    else:
        (fast, twin), x = critic_pair(name), torch.randn(1, 3, 8, 8)
    values, truths = (
        [
            torch.autograd.functional.jacobian(model, x, vectorize=True),
            torch.autograd.functional.hessian(
                lambda x, f=model: f(x).sin().sum(), x, vectorize=True
            ),
        ]
        for model in (fast, twin)
    )
    plain.assert_close(values, truths, 1e-4)


@pytest.mark.parametrize("name", ["chain", "residual"])
def test_vmap_over_a_backward_pass_and_forward_mode(name):
    (fast, twin), x = critic_pair(name), torch.randn(3, 3, 8, 8, requires_grad=True)
    if name == "residual":  # torch's own weight norm has no forward mode
        fast.first = twin.first = nn.Conv2d(3, 4, 3)

    def results(model):
        y = model(x).flatten()
        (rows,) = torch.vmap(lambda seed: torch.autograd.grad(y, x, seed))(torch.eye(3))
        with forward_ad.dual_level():
            return rows, forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent

    plain.assert_close(results(fast), results(twin), 1e-5)


@pytest.mark.parametrize(
    "middle",
    [
        lambda m, x: F.linear(x, m.square, m.shift),
        lambda m, x: F.linear(x.reshape(-1, 6), m.square, m.shift).view(x.shape),
        lambda m, x: m.conv(x) + m.shift,
        lambda m, x: torch.cat([x.new_tensor([]), x], 1),
    ],
    ids=["0-d bias", "0-d bias on rows", "0-d bias added", "cat onto an empty tensor"],
)
def test_operands_with_no_axes_or_no_values(middle):
    members = {"square": nn.Parameter(torch.randn(6, 6)), "shift": nn.Parameter(torch.ones(()))}
    (fast, twin), x = pair(Around(middle, **members)), images()
    values, truths = (
        plain.grads(sum(map(torch.sum, function(model, x))), model.parameters())
        for function, model in ((df.scores_and_r1, fast), (plain.scores_and_r1, twin))
    )
    plain.assert_close(values, truths)


@pytest.mark.parametrize("name", ["weight_v", "weight_g", "bias"])
def test_fold_on_a_pruned_layer(name):
    model, x = nn.Sequential(df.WNConv2d(3, 8, 3, negative_slope=0.2)), torch.randn(2, 3, 6, 6)
    prune.l1_unstructured(model[0], name, 0.5)
    folded = df.fold(model)
    assert not any(isinstance(module, df.WNConv2d) for module in folded.modules())
    plain.assert_close([folded(x)], [model(x)], 1e-5)


def test_the_input_of_a_relu_may_change_before_the_backward_pass():
    twin = nn.Sequential(nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1))
    source, found = torch.randn(2, 16, 5, 5, requires_grad=True), []
    for model in df.accelerate(copy.deepcopy(twin)), twin:
        x = source * 2
        x += model(x)
        found.append(plain.grads(x.square().sum(), [source, *model.parameters()]))
    plain.assert_close(*found, 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bias_learns", [False, True])
def test_the_input_of_a_frozen_linear_layer_may_change(bias_learns, backend):
    twin = nn.Sequential(nn.Linear(16, 16), nn.LeakyReLU(0.2), nn.Linear(16, 16))
    twin[0].requires_grad_(False).bias.requires_grad_(bias_learns)
    source, found = torch.randn(3, 16, requires_grad=True), []
    for model in df.accelerate(copy.deepcopy(twin)), twin:
        with df.use_backend(backend):
            x = source * 2
            x += model(x)
        learning = [each for each in model.parameters() if each.requires_grad]
        found.append(plain.grads(x.square().sum(), [source, *learning]))
    plain.assert_close(*found, 1e-4)


class ReturnsItsLastFeature(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.head = first, nn.Linear(64, 8)

    def forward(self, x):
        feature = F.leaky_relu(self.first(x), 0.2)
        return feature, self.head(feature.flatten(1) if x.ndim > 2 else feature)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bias_learns", [False, True])
@pytest.mark.parametrize("shape", [(2, 8), (2, 8, 4, 4)], ids=str)
def test_a_feature_before_a_frozen_linear_layer_may_change(shape, bias_learns, backend):
    twin = ReturnsItsLastFeature(nn.Linear(8, 64) if len(shape) == 2 else nn.Conv2d(8, 16, 3))
    twin.head.requires_grad_(False).bias.requires_grad_(bias_learns)
    x, found = torch.randn(shape, requires_grad=True), []
    for model in df.accelerate(copy.deepcopy(twin)), twin:
        with df.use_backend(backend):
            feature, scores = model(x)
        loss = feature.neg_().exp().sum() + scores.square().sum()
        found.append(plain.grads(loss, [x, *(p for p in model.parameters() if p.requires_grad)]))
    plain.assert_close(*found, 1e-4)

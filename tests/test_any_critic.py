"""`accelerate` on arbitrary modules: the results are eager's, whichever way R1 is taken."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import dudley_fast as df
from bench.families import FAMILIES
from dudley_fast.backends.aten.backend import AtenBackend

from .support import cases, critics, plain
from .support.critics import Around, Cube, compare, images, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_eager_at_several_batch_sizes(name):
    build, shape = FAMILIES[name]
    fast, twin = pair(build(16))
    shape = (1, 301) if shape[0] == 1 else shape
    for batch in (4, 3, 2) if "HiFi" in name else (4, 3, 8, 1):
        nodes = compare(fast, twin, images(batch, shape))
        assert "Stack" in nodes
        assert "Convolution" not in " ".join(nodes)
        assert ("NormGradient" in nodes) == name.startswith(("DCGAN", "PatchGAN", "video"))
        assert ("LinearisedGradient" in nodes) == (name in ("R3GAN", "StyleGAN2, no deviation"))


@pytest.mark.parametrize("seed", range(16))
def test_random_critics(seed):
    model, qualifies = critics.random_critic(seed)
    fast, twin = pair(model)
    for batch in (3, 5):
        nodes = compare(fast, twin, images(batch))
        assert "Stack" in nodes
        assert ("LinearisedGradient" in nodes) == qualifies


def overwrite_the_input_of_a_run(m, x):
    with torch.no_grad():
        kept = x.clone()
        y = m.conv(kept)
        kept.mul_(2)
        y = F.relu(y)
    return x + y + kept


def overwrite_a_weight_between_uses(m, x):
    with torch.no_grad():
        weight = m.conv.weight.clone()
        y = F.conv2d(x, weight, padding=1)
        weight.mul_(2)
        y = F.conv2d(y, weight, padding=1)
    return x + y


def fill_a_buffer(m, x):
    out = torch.zeros(x.shape, dtype=x.dtype)
    out[:, 1:] = m.conv(x)[:, 1:]
    return out


def read_before_and_after_a_write(m, x):
    y = m.conv(x)
    before = y * 2
    F.leaky_relu_(y, 0.1)
    return before + y


def round_trip(m, x):
    y = F.pad(m.conv(x).reshape(-1, 4, 6, 1, 6, 1), [0] * 6).reshape(x.shape)
    return m.conv(y[:, :, :6].contiguous().relu())


def write_to_a_padded_copy(m, x):
    y = m.conv(x)
    return F.pad(y, [0, 0]).relu_() + y


def constant(x, *shape):
    return torch.linspace(-1, 2, math.prod(shape), dtype=x.dtype).view(shape)


QUALIFYING = {
    "a clamp": lambda m, x: F.relu6(20 * m.conv(x)),
    "a gain from numpy": lambda m, x: F.relu(m.conv(x)) * np.sqrt(2),
    "a negative gain": lambda m, x: F.leaky_relu(m.conv(x) * -2.0, 0.1),
    "a gain before the bias": lambda m, x: F.conv2d(x, m.conv.weight) * 3 + constant(x, 4, 1, 1),
    "two activations": lambda m, x: F.leaky_relu(F.leaky_relu(m.conv(x), 0.5), 0.2),
    "a negative slope": lambda m, x: F.leaky_relu(m.conv(x), -0.5),
    "a learned slope and scale": lambda m, x: F.prelu(x, m.conv.bias) * m.conv.bias.view(4, 1, 1),
    "a map of biases": lambda m, x: m.conv(x) + constant(x, 4, 6, 6),
    "a constant channel": lambda m, x: torch.cat([x[:, 1:], constant(x, len(x), 1, 6, 6)], dim=1),
    "keywords": lambda m, x: F.conv2d(input=x, weight=m.conv.weight, padding="same", groups=1),
    "uneven padding": lambda m, x: F.conv2d(x, m.conv.weight[..., :2], m.conv.bias, padding="same"),
    "a transposed conv": lambda m, x: F.conv_transpose2d(x, m.conv.weight, bias=m.conv.bias),
    "a linear layer on channels": lambda m, x: F.linear(
        x.permute(0, 2, 3, 1), m.conv.weight[..., 0, 0], m.conv.bias
    ).permute(0, 3, 1, 2),
    "noise": lambda m, x: m.conv(x) + 0.1 * torch.randn_like(x),
    "a bias made by a layer": lambda m, x: (
        F.conv2d(constant(x, 1, 4, 3, 3), m.conv.weight) + F.conv2d(x, m.conv.weight, padding=1)
    ),
    "a weight made by a layer": lambda m, x: F.conv2d(x, m.conv(m.conv.weight).relu()) * 2,
    "maxout": lambda m, x: torch.maximum(m.conv(x), x),
    "a view of a conv": lambda m, x: m.conv(x).view(len(x), 4, 4, 9),
    "pixel shuffles": lambda m, x: F.pixel_unshuffle(F.pixel_shuffle(m.conv(x), 2), 2),
    "a read before a write": read_before_and_after_a_write,
    "a round trip": round_trip,
    "a copy by padding that is written to": write_to_a_padded_copy,
    "a shared layer": lambda m, x: m.conv(F.relu(m.conv(x))),
}
GENERAL = {
    "a mean over the batch": lambda m, x: x - x.mean(0, keepdim=True),
    "a mean over everything": lambda m, x: x - x.mean(),
    "a slice of the batch": lambda m, x: x + x[:1],
    "samples as channels": lambda m, x: (
        F.avg_pool2d(x.view(1, -1, 6), 3, 1, 1).view(x.shape) + m.conv(x)
    ),
    "padding across the batch": lambda m, x: F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1)),
    "a broadcast across the batch": lambda m, x: (
        x + (x.mean((1, 2, 3)) + x.mean((1, 2, 3))[:, None]).sum(1).view(-1, 1, 1, 1)
    ),
    "padding with ones": lambda m, x: F.pad(x, (1, 1), value=1.0),
    "a square": lambda m, x: x * x,
    "a reciprocal": lambda m, x: 1 / (x.abs() + 1),
    "a detached branch": lambda m, x: m.conv(x) + x.detach(),
    "a weight made from the input": lambda m, x: F.conv2d(x, m.conv.weight * x.mean()),
    "instance norm": lambda m, x: F.instance_norm(m.conv(x)),
    "an overwritten input": overwrite_the_input_of_a_run,
    "an overwritten weight": overwrite_a_weight_between_uses,
    "a filled buffer": fill_a_buffer,
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", QUALIFYING | GENERAL)
def test_awkward_critics(name):
    nodes = compare(*pair(Around((QUALIFYING | GENERAL)[name])), images())
    assert "Stack" in nodes
    assert ("LinearisedGradient" in nodes) == (name in QUALIFYING)


def test_a_round_trip_does_not_end_a_run():
    assert cases.graph_nodes(pair(Around(round_trip))[0](images())).count("Stack") == 2


def residual_blocks(m, x):
    for _ in range(2):
        x = m.conv(F.leaky_relu(m.conv(F.leaky_relu(x, 0.1)), 0.1)) + x
    return x + m.conv(x)


def test_residual_blocks_in_a_row_are_one_run():
    fast, twin = pair(Around(residual_blocks))
    assert "LinearisedGradient" in compare(fast, twin, images())
    nodes = cases.graph_nodes(fast(images()))
    assert nodes.count("Stack") == 3  # the first layer and the head are apart
    assert not [node for node in nodes if node.startswith(("Add", "LeakyRelu"))]


def test_two_layers_that_each_look_like_the_others_bias():
    def middle(m, x):
        x = x[..., :3, :3]
        return F.conv2d(x, m.conv.weight) + F.conv2d(x.sin(), m.conv.weight)

    assert "Stack" in compare(*pair(Around(middle)), images(1))


class Decoder(nn.ModuleList):
    def forward(self, x):
        for module in self:
            x = module(x)
        return x


@pytest.mark.parametrize("container", [nn.Sequential, lambda *modules: Decoder(modules)])
@pytest.mark.parametrize("axes", [1, 2])
def test_transposed_convs_are_layers_of_a_run(container, axes):
    stock, ours = (nn.ConvTranspose1d, df.WNConvTranspose1d)
    if axes == 2:
        stock, ours = nn.ConvTranspose2d, df.WNConvTranspose2d
    model = container(
        nn.utils.weight_norm(stock(4, 6, 3, 2, 1, 1, groups=2)),
        nn.LeakyReLU(0.1),
        ours(6, 2, 2, dilation=2, negative_slope=0.2),
        weight_norm(stock(2, 3, 2, bias=False)),
    )
    (fast, twin), x = pair(model), images(2, (4, *[3] * axes))
    assert "Convolution" not in " ".join(compare(fast, twin, x))
    first, *_ = (explanation := df.explain(fast, x)).layers
    assert first.work == f"weight norm + transposed conv{axes}d + bias + LeakyReLU(0.1)"
    assert explanation.fused_share == 1


def test_our_layers_inside_a_module_join_its_runs():
    ours = cases.shaken(df.WNConv2d(4, 4, 3, padding=1, negative_slope=0.2))
    fast, twin = pair(Around(lambda m, x: m.ours(x) + x, ours=ours))
    twin.ours = plain.twin(twin.ours)
    assert "LinearisedGradient" in compare(fast, twin, images())


def test_channels_last_images_and_weights():
    fast, twin = (
        m.to(memory_format=torch.channels_last) for m in pair(Around(critics.STEPS[7][0]))
    )
    x = images().detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    assert "LinearisedGradient" in compare(fast, twin, x)


def test_a_residual_critic_takes_four_passes(monkeypatch):
    fast, _ = pair(Around(lambda m, x: F.avg_pool2d(m.conv(F.relu(x - 0.1)) + x, 2)))
    passes = []
    for name in ("conv", "input_grad", "weight_grad"):
        work = getattr(AtenBackend, name)

        def counted(self, a, b, geometry, *rest, name=name, work=work):
            passes.extend([name] * (geometry.in_channels == geometry.out_channels))
            return work(self, a, b, geometry, *rest)

        monkeypatch.setattr(AtenBackend, name, counted)
    scores, r1 = df.scores_and_r1(fast, images())
    (scores.tanh().sum() + r1.sum()).backward()
    assert passes == ["conv", "input_grad", "weight_grad", "conv"]


def test_the_closed_form_is_right_at_the_next_order_too():
    def third_order(function, model, x):
        scores, r1 = function(model, x)
        inputs = [x, *model.parameters()]
        first = plain.grads(scores.sin().sum() + r1.square().sum(), inputs, create_graph=True)
        return plain.grads(sum(grad.square().sum() for grad in first), inputs)

    model, x = Around(critics.STEPS[1][0]), images()
    model.first = cases.shaken(df.WNConv2d(3, 4, 3))  # torch's weight norm is wrong at this order
    fast, twin = pair(model)
    twin.first = plain.twin(twin.first)
    assert "LinearisedGradient" in cases.graph_nodes(df.scores_and_r1(fast, x)[1])
    plain.assert_close(
        third_order(df.scores_and_r1, fast, x), third_order(plain.scores_and_r1, twin, x)
    )


class Conditional(Around):
    def forward(self, x, labels):
        features = F.leaky_relu(self.first(x), 0.2).sum((2, 3))
        return self.head(features) + (self.embedding(labels) * features).sum(1, keepdim=True)


def test_labels_and_a_smooth_augmentation_before_the_critic():
    fast, twin = pair(Conditional(None, embedding=nn.Embedding(5, 4)))
    x, labels = images(), torch.tensor([4, 0, 4])

    def results(function, model):
        scores, r1 = function(lambda x: model((x - x.mean()).tanh(), labels=labels), x * 2)
        return [r1, *plain.grads(scores.exp().sum() + r1.sum(), [x, *model.parameters()])]

    ours = results(df.scores_and_r1, fast)
    assert "LinearisedGradient" in cases.graph_nodes(ours[0])
    plain.assert_close(ours, results(plain.scores_and_r1, twin))


def test_changes_after_the_first_call_count():
    def middle(m, x):
        x = F.dropout(m.conv(x), 0.5, m.training) * m.alpha
        return x.tanh() if m.smooth or x.shape[-1] > 6 else x

    models, x = pair(Around(middle, alpha=0.5, smooth=False)), images()
    changes = [
        (lambda m: m, True),
        (lambda m: m.eval(), True),
        (lambda m: setattr(m, "alpha", 0.7), True),
        (lambda m: setattr(m, "alpha", -0.2), True),
        (lambda m: m.conv.requires_grad_(False), True),
        (lambda m: m.conv.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]), True),
        (lambda m: m.conv.register_forward_hook(lambda _, inputs, y: y.sin()), False),
        (lambda m: m.conv._forward_hooks.clear(), True),
        (lambda m: m.register_forward_hook(lambda _, inputs, y: y.sigmoid()), True),
        (lambda m: setattr(m, "smooth", True), False),
        (lambda m: setattr(m, "smooth", False), True),
    ]
    for change, qualifies in changes:
        for model in models:
            change(model)
        assert ("LinearisedGradient" in compare(*models, x)) == qualifies
    assert "LinearisedGradient" not in compare(*models, images(3, (3, 9, 9)))


def test_hooks_and_side_effects_happen_once_a_call():
    fast, twin = pair(Around(lambda m, x: m.conv(x).relu_()))
    x, seen, names = images(), {}, []
    fast(x)
    for model in (fast, twin):
        model.conv.register_forward_hook(lambda module, _, y: seen.update({module: y}))
        df.scores_and_r1(model, x)
    plain.assert_close([seen[fast.conv].view(3, -1)], [seen[twin.conv].view(3, -1)])
    with nn.modules.module.register_module_forward_hook(lambda m, *_: names.append(type(m))):
        fast(x)
    assert names.count(nn.Linear) == 1


def talk(m, x):
    print("called")
    return x


def watch_gradients(m, x):
    x = m.conv(x)
    x.register_hook(lambda grad: None if grad is None else 2 * grad)
    return x


UNCAPTURED = {
    "a custom Function": lambda m, x: Cube.apply(x),
    "a branch on values": lambda m, x: x if x.mean() > 0.1 else -x,
    "a print": talk,
    "a tensor hook": watch_gradients,
    "a checkpoint": lambda m, x: checkpoint(F.dropout, m.conv(x), use_reentrant=False),
}


@pytest.mark.parametrize("name", UNCAPTURED)
def test_what_cannot_be_captured_runs_as_before_and_its_blocks_are_fused(name):
    block = critics.Step(critics.STEPS[1][0], nn.Conv2d(4, 4, 3, padding=1))
    fast, twin = pair(Around(lambda m, x: UNCAPTURED[name](m, m.block(x)), block=block))
    for _ in range(2):
        assert "Stack" in compare(fast, twin, images())


def test_bad_input_gets_eagers_error_and_spoils_nothing():
    fast, twin = pair(Around(lambda m, x: x))
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 2"):
        fast(images(3, (2, 8, 8)))
    assert "LinearisedGradient" in compare(fast, twin, images())


def test_empty_batches_no_grad_and_inference_mode():
    fast, twin = pair(Around(critics.STEPS[1][0]))
    assert fast(images(0)).shape == (0, 1)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            x = images().detach()
            plain.assert_close([fast(x)], [twin(x)])
    x = images()
    with torch.no_grad():
        plain.assert_close(df.scores_and_r1(fast, x), df.scores_and_r1(twin, x))


def test_the_model_keeps_its_identity_class_parameters_and_keys():
    model = Around(lambda m, x: x)
    parameters, keys = list(map(id, model.parameters())), list(model.state_dict())
    assert df.accelerate(df.accelerate(model)) is model
    model(images().float())
    assert isinstance(model, Around)
    assert type(model).__name__ == "Around"
    assert (list(map(id, model.parameters())), list(model.state_dict())) == (parameters, keys)


def test_a_lone_layer_and_a_list_of_critics():
    layer, twin = pair(weight_norm(nn.Conv2d(3, 4, 3)))
    assert "Stack" in compare(layer, twin, images())
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert list(layer.state_dict()) == ["bias", "weight"]
    group = df.accelerate(nn.ModuleDict({"a": Around(lambda m, x: x)}))
    assert "Stack" in cases.graph_nodes(group["a"](images().float()))


def test_a_zero_filter_under_torchs_weight_norm_stays_finite():
    fast, _ = pair(Around(lambda m, x: x))
    fast.first.parametrizations.weight.original1.data[0] = 0
    scores, r1 = df.scores_and_r1(fast, images())
    assert all(g.isfinite().all() for g in plain.grads(scores.sum() + r1.sum(), fast.parameters()))


@pytest.mark.parametrize("name", ["R3GAN", "StyleGAN2"])
def test_captured_critics_on_the_kernels(name, device, launches):
    middle = critics.STEPS[1][0] if name == "R3GAN" else critics.minibatch_deviation
    fast, twin = pair(Around(middle))
    fast, x = fast.float().to(device), images(2)
    scores, r1 = df.scores_and_r1(fast, x.detach().float().to(device))
    ours = plain.grads(scores.sin().sum() + r1.sum(), fast.parameters())
    scores, r1 = plain.scores_and_r1(twin, x)
    plain.assert_close(ours, plain.grads(scores.sin().sum() + r1.sum(), twin.parameters()), 1e-4)
    assert {"conv_forward", "conv_input_grad", "conv_weight_grad"} <= set(launches)


def test_a_difference_of_relus_keeps_its_gradient_where_it_is_zero():
    class Difference(Around):
        def forward(self, x):
            y = self.first(x).relu()
            return (y[:, 0, 0, 0] - y[:, 0, 1, 1]) + (y[:, 1, 0, 0] + -1 * y[:, 1, 1, 1])

    model = Difference(None)
    nn.init.ones_(model.first.bias)
    fast, twin = pair(model)
    assert "LinearisedGradient" in compare(
        fast, twin, torch.zeros_like(images(), requires_grad=True)
    )


def test_a_bias_that_is_too_long_raises_as_in_eager():
    fast, twin = pair(Around(lambda m, x: x))
    for model in (twin, fast):
        model.head.bias = nn.Parameter(torch.zeros(3, dtype=torch.float64))
        with pytest.raises(RuntimeError, match="size"):
            df.scores_and_r1(model, images(4))


class WrappedGenerator(nn.Module):
    def __init__(self, reads_statistics):
        super().__init__()
        self.main, self.reads_statistics = df.restore(cases.tiny_generator()), reads_statistics
        self.stem = nn.Linear(5, 5)

    def forward(self, z):
        x = self.stem(z)
        for module in self.main:
            x = module(x)
            if self.reads_statistics and isinstance(module, nn.BatchNorm2d):
                z = z + module.running_mean.sum()
        return x.view(len(x), -1) * z.mean()


@pytest.mark.parametrize("reads_statistics", [False, True])
def test_a_generators_trunk_is_fused_inside_a_module(reads_statistics):
    fast, twin = pair(WrappedGenerator(reads_statistics))
    for batch in (4, 3):
        assert ("Upsampling" in compare(fast, twin, images(batch, (5,)))) != reads_statistics
    assert "BatchNorm" in df.explain(fast, images(4, (5,))).layers[1].work
    assert "Upsampling" not in compare(fast.eval(), twin.eval(), images(4, (5,)))

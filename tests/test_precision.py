"""In lower precision, the error against float64 is at most twice PyTorch's own."""

import pytest
import torch
from torch import nn

import dudley_fast as df

from .support import cases, critics, plain


def layer_results(layer, x, seed):
    y = layer(x)
    return [y, *plain.grads(y, [x, *layer.parameters()], seed.to(y))]


def layer_errors(trials, dtype, device, yardstick_dtype):
    for trial in range(trials):
        geometry, shape = cases.random_conv(trial, widths=(3, 5), spare=7)
        layer = cases.layer_for(geometry, negative_slope=0.2).to(device, dtype)
        x = torch.randn(shape).to(device, dtype).requires_grad_()
        seed = torch.randn(len(x), geometry.out_channels, *geometry.output_size(shape[2:])).to(
            dtype
        )
        truths = layer_results(plain.twin(layer, torch.float64), x.double(), seed)
        stock = plain.stock_twin(layer).to(yardstick_dtype)
        yield [
            list(map(plain.error, layer_results(model, x.to(model.bias), seed), truths))
            for model in (layer, stock)
        ]


def step_errors(trials, dtype, device, yardstick_dtype, width, batch, autocast=False):
    def flat_grads(loss, model):
        return torch.cat([grad.flatten() for grad in plain.grads(loss, model.parameters())])

    for _ in range(trials):
        stored = torch.float32 if autocast else dtype
        critic = cases.tiny_critic(width).to(device, stored)
        real, fake = torch.randn(2, batch, 3, 8, 8).to(device, stored)
        exact = plain.twin(critic, torch.float64)
        truth = flat_grads(
            plain.critic_loss(exact, real.double(), fake.double(), r1_weight=10), exact
        )
        stock = plain.stock_twin(critic).to(stored if autocast else yardstick_dtype)
        with torch.autocast(real.device.type, dtype if autocast else torch.bfloat16, autocast):
            ours = df.DudleyLoss(r1_weight=10).critic(critic, real, fake).loss
            theirs = plain.critic_loss(
                stock, real.to(stock[0].bias), fake.to(stock[0].bias), r1_weight=10
            )
        yield [
            [plain.error(flat_grads(*pair), truth)] for pair in ((ours, critic), (theirs, stock))
        ]


@df.use_backend("aten")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_layer_on_aten(dtype):
    plain.assert_within_twice(*zip(*layer_errors(30, dtype, "cpu", dtype), strict=True))


@df.use_backend("aten")
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float32, False)]
    + [(d, a) for d in (torch.bfloat16, torch.float16) for a in (False, True)],
)
def test_the_critic_step_on_aten(dtype, autocast):
    errors = step_errors(20, dtype, "cpu", dtype, width=16, batch=16, autocast=autocast)
    plain.assert_within_twice(*zip(*errors, strict=True))


def arithmetic(name, precision):
    """The dtype and its yardstick. cuDNN may not use TF32 when allowed; float16 has its digits."""
    if name == "tf32":
        precision("tf32")
    return cases.DTYPES[name], torch.float16 if name == "tf32" else cases.DTYPES[name]


@pytest.mark.parametrize("name", cases.DTYPES)
def test_a_layer_on_the_kernels(name, device, precision, launches):
    dtype, yardstick = arithmetic(name, precision)
    plain.assert_within_twice(*zip(*layer_errors(6, dtype, device, yardstick), strict=True))
    assert launches.count("conv_weight_grad") == 6


@pytest.mark.parametrize("name", cases.DTYPES)
def test_the_critic_step_on_the_kernels(name, device, precision, launches):
    dtype, yardstick = arithmetic(name, precision)
    errors = step_errors(4, dtype, device, yardstick, width=4, batch=4)
    plain.assert_within_twice(*zip(*errors, strict=True))
    assert launches.count("tangent_seed") == 4


def closed_form_critic(name):
    """A model, and what `scores_and_r1` is given."""
    if name == "captured":
        up = nn.ConvTranspose2d(4, 4, 2, 2)  # it is not fused
        model = df.accelerate(critics.Around(lambda m, x: m.up(x + m.conv(x).relu()), up=up))
    else:
        model = cases.tiny_critic()
    return model, (lambda x: model(x)) if name == "chain in a function" else model


@pytest.mark.parametrize("name", ["chain", "chain in a function", "captured"])
def test_float16_r1_gradients_do_not_depend_on_the_loss_scale(name):
    (model, critic), x = closed_form_critic(name), torch.randn(4, 3, 8, 8)

    def grads(scale, autocast=True):
        with torch.autocast("cpu", torch.float16, autocast):
            r1 = df.scores_and_r1(critic, x)[1]
        assert r1.dtype == torch.float32
        return [grad / scale for grad in plain.grads(r1.mean() * scale, model.parameters())]

    for loss_scale in (2.0**-20, 2.0**30):
        plain.assert_close(grads(loss_scale), grads(1.0), tolerance=1e-6)
    plain.assert_close(grads(1.0), grads(1.0, autocast=False), tolerance=0.05)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("further", ["a third order", "a penalty on a computed weight"])
def test_gradients_that_enter_the_float16_closed_form_midway_keep_their_size(further):
    model, x = closed_form_critic("captured")[0], torch.randn(4, 3, 8, 8)
    nn.utils.weight_norm(model.conv)

    def grads(autocast):
        with torch.autocast("cpu", torch.float16, autocast):
            loss = 4096 * df.scores_and_r1(model, x)[1].sum()
        assert "LinearisedGradient" in cases.graph_nodes(loss)
        if further == "a third order":
            (slope,) = plain.grads(loss, [model.head.weight], create_graph=True)
            loss = loss + slope.sum()
        else:
            loss = loss + model.conv.weight.sum()
        return plain.grads(loss, model.parameters())

    plain.assert_close(grads(True), grads(False), tolerance=0.05)


def test_an_overflow_reaches_the_grad_scaler():
    critic, scaler = cases.tiny_critic(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimiser = torch.optim.SGD(critic.parameters(), lr=1)
    before = critic[0].weight_v.clone()
    with torch.autocast("cpu", torch.float16):
        terms = df.DudleyLoss().critic(critic, *torch.randn(2, 4, 3, 8, 8))
    scaler.scale(terms.loss).backward()
    scaler.step(optimiser)
    scaler.update()
    assert scaler.get_scale() == 2.0**29
    assert torch.equal(critic[0].weight_v, before)

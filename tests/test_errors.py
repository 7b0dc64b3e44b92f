"""A wrong shape, dtype, device or option raises an error that names the argument."""

import pytest
import torch
from torch import nn

import dudley_fast as df
from dudley_fast.functional import critic_loss, generator_loss, wn_conv1d, wn_conv2d, wn_linear

X, V, G, SCORES = torch.ones(2, 4, 5, 5), torch.ones(6, 4, 3, 3), torch.ones(6), torch.ones(3)
CRITIC = nn.Sequential(df.WNConv2d(4, 1, 5))

MISTAKES = [
    ("^x must have 4 dimensions", lambda: wn_conv2d(X[0, 0], V, G)),
    ("^x must have 3 dimensions", lambda: wn_conv1d(X, V[..., 0], G)),
    ("^x has 3 channels", lambda: wn_conv2d(X[:, :3], V, G)),
    ("^x is 2 x 5: too small", lambda: wn_conv2d(X[:, :, :2], V, G)),
    ("^x must have dtype", lambda: wn_conv2d(X.to(torch.uint8), V, G)),
    ("^x has dtype torch.float16", lambda: wn_conv2d(X.half(), V, G)),
    ("^x is on device meta", lambda: wn_conv2d(X.to("meta"), V, G)),
    ("^x must be a tensor", lambda: wn_conv2d(X.numpy(), V, G)),
    ("^x must end in 4 features", lambda: wn_linear(X, V[..., 0, 0], G)),
    ("^v must have 4", lambda: wn_conv2d(X, V[0], G)),
    ("^g must hold", lambda: wn_conv2d(X, V, G[:5])),
    ("^g has dtype", lambda: wn_conv2d(X, V, G.double())),
    ("^bias must have shape", lambda: wn_conv2d(X, V, G, G[:1])),
    ("^bias is on device", lambda: wn_conv2d(X, V, G, G.to("meta"))),
    ("^stride must be at least 1", lambda: wn_conv2d(X, V, G, stride=0)),
    ("^stride must be an integer", lambda: wn_conv2d(X, V, G, stride=1.5)),
    ("^padding must be at least 0", lambda: wn_conv2d(X, V, G, padding=-1)),
    ("^padding must be one of", lambda: wn_conv2d(X, V, G, padding="full")),
    ('^padding="same" needs stride 1', lambda: wn_conv2d(X, V, G, stride=2, padding="same")),
    ("^dilation must be one integer", lambda: wn_conv2d(X, V, G, dilation=(1, 1, 1))),
    ("^groups .4. must divide", lambda: wn_conv2d(X, V, G, groups=4)),
    ("^negative_slope must be finite", lambda: wn_conv2d(X, V, G, negative_slope=-0.1)),
    ("^negative_slope must be finite", lambda: df.WNLinear(2, 2, negative_slope=float("nan"))),
    ("must divide in_channels", lambda: df.WNConv2d(3, 4, 3, groups=2)),
    ("^out_channels must be at least", lambda: df.WNConv1d(3, 0, 3)),
    ("^kernel_size must be at least", lambda: df.WNConv2d(3, 4, (3, 0))),
    ("^padding_mode must be one of", lambda: df.WNConv2d(3, 4, 3, padding_mode="wrap")),
    ("^dtype must be one of", lambda: df.WNLinear(3, 4, dtype=torch.int32)),
    ("^weight must have shape", lambda: df.WNLinear(3, 4).set_weight(G)),
    ("^bound must be one of", lambda: df.DudleyLoss(bound="sigmoid")),
    ("^bound must be one of", lambda: generator_loss(SCORES, bound="none")),
    ("^norm must be one of", lambda: df.DudleyLoss(norm="l1")),
    ("^gamma must be a number", lambda: df.DudleyLoss(gamma="0.5")),
    ("^r1_weight must be finite", lambda: df.DudleyLoss(r1_weight=-1)),
    ("^multiplier must be finite", lambda: df.DudleyLoss(multiplier=float("inf"))),
    ("^multiplier must be a number", lambda: critic_loss(SCORES, SCORES, multiplier=SCORES)),
    ("^real_scores is empty", lambda: critic_loss(SCORES[:0], SCORES)),
    ("^fake_scores is on device", lambda: critic_loss(SCORES, SCORES.to("meta"))),
    ("^r1 must hold one value", lambda: critic_loss(SCORES, SCORES, X)),
    ("^fake is empty", lambda: df.DudleyLoss().critic(CRITIC, X, X[:0])),
    ("^fake has dtype", lambda: df.DudleyLoss().critic(CRITIC, X, X.double())),
    ("^real must have dtype", lambda: df.DudleyLoss().critic(CRITIC, X.byte(), X)),
    ("^terms must be", lambda: df.DudleyLoss().update_multiplier(SCORES)),
    ("^critic must be a module", lambda: df.scores_and_r1(X, X)),
    ("^critic must return a tensor", lambda: df.scores_and_r1(lambda x: [x], X)),
    ("^x has 3 channels", lambda: df.scores_and_r1(CRITIC, X[:, :3])),
    ("^x has dtype", lambda: df.scores_and_r1(CRITIC, X.double())),
    ("^model must be an nn.Module", lambda: df.accelerate(print)),
    ("^size must be one of", lambda: df.models.dudley_critic(28)),
    ("back end's name must be one of", lambda: df.use_backend("cuda").__enter__()),
    ("^warmup must be at least 1", lambda: df.graphed(print, warmup=0)),
    ("inputs must be one or more tensors", lambda: df.graphed(print)(3)),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES, ids=[message for message, _ in MISTAKES])
def test_a_mistake_is_named(message, mistake):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize(
    ("backend", "dtype", "reason"),
    [
        ("triton", torch.float64, "not dtype torch.float64"),
        ("native", torch.bfloat16, "CPU kernels take float32"),
    ],
)
def test_a_forced_back_end_raises_where_it_cannot_serve(backend, dtype, reason):
    with df.use_backend(backend), pytest.raises(RuntimeError, match=reason):
        wn_conv2d(X.to(dtype), V.to(dtype), G.to(dtype))


def test_the_environment_chooses_a_back_end_and_use_backend_overrides_it(monkeypatch):
    monkeypatch.setenv("DUDLEY_FAST_BACKEND", "fastest")
    with df.use_backend("aten"):
        assert wn_conv2d(X, V, G).shape == (2, 6, 3, 3)
    with pytest.raises(ValueError, match="DUDLEY_FAST_BACKEND must be one of"):
        wn_conv2d(X, V, G)

"""The certified bound against dense SVDs and sampled slopes, and the measures that use it."""

import dataclasses
import math
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import dudley_fast as df
from dudley_fast.convert.copying import copied
from dudley_fast.lipschitz import conv_norm, propagation
from dudley_fast.plan.geometry import Geometry

from .support import cases, critics
from .support.critics import Around

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

FILTERS = {
    "random": torch.randn,
    "flat": torch.ones,
    "sparse": lambda shape: torch.randn(shape) * (torch.rand(shape) < 0.15),
    "alternating": lambda shape: torch.ones(shape) * (-1) ** torch.arange(shape[-1]),
}


def true_norm(affine, shape):
    basis = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
    with torch.no_grad():
        return float(
            torch.linalg.matrix_norm((affine(basis) - affine(0 * basis[:1])).flatten(1), 2)
        )


def conv_and_truth(weight, geometry, size):
    options = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
    truth = true_norm(
        lambda x: F.conv2d(x, weight.double(), None, *options), (geometry.in_channels, *size)
    )
    return conv_norm.conv_norm(weight, geometry, size, geometry.output_size(size)), truth


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize("method", ["either", "as for a large layer", "Fourier alone"])
def test_a_convs_bound_holds_and_is_within_15_percent(kind, method, monkeypatch):
    if method != "either":
        monkeypatch.setattr(conv_norm, "CHEAP" if "large" in method else "LARGEST_BLOCK", 0)
    for seed in range(60):
        geometry, shape = cases.random_conv(seed, widths=(1, 2, 3), spare=9)
        upper, truth = conv_and_truth(FILTERS[kind](geometry.weight_shape), geometry, shape[2:])
        assert truth <= upper, seed
        assert upper <= 1.15 * truth or method == "Fourier alone", seed


@pytest.mark.parametrize("seed", range(12))
def test_the_coarse_grid_of_a_long_signal_misses_no_peak(seed, monkeypatch):
    monkeypatch.setattr(conv_norm, "LARGEST_BLOCK", 0)
    geometry = Geometry(1, 2, 1, 2 + seed % 4, 1, 1 + seed % 2)
    upper, truth = conv_and_truth(torch.randn(geometry.weight_shape), geometry, (1, 400))
    assert truth <= upper <= 1.02 * truth


def random_layer(seed):
    dice = random.Random(seed)
    geometry, shape = cases.random_conv(seed, widths=(1, 2, 3))
    sides = geometry.kernel, geometry.stride, geometry.padding
    channels, options = geometry[:2], {"dilation": geometry.dilation, "groups": geometry.groups}
    first = {"dilation": geometry.dilation_w, "groups": geometry.groups}
    return [
        lambda: (nn.Conv2d(*channels, *sides, **options), shape[1:]),
        lambda: (cases.layer_for(geometry), shape[1:]),
        lambda: (
            nn.utils.weight_norm(nn.Conv2d(*channels, geometry.kernel, padding="same", **options)),
            shape[1:],
        ),
        lambda: (
            nn.ConvTranspose2d(*channels, *sides, [s - 1 for s in geometry.stride], **options),
            (shape[1], 5, 6),
        ),
        lambda: (df.WNConv1d(*channels, *(side[1] for side in sides), **first), shape[1::2]),
        lambda: (nn.ConvTranspose1d(*channels, 4, 2, 1, **first), (shape[1], 7)),
        lambda: (parametrizations.weight_norm(nn.Linear(7, dice.randint(1, 20))), (7,)),
        lambda: (df.WNLinear(5, 9), (2, 5)),
    ][seed % 8]()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(24))
def test_a_single_layer_of_each_kind(seed):
    layer, shape = random_layer(seed)
    bound, truth = df.lipschitz_bound(layer, shape), true_norm(layer.double(), shape)
    assert 0.9 * truth <= bound.lower <= truth <= bound.upper <= 1.15 * truth


def test_the_papers_constant_for_a_flat_filter_is_wrong():
    conv = nn.Conv2d(1, 1, 4, bias=False)
    nn.init.constant_(conv.weight, 0.25)  # a filter of norm 1
    bound = df.lipschitz_bound(conv, (1, 40, 40))
    assert 3.7 < bound.lower <= bound.upper < 4.01


def batch_norm():
    norm = nn.BatchNorm2d(4)
    for values in (norm.weight.data, norm.running_var):
        values.uniform_(0.1, 2)
    return norm


PIECES = [
    *(
        nn.ReLU,
        nn.Tanh,
        nn.Sigmoid,
        nn.Softplus,
        nn.GELU,
        nn.SiLU,
        nn.SELU,
        nn.LogSigmoid,
        batch_norm,
    ),
    lambda: nn.ELU(2.0),
    lambda: nn.LeakyReLU(3.0, inplace=True),
    lambda: nn.PReLU(4, 1.5),
    lambda: nn.Dropout(0.5),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.MaxPool2d(2, 2, 1, 2),
    lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    lambda: nn.AdaptiveAvgPool2d(5),
    lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    lambda: nn.ReplicationPad2d(1),
    lambda: df.models.stylegan2.Blur((1.0, 2.0, 1.0), 1),
    lambda: critics.Step(lambda m, x: (1 + x.relu()).log() - 2 * x.sin(), None),
    lambda: critics.Step(lambda m, x: x + x.mean((2, 3), keepdim=True), None),
    lambda: critics.Step(lambda m, x: torch.cat([x[:, :2], x[:, :2] / 0.5], 1), None),
    lambda: critics.Step(critics.add_in_place, nn.Conv2d(4, 4, 3, padding=1)),
    lambda: critics.Step(critics.blur_as_rows, nn.Conv2d(4, 4, 3)),
]


def assert_above_every_slope(model, shape):
    bound = df.lipschitz_bound(model, shape)
    for scale in (0.0, 0.3, 1.0, 3.0):
        x = scale * torch.randn(1, *shape, dtype=torch.float64)
        jacobian = torch.func.jacrev(lambda x: model(x.clone()).flatten())(x).flatten(1)
        assert torch.linalg.matrix_norm(jacobian, 2) <= bound.upper * (1 + 1e-12)
    assert 0 < bound.lower <= bound.upper


@pytest.mark.parametrize("index", range(len(PIECES)))
def test_each_op_alone(index):
    assert_above_every_slope(PIECES[index]().double().eval(), (4, 5, 5))


@pytest.mark.parametrize("seed", range(10))
def test_random_networks(seed):
    dice, layers = random.Random(seed), []
    for piece in dice.choices(PIECES, k=3):
        layers += [nn.Conv2d(4, 4, 3, padding=1), piece()]
        layers[-2].weight.data = dice.choice(list(FILTERS.values()))((4, 4, 3, 3)) / 6
    assert_above_every_slope(nn.Sequential(*layers).double().eval(), (4, 6, 6))


def test_plain_and_accelerated_models_agree_and_stay_as_they_were():
    model = Around(critics.STEPS[1][0])
    fast, before = df.accelerate(copied(model)), torch.get_rng_state()
    bounds = [df.lipschitz_bound(each, (3, 8, 8)) for each in (model, fast)]
    assert bounds[0] == bounds[1]
    assert torch.equal(before, torch.get_rng_state())
    assert all(parameter.requires_grad for parameter in fast.parameters())
    lines = str(bounds[0]).splitlines()
    assert lines[1].split()[:2] == ["first", "conv2d"]
    assert f"at most {bounds[0].upper:.4g}" in lines[-1]


def test_the_papers_critics():
    for critic in (df.models.dudley_critic(32, 1), df.models.stylegan2_critic(32, 1, 4)):
        bound = df.lipschitz_bound(critic, (1, 32, 32))
        assert 0 < bound.lower < bound.upper == bound.layers[-1].so_far


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda m, x: x.exp(), "^exp has no known"),
        (lambda m, x: x * x, "^mul of a varying value"),
        (lambda m, x: 1 / x, "^div of a varying value"),
        (lambda m, x: x.log(), "^log needs an argument"),
        (lambda m, x: F.instance_norm(x), "^instance_norm has no known"),
        (lambda m, x: F.interpolate(x, scale_factor=2, mode="bicubic"), "bicubic"),
        (lambda m, x: m.norm(x), "^batch_norm in norm is in training mode"),
        (lambda m, x: F.dropout(x), "^dropout is in training mode"),
        (lambda m, x: x.long().float(), "^long has no known"),
        (lambda m, x: F.conv2d(x, m.conv.weight * x.mean()), "^conv2d has no known"),
        (critics.overwrite_a_view, "written in place"),
        (lambda m, x: x if x.sum() > 0 else -x, "could not be captured"),
        (lambda m, x: m.conv(x[:, :2]), "could not be captured.*channels"),
    ],
)
def test_an_op_with_no_known_bound_is_named(middle, message):
    with pytest.raises(df.NoKnownBound, match=message):
        df.lipschitz_bound(Around(middle, norm=nn.BatchNorm2d(4)), (3, 8, 8))


class Formula(nn.Module):
    """`function(self, x)` on four numbers. Its BatchNorm multiplies by 5."""

    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm1d(4, eps=1e-12).eval()
        self.norm.weight.data.fill_(5), self.norm.running_mean.fill_(0.1)
        self.register_buffer("matrix", 3 * torch.eye(4))
        self.dice, self.shrinking = random.Random(0), torch.full((), 8.0)

    def forward(self, x):
        return self.function(self, x)


@dataclasses.dataclass
class Extras:
    features: torch.Tensor


def atens_batch_norm(m, x):
    vectors = m.norm.weight, m.norm.bias, m.norm.running_mean, m.norm.running_var
    return torch.batch_norm(x, *vectors, False, 0.1, 0.0, False)


def random_through_a_view(m, x):
    mask = torch.ones(4)
    mask[:2].uniform_(0, 9)
    return x * mask


def shuffled(m, x):
    factors = [1.0, 9.0]
    random.shuffle(factors)
    return x * factors[0]


TRUE_CONSTANTS = {
    "torch.batch_norm": (5, atens_batch_norm),
    "alpha": (11, lambda m, x: torch.add(x, other=x, alpha=10)),
    "a tensor as alpha": (4, lambda m, x: x.add(x, alpha=m.matrix[0, 0])),
    "NumPy's keywords": (6, lambda m, x: torch.multiply(x1=x, x2=3).sum(axis=1, keepdims=True)),
    "matmul's other": (3, lambda m, x: torch.matmul(other=m.matrix, input=x)),
    "ELU's further scales": (24, lambda m, x: F.elu_(x - 1e-9, 2.0, 3.0, 4.0)),
    "no rounding mode": (4, lambda m, x: x.div(0.25, rounding_mode=None)),
    "a factor that is overwritten": (7, lambda m, x: torch.full((1, 4), 7.0).mul_(x)),
    "a smooth op in place": (0.25, lambda m, x: x.sigmoid_()),
    "a dataclass": (5, lambda m, x: (3 * x, None, {"extras": Extras(4 * x)})),
    "a dataclass alone": (4, lambda m, x: Extras(4 * x)),
    "added noise": (2, lambda m, x: 2 * (x + 0.1 * torch.randn_like(x))),
    "a detached branch": (3, lambda m, x: x + 2 * x.detach()),
    "state that each call changes": (4, lambda m, x: x * m.shrinking.div_(2)),
}


@pytest.mark.parametrize("name", TRUE_CONSTANTS)
def test_both_bounds_meet_the_true_constant_however_an_op_is_spelled(name):
    if name == "a tensor as alpha" and torch.__version__ < "2.12":
        pytest.skip("torch 2.11's Dynamo fails on it, so the bound is refused")
    truth, function = TRUE_CONSTANTS[name]
    model = Formula(function)
    before = torch.get_rng_state()
    upper, lower, _ = df.lipschitz_bound(model, (4,))
    assert truth * (1 - 1e-3) <= lower <= truth * (1 + 1e-6)
    assert truth * (1 - 1e-9) <= upper <= truth * (1 + 1e-3)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:This overload of add is deprecated")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x.add(10, x), "^add has no known"),
        (lambda m, x: x.div(0.1, rounding_mode="floor"), "^div has no known"),
        (lambda m, x: torch.clamp(input=x, min=x.flip(1)), "^clamp has no known"),
        (lambda m, x: x.clamp(min=m.matrix), "^clamp has no known"),
        (lambda m, x: x.to(torch.bfloat16).float(), "^to has no known.* outside float32"),
        (lambda m, x: torch.dropout(x, 0.5, train=True), "training mode"),
        (lambda m, x: x * (torch.rand(1) < 0.5) * 2, "^mul depends on the random values of rand"),
        (lambda m, x: x @ F.dropout(m.matrix), "random values of dropout"),
        (random_through_a_view, "random values of uniform_"),
        (lambda m, x: (x.relu() + torch.rand(1)).log(), "^log needs"),
        (lambda m, x: x * m.dice.random(), "Python's `random`"),
        (shuffled, "Python's `random`|could not be captured"),
        (lambda m, x: (x, types.SimpleNamespace(y=9 * x)), "returns a SimpleN|not be captured"),
    ],
)
def test_what_only_looks_like_a_known_op_gets_no_bound(function, message):
    with pytest.raises(df.NoKnownBound, match=message):
        df.lipschitz_bound(Formula(function), (4,))


def test_an_upper_bound_below_the_lower_one_is_never_returned(monkeypatch):
    monkeypatch.setattr(propagation, "constant_of", lambda *_: 1.0)
    with pytest.raises(df.NoKnownBound, match=r"has a slope of 5, although .* only 1$"):
        df.lipschitz_bound(Formula(lambda m, x: m.norm(x)), (4,))


def test_the_measures_of_a_linear_critic_by_hand():
    critic = nn.Linear(4, 1)
    critic.load_state_dict({"weight": torch.tensor([[0.0, 2, 0, 0]]), "bias": torch.tensor([0.1])})
    real, fake = torch.full((200, 4), 0.5), torch.full((200, 4), -0.1)  # f is 1.1 and -0.1
    found = df.critic_measures(critic, real, fake)
    assert found[:4] == pytest.approx((2, 2, 0.1 + 2 * 2 + 2, 1.2 / (0.6 + 2)), rel=1e-4)
    # Two points at a distance d are 2 d / (2 + d) apart in the Dudley metric.
    assert found.dudley_distance <= 2 * 1.2 / (2 + 1.2)
    assert found.rademacher == pytest.approx(math.sqrt(2 / math.pi * 0.61 / 400), rel=0.07)
    assert found.error_bound == pytest.approx(0.4 + 0.8 + 3 * math.sqrt(math.log(40) / 800))
    assert "says nothing" in str(found)
    assert df.critic_measures(critic, real, fake, "tanh").bounded_lipschitz_norm < 3.001
    assert "says nothing" not in str(
        df.critic_measures(critic, real.repeat(9, 1), -real.repeat(9, 1))
    )
    with pytest.raises(ValueError, match=r"^fake must hold"):
        df.critic_measures(critic, real, fake * 255)

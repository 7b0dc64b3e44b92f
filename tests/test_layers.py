"""The layers and their functional forms, in float64 on the aten back end."""

import copy
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.utils.parametrizations import weight_norm

import dudley_fast as df
from dudley_fast.backends.aten.backend import AtenBackend
from dudley_fast.plan.geometry import Geometry

from .support import cases, plain


def derivatives(layer, x, orders):
    """The output, then the gradients of a nonlinear function of each order before."""
    inputs = [x, *layer.parameters()]
    results = latest = [layer(x)]
    for order in range(orders):
        total = sum(value.sin().sum() for value in latest)
        latest = plain.grads(total, inputs, create_graph=order < orders - 1)
        results = [*results, *latest]
    return results


@pytest.mark.parametrize("seed", range(40))
def test_conv2d_matches_pytorch_to_the_third_order(seed):
    geometry, shape = cases.random_conv(seed)
    slope = (0.2, None, 0.0, 1.5)[seed % 4]
    layer = cases.layer_for(geometry, negative_slope=slope, bias=seed % 5 > 0).double()
    x = torch.randn(shape, dtype=torch.float64)
    if seed % 3 == 0:
        x, layer = (each.to(memory_format=torch.channels_last) for each in (x, layer))
    x.requires_grad_()
    for orders in (1, 3):
        plain.assert_close(derivatives(layer, x, orders), derivatives(plain.twin(layer), x, orders))


@pytest.mark.parametrize(
    ("geometry", "shape"),
    [
        (Geometry(3, 5, 4, 4, 2, 2, 1, 1), (2, 3, 8, 6)),
        (Geometry(1, 2, 6, 1, 3, 1, 3, 1), (2, 1, 9, 2)),
        (Geometry(5, 4, 3, 2, 2, 3, 1, 0, 1, 2), (16, 5, 6, 8)),
        (Geometry(5, 4, 3, 2, 2, 2), (2, 5, 3, 2)),
    ],
    ids=["phases", "uneven phases", "weight gradient as a conv", "matrix product"],
)
def test_the_cpu_shortcuts_match_pytorch(geometry, shape):
    layer = cases.layer_for(geometry, negative_slope=0.1).double()
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    plain.assert_close(derivatives(layer, x, 2), derivatives(plain.twin(layer), x, 2))


@pytest.mark.parametrize(
    ("op", "x_shape", "v_shape", "options"),
    [
        (
            df.functional.wn_conv2d,
            (2, 4, 5, 4),
            (4, 2, 3, 2),
            {"stride": 2, "padding": 1, "groups": 2},
        ),
        (df.functional.wn_conv1d, (2, 2, 9), (3, 2, 3), {"stride": 2, "dilation": 2}),
        (df.functional.wn_linear, (2, 2, 4), (3, 4), {}),
    ],
)
def test_gradcheck_and_gradgradcheck(op, x_shape, v_shape, options):
    shapes = x_shape, v_shape, v_shape[:1], v_shape[:1]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(*inputs):
        return op(*inputs, **options, negative_slope=0.2)

    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


@pytest.mark.parametrize("learning_input", [False, True])
def test_a_weight_that_dwarfs_its_output_scales_the_images_instead(learning_input):
    layer = cases.shaken(df.WNConv1d(128, 128, 5, negative_slope=0.1)).double()
    x = torch.randn(2, 128, 9, dtype=torch.float64, requires_grad=learning_input)
    y, truth = layer(x), plain.twin(layer)(x)
    weights = [t for t in y.grad_fn.saved_tensors if t.numel() == layer.weight_v.numel()]
    assert [t.data_ptr() == layer.weight_v.data_ptr() for t in weights] == [not learning_input]
    plain.assert_close([y], [truth])
    chain = df.accelerate(nn.Sequential(nn.Conv1d(128, 128, 1), layer).double())
    values, truths = (
        plain.grads(model(x).sin().sum(), model.parameters())
        for model in (chain, plain.twin(chain))
    )
    plain.assert_close(values, truths)


def test_a_lone_channels_last_sample_with_an_odd_batch_stride():
    layer = df.WNConv2d(15, 3, 3, groups=3).double()
    x = torch.randn(1, 15, 4, 4, dtype=torch.float64, requires_grad=True)
    odd = x.contiguous(memory_format=torch.channels_last).view(x.shape)
    plain.assert_close(derivatives(layer, odd, 1), derivatives(plain.twin(layer), x, 1))


def test_a_dilated_conv_that_sees_only_padding_does_not_crash():
    layer = df.WNConv2d(5, 5, 1, stride=(1, 3), padding=(1, 2), dilation=2)
    assert torch.equal(layer(torch.randn(2, 5, 7, 1)), layer.bias.view(5, 1, 1).expand(2, 5, 9, 2))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [2, "same", "valid"])
@pytest.mark.parametrize(
    ("ours", "theirs", "kernel", "shape"),
    [
        (df.WNConv2d, nn.Conv2d, (4, 3), (2, 4, 7, 6)),
        (df.WNConv2d, nn.Conv2d, 2, (4, 7, 6)),
        (df.WNConv2d, nn.Conv2d, 3, (0, 4, 7, 6)),
        (df.WNConv1d, nn.Conv1d, 4, (2, 4, 9)),
        (df.WNConv1d, nn.Conv1d, 3, (4, 9)),
    ],
)
def test_a_conv_is_a_drop_in_from_the_same_seed(ours, theirs, kernel, shape, padding, mode):
    arguments = 4, 6, kernel, 1, padding, 1, 2, True, mode, "cpu", torch.float64
    torch.manual_seed(1)
    layer = ours(*arguments)
    torch.manual_seed(1)
    stock = weight_norm(theirs(*arguments))
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    plain.assert_close(derivatives(layer, x, 1), derivatives(stock, x, 1))


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5), (0, 5)])
def test_linear_takes_any_leading_dimensions(shape):
    layer = cases.shaken(df.WNLinear(5, 4, negative_slope=0.3)).double()
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    plain.assert_close(derivatives(layer, x, 2), derivatives(plain.twin(layer), x, 2))


@pytest.mark.parametrize("channels", [1, 3, 8])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("create_graph", [False, True])
def test_outputs_and_input_gradients_have_the_inputs_memory_format(channels, layout, create_graph):
    x = torch.randn(2, channels, 8, 8).to(memory_format=layout).requires_grad_()
    y = df.WNConv2d(channels, 4, 4, 2, 1, negative_slope=0.2)(x)
    assert y.stride() == nn.Conv2d(channels, 4, 4, 2, 1)(x).stride()
    assert plain.grads(y.sum(), [x], create_graph=create_graph)[0].stride() == x.stride()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kernel", [3, 6])
def test_the_output_may_be_overwritten(layout, kernel):
    layer = df.WNConv2d(3, 4, kernel, negative_slope=0.2).double()
    x = torch.randn(2, 3, 6, 6, dtype=torch.float64).to(memory_format=layout)
    ours, theirs = (
        plain.grads(model(x).sub_(0.3).square().sum(), model.parameters())
        for model in (layer, plain.twin(layer))
    )
    plain.assert_close(ours, theirs)


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_input_gradient_computes_no_weight_gradient(create_graph):
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    scores = cases.tiny_critic()(x)
    with mock.patch.object(AtenBackend, "weight_grad") as weight_grad:
        (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=create_graph)
    assert slopes.norm() > 0
    weight_grad.assert_not_called()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_zero_filter_is_finite_and_leaves_the_others_alone(dtype):
    layer = df.WNConv2d(3, 4, 3, negative_slope=0.2, dtype=dtype)
    x = torch.randn(2, 3, 5, 5, dtype=dtype, requires_grad=True)
    before = layer(x)
    layer.weight_v.data[1] = 0
    assert torch.equal(layer(x)[:, 2:], before[:, 2:])
    for orders in (1, 2):
        assert all(value.isfinite().all() for value in derivatives(layer, x, orders))
    assert plain.grads(layer(x).sum(), [layer.weight_v])[0][1].norm() > 0


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("normalise", [weight_norm, nn.utils.weight_norm])
def test_state_dicts_of_both_torch_apis_load_strictly(normalise):
    stock = cases.shaken(nn.Sequential(normalise(nn.Conv2d(3, 4, 3))))
    ours = nn.Sequential(df.WNConv2d(3, 4, 3))
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 3, 5, 5)
    torch.testing.assert_close(ours(x), stock(x))
    assert [p.shape for p in ours.parameters()] == [p.shape for p in stock.parameters()]
    assert not stock.load_state_dict(ours.state_dict()).missing_keys


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_copies_are_equal_and_independent(duplicate):
    critic, x = cases.tiny_critic(), torch.randn(2, 3, 8, 8)
    before = critic(x)
    other = duplicate(critic)
    critic[0].weight_g.data.mul_(2)
    assert torch.equal(other(x), before)
    assert not torch.equal(critic(x), before)


@pytest.mark.parametrize(
    "write",
    [
        nn.init.normal_,
        nn.init.orthogonal_,
        nn.init.zeros_,
        nn.init.xavier_uniform_,
        lambda weight: weight.data.normal_(0, 0.02),
        lambda weight: nn.init.kaiming_normal_(weight.data),
        lambda weight: weight.detach()[0].zero_(),
        lambda weight: setattr(weight, "data", torch.zeros(4, 3, 3, 3)),
    ],
)
def test_an_initialiser_on_weight_fails_loudly(write):
    with pytest.raises(RuntimeError, match="set_weight"):
        write(df.WNConv2d(3, 4, 3).weight)


def test_weight_reads_back_what_set_weight_wrote():
    layer, weight, x = df.WNConv2d(3, 4, 3), torch.randn(4, 3, 3, 3), torch.randn(2, 3, 5, 5)
    weight[2] = 0
    layer.set_weight(weight)
    torch.testing.assert_close(layer(x), F.conv2d(x, weight, layer.bias))
    assert plain.error(layer.weight + 0, weight) < 1e-6
    assert plain.grads(layer.weight.sum(), [layer.weight_g])[0][2] != 0
    layer.set_weight(torch.randn_like(layer.weight))
    assert layer.weight_g.min() > 0


def test_autocast_computes_in_its_dtype_and_keeps_float32_gradients():
    layer, x = df.WNConv2d(3, 8, 3), torch.randn(2, 3, 9, 9, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = derivatives(layer, x, 1)
    assert [value.dtype for value in results] == [torch.bfloat16] + [torch.float32] * 4
    plain.assert_close(results, derivatives(plain.twin(layer), x, 1), tolerance=2e-2)


def test_the_second_order_survives_dynamo():
    critic, x = cases.tiny_critic().double(), torch.randn(2, 3, 8, 8, dtype=torch.float64)
    compiled, twin = torch.compile(critic, backend="eager", fullgraph=True), plain.twin(critic)
    plain.assert_close(
        plain.grads(plain.scores_and_r1(compiled, x)[1].sum(), critic.parameters()),
        plain.grads(plain.scores_and_r1(twin, x)[1].sum(), twin.parameters()),
    )


def test_torch_func_gives_per_sample_input_gradients():
    critic, x = cases.tiny_critic().double(), torch.randn(2, 3, 8, 8, dtype=torch.float64)
    slopes = torch.func.vmap(torch.func.grad(lambda image: critic(image[None]).sum()))(x)
    plain.assert_close([slopes], plain.grads(plain.twin(critic)(x.requires_grad_()).sum(), [x]))


def test_importing_the_library_loads_no_kernels_and_no_trainer():
    program = (
        "import sys, torch; before = set(sys.modules); import dudley_fast\n"
        "assert not torch.cuda.is_initialized(); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "dudley_fast.functional" in loaded
    assert not {"triton", "PIL", "tqdm", "dudley_fast.train", "dudley_fast._C"} & set(loaded)

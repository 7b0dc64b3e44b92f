"""No kernel is given an address whose size, strides, dtype or storage is wrong."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrizations

import dudley_fast as df
from dudley_fast.convert.copying import copied

from .support import cases, critics, malformed, plain

pytestmark = pytest.mark.usefixtures("in_functions")


@pytest.mark.parametrize(("backend", "seeds"), [("native", range(200)), ("aten", range(200, 260))])
def test_a_changed_operand_is_refused_or_read_rightly(backend, seeds):
    with df.use_backend(backend):
        outcomes = Counter(map(malformed.trial, seeds))
    assert min(outcomes["right"], outcomes["refused"]) > len(seeds) / 4


def test_the_same_on_the_gpu_kernels(native, device, launches):
    outcomes = {malformed.trial(seed, (1, 3, 8), device) for seed in range(16)}
    assert outcomes == {"right", "refused"}
    assert "conv_weight_grad" in launches
    assert "project_grads" in native.launches


def test_a_shared_bias_is_broadcast_as_in_eager():
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU())
    model[0].bias = nn.Parameter(torch.tensor([7.0]))
    assert df.accelerate(model)(torch.zeros(1, 16)).tolist() == [[7.0] * 64]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_too_few_gains_are_refused_before_torch_writes_past_them(wrap):
    model = df.accelerate(nn.Sequential(wrap(nn.Conv2d(3, 512, 3)), nn.ReLU()))
    next(p for p in model.parameters() if p.shape == (512, 1, 1, 1)).data = torch.ones(2, 1, 1, 1)
    with pytest.raises(ValueError, match="one gain for each of 512 filters"):
        model(torch.ones(1, 3, 3, 3))


@pytest.mark.parametrize(
    "name", ["conv.weight", "conv.bias", "first.parametrizations.weight.original1"]
)
@pytest.mark.parametrize("change", ["shorter", "longer", "released"])
def test_a_parameter_that_changes_after_the_capture_is_refused(name, change):
    model, x = df.accelerate(critics.Around(lambda m, x: m.conv(x).relu())), torch.ones(2, 3, 8, 8)
    assert "Stack" in cases.graph_nodes(model(x))
    parameter = model.get_parameter(name)
    axis = min(1, parameter.ndim - 1)
    parameter.data = {
        "shorter": parameter.data.narrow(axis, 0, 2).clone(),
        "longer": torch.cat([parameter.data] * 2, axis),
        "released": malformed.with_storage(parameter.data, 0),
    }[change]
    with pytest.raises((ValueError, RuntimeError)):
        model(x)


@pytest.mark.parametrize("loss_of", malformed.LOSSES)
@pytest.mark.parametrize(
    "pack", [malformed.reversed_strides, malformed.spread], ids=lambda pack: pack.__name__
)
def test_a_saved_tensor_hook_may_change_strides(pack, loss_of):
    model, x = cases.tiny_critic(16), torch.randn(2, 3, 8, 8, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: pack(t.detach()), lambda t: t)
    with df.use_backend("native"):
        values = malformed.step(df, loss_of, model, x, saving=hooks)
    plain.assert_close(values, malformed.step(plain, loss_of, plain.twin(model), x), 1e-4)


@pytest.mark.parametrize("loss_of", malformed.LOSSES)
def test_an_input_that_is_released_before_the_backward_pass_is_refused(loss_of):
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    loss = loss_of(df, cases.tiny_critic(), x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been released"):
        loss.backward()


@pytest.mark.parametrize("form", ["subclass", "negated"])
def test_what_has_no_plain_memory_goes_to_pytorch(form):
    class Subclass(torch.Tensor):
        pass

    model, x = cases.tiny_critic(), torch.randn(2, 3, 8, 8)
    given = x.as_subclass(Subclass) if form == "subclass" else torch._neg_view(-x)
    with df.use_backend("native"):
        values = df.scores_and_r1(model, given)
    plain.assert_close(values, plain.scores_and_r1(plain.twin(model), x), 1e-5)


def test_real_tensors_under_a_fake_mode_reach_no_kernel():
    layer, x = df.WNConv2d(3, 8, 3), torch.ones(2, 3, 8, 8)
    with df.use_backend("native"), FakeTensorMode(allow_non_fake_inputs=True):
        assert layer(x).shape == (2, 8, 6, 6)


@pytest.mark.parametrize("huge", [2**15, 2**30, 2**31 - 1, 2**40])
@pytest.mark.parametrize("option", ["stride", "dilation"])
@pytest.mark.parametrize("channels", [3, 16])
def test_steps_far_past_the_image(channels, option, huge):
    """A dilation spaces no taps of a 1 x 1 kernel."""
    size = 3 if option == "stride" else 1
    model = nn.Sequential(nn.Conv2d(channels, 16, size, **{option: huge}), nn.ReLU())
    modest, x = copied(model), torch.randn(2, channels, 5, 5, requires_grad=True)
    setattr(modest[0], option, (5, 5))
    values = malformed.step(df, malformed.first_order, df.accelerate(model), x)
    plain.assert_close(values, malformed.step(plain, malformed.first_order, modest, x), 1e-4)

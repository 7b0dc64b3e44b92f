"""`explain`, `fold`, and copying, pickling and loading accelerated models."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim.swa_utils import AveragedModel

import dudley_fast as df
from bench.families import FAMILIES

from .support import cases, critics, plain
from .support.critics import Around, images, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


class Mixed(nn.Module):
    """One layer under each kind of normalisation."""

    def __init__(self):
        super().__init__()
        norms = (
            nn.utils.weight_norm,
            parametrizations.weight_norm,
            nn.utils.spectral_norm,
            parametrizations.spectral_norm,
        )
        self.convs = nn.ModuleList(norm(nn.Conv2d(3, 3, 3, padding=1)) for norm in norms)
        self.ours = df.WNConv2d(3, 2, 3, 2, 1, padding_mode="reflect", negative_slope=0.2)
        self.head = df.WNLinear(32, 1)

    def forward(self, x):
        for conv in self.convs:
            x = x + conv(x).relu()
        return self.head(self.ours(x).view(x.shape[0], -1))


@pytest.fixture
def model():
    model = df.accelerate(cases.shaken(Mixed()))
    model(torch.randn(2, 3, 8, 8))  # which leaves computed weights on the hook-based layers
    return model.eval()


def test_explain_names_each_layer_and_changes_nothing(model):
    before = copy.deepcopy(model.train().state_dict()), torch.get_rng_state()
    explanation = df.explain(model, torch.ones(2, 3, 8, 8))
    assert [layer[:3] for layer in explanation.layers] == [
        ("convs.0", "weight norm + conv2d + bias + ReLU", None),
        ("convs.1", "weight norm + conv2d + bias + ReLU", None),
        ("convs.2", "conv2d + bias + ReLU", None),
        ("convs.3", "conv2d + bias + ReLU", None),
        ("ours", "weight norm + conv2d + bias + LeakyReLU(0.2)", None),
        ("head", "weight norm + linear + bias", None),
    ]
    assert str(explanation).splitlines()[0].endswith("ReLU            fused, on native")
    # The strided conv has too few filters for our kernels.
    assert [layer.backend for layer in explanation.layers] == ["native"] * 4 + ["aten", "native"]
    assert "R1 takes the closed form" in str(explanation)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: df.accelerate(FAMILIES["DCGAN"][0](16)), "batch_norm in main.3 couples the"),
        (lambda: df.accelerate(Around(lambda m, x: x.tanh())), "tanh is not known to be piecewise"),
        (lambda: df.accelerate(nn.Sequential(nn.Conv2d(3, 1, 3))), "a map of logits"),
        (lambda: df.accelerate(Around(lambda m, x: x if x.sum() > 0 else -x)), "not be captured"),
        (lambda: Around(lambda m, x: x), "is not accelerated"),
    ],
)
def test_explain_says_why_the_general_path_is_taken(build, words):
    explanation = df.explain(build(), torch.randn(2, 3, 64, 64))
    assert not explanation.closed_form
    assert words in str(explanation).splitlines()[-1]


def test_explain_says_why_a_layer_is_not_fused():
    model = df.accelerate(
        Around(lambda m, x: m.deep(x[:, :, None])[:, :, 0], deep=nn.ConvTranspose3d(4, 4, 1))
    )
    row = "deep", "conv_transpose3d", "there is no fused kernel for it", None
    assert row in df.explain(model, torch.randn(2, 3, 8, 8)).layers


class Blur(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.conv2d(x, torch.ones(4, 1, 1, 1), groups=4)


def blurred(m, x):
    return F.conv2d(Blur.apply(x), m.conv.weight)


def test_explain_tells_a_modules_fused_conv_from_one_inside_a_function():
    layers = df.explain(df.accelerate(Around(blurred)), torch.randn(2, 3, 8, 8)).layers
    assert [not layer.why_not_fused for layer in layers] == [True, False, True, True]


def test_explain_counts_flops_and_lists_each_product_once():
    def middle(m, x):
        x = m.conv(m.conv(x))
        return F.conv2d(x, m.lent.weight) @ x.new_ones(6, 6)

    model = df.accelerate(Around(middle, lent=nn.Conv2d(4, 4, 1), unused=nn.Linear(2, 2)))
    explanation = df.explain(model, torch.randn(2, 3, 8, 8))
    assert [(layer.name, not layer.why_not_fused) for layer in explanation.layers] == [
        ("first", True),
        ("conv", True),
        ("", True),
        ("", False),
        ("head", True),
    ]
    fused, product = 4 * 36 * (27 + 2 * 36 + 4) + 4, 4 * 36 * 6
    assert explanation.fused_share == pytest.approx(fused / (fused + product))
    assert "94% of" in str(explanation)


def test_explain_on_a_function_leaves_its_modules_as_they_were(model):
    x, parameters = torch.ones(2, 3, 8, 8), list(model.train().parameters())
    before = copy.deepcopy(model.state_dict())
    explanation = df.explain(lambda x, scale: (model(scale * x), None), x, 2, has_aux=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert explanation == df.explain(model, x)
    assert (explanation.closed_form, explanation.fused_share) == (True, 1)


def branches(m, x):
    return x if x.sum() > 0 else -x


def test_explain_gives_a_breaks_place_and_claims_no_closed_form_for_a_part():
    explanation = df.explain(df.accelerate(Around(branches)), torch.randn(2, 3, 8, 8))
    assert f"Graph break at {__file__}:{branches.__code__.co_firstlineno + 1}: " in str(explanation)
    body, head = nn.Conv2d(3, 4, 8), df.accelerate(nn.Sequential(nn.Flatten(), nn.Linear(4, 1)))
    explanation = df.explain(lambda x: head(body(x)), torch.randn(2, 3, 8, 8))
    assert [layer.name for layer in explanation.layers] == ["Conv2d", "Sequential.1"]
    assert not explanation.closed_form


def test_explain_on_the_papers_networks():
    explanation = df.explain(df.models.dudley_critic(32), torch.randn(2, 3, 32, 32))
    assert explanation.closed_form
    assert [layer.name for layer in explanation.layers] == ["0", "1", "2", "3", "5", "7"]
    layers = df.explain(df.models.dudley_generator(32), torch.randn(2, 100)).layers
    assert [layer.why_not_fused for layer in layers] == [None] * 4


def test_fold_is_plain_independent_and_leaves_the_model_whole(model):
    x = torch.randn(3, 3, 8, 8)
    expected, folded = model(x), df.fold(model)
    torch.testing.assert_close(folded(x), expected)
    assert type(folded) is Mixed
    assert {type(m).__module__.split(".")[0] for m in list(folded.modules())[1:]} == {"torch"}
    assert {key.rpartition(".")[2] for key in folded.state_dict()} == {"weight", "bias"}
    assert b"dudley_fast" not in pickle.dumps(folded)
    for parameter in folded.parameters():
        parameter.data.zero_()
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("name", ["mixed", "paper"])
def test_a_folded_model_exports_and_matches_in_onnx_runtime(name, model):
    onnxruntime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    model = model if name == "mixed" else cases.tiny_critic().eval()
    x, other = torch.randn(2, 3, 8, 8), torch.randn(5, 3, 8, 8)
    program = torch.export.export(df.fold(model), (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.testing.assert_close(program.module()(other), model(other))
    proto = torch.onnx.export(program, dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (scores,) = session.run(None, {session.get_inputs()[0].name: other.numpy()})
    np.testing.assert_allclose(scores, model(other).detach(), rtol=1e-4, atol=1e-5)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda model: AveragedModel(model).module,
        lambda model: saved_and_loaded(saved_and_loaded(copy.deepcopy(model))),
    ],
    ids=["deepcopy", "pickle", "AveragedModel", "a copy's copies"],
)
def test_copies_are_accelerated_and_independent(duplicate, model):
    x, twin = torch.randn(2, 3, 8, 8), duplicate(model)
    expected = model(x)
    assert torch.equal(twin(x), expected)
    assert "LinearisedGradient" in cases.graph_nodes(df.scores_and_r1(twin, x)[1])
    for parameter in twin.parameters():
        parameter.data.mul_(2)
    assert torch.equal(model(x), expected)
    assert not torch.equal(twin(x), expected)


def test_an_averaged_model_follows_its_updates():
    fast, twin = pair(Around(critics.STEPS[1][0]))
    averages, x = [AveragedModel(fast), AveragedModel(twin)], images()
    for _ in range(3):
        for model, average in zip((fast, twin), averages, strict=True):
            for parameter in model.parameters():
                parameter.data.add_(0.1)
            average.update_parameters(model)
        plain.assert_close(*([average(x)] for average in averages))


def test_keys_of_both_weight_norms_load_strictly_and_can_be_written(model):
    def stack(*norms):
        return nn.Sequential(*(norm(nn.Conv1d(2, 2, 3)) for norm in norms))

    old, new = nn.utils.weight_norm, parametrizations.weight_norm
    x, source = torch.randn(1, 2, 9), df.accelerate(stack(old, new, nn.utils.spectral_norm)).eval()
    for style, norm in (("weight_g", old), ("parametrizations", new)):
        state = df.rename_weight_norm_keys(source.state_dict(), to=style)
        stock = stack(norm, norm, nn.utils.spectral_norm).eval()
        assert set(state) == set(stock.state_dict())
        for target in (stock, df.accelerate(stack(new, old, nn.utils.spectral_norm)).eval()):
            target.load_state_dict(state)
            torch.testing.assert_close(target(x), source(x))


@pytest.mark.parametrize(("batch", "backend"), [(2, "native"), (300, "aten")])
def test_explain_names_the_back_end_for_the_input_in_hand(batch, backend):
    model = df.accelerate(nn.Sequential(nn.Conv2d(16, 16, 3, groups=2), nn.ReLU()))
    x = torch.ones(batch, 16, 16, 16)
    ran_on = model(x).grad_fn.passes.backend
    if type(ran_on).__name__ == "CpuBackend" and batch > 2:
        pytest.skip("with narrower vectors, these groups are wide enough at any size")
    assert [layer.backend for layer in df.explain(model, x).layers] == [backend]

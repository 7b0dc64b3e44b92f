"""torch's private names stand in one file, and still mean what we take them to."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from dudley_fast import _torch

PACKAGE = Path(_torch.__file__).parent
# Those of named tuples, two of the standard library's, and our own extensions.
NOT_TORCHS = {"_replace", "_make", "_fields", "_asdict", "_field_defaults"}
NOT_TORCHS |= {"_register_atexit", "_reconstruct", "_torch", "_cpu"}


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = [node.attr] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.ImportFrom | ast.Import):
            paths = getattr(node, "module", None) or "", *(alias.name for alias in node.names)
            names = ".".join(paths).split(".")
        yield from (name for name in names if name.startswith("_") and not name.endswith("__"))


def test_no_other_file_names_one():
    others = (path for path in PACKAGE.rglob("*.py") if path.name != "_torch.py")
    found = {(path.name, name) for path in others for name in private_names(path)}
    assert ("layers.py", "_load_from_state_dict") in found  # a subclass must spell its override
    assert {name for _, name in found} - NOT_TORCHS == {"_load_from_state_dict"}


@pytest.mark.parametrize(
    ("reads", "context"),
    [
        (_torch.in_forward_mode, forward_ad.dual_level),
        (_torch.in_fake_mode, torch._subclasses.FakeTensorMode),
        (_torch.dispatch_mode_count, torch._subclasses.FakeTensorMode),
        (_torch.dispatch_mode_count, lambda: FlopCounterMode(display=False)),
        (_torch.function_mode_count, lambda: torch.device("cpu")),
        (_torch.any_autocast_is_on, lambda: torch.autocast("cpu")),
        (_torch.saving_hooks, torch.autograd.graph.save_on_cpu),
        (_torch.has_global_hooks, lambda: nn.modules.module.register_module_forward_hook(print)),
    ],
)
def test_each_state_is_seen(reads, context):
    with context():
        assert reads()
    assert not reads()


def test_the_settings_are_those_of_the_public_names(precision, monkeypatch):
    for name in ("tf32", "ieee"):
        precision(name)
        assert {_torch.float32_precision("cuda", op) for op in ("conv", "matmul")} == {name}
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert _torch.cudnn_benchmarks()
    assert _torch.is_deterministic() == torch.are_deterministic_algorithms_enabled()


CHANGES = {
    "shape": lambda x: x[:1],
    "strides": lambda x: x.T.contiguous().T,
    "dtype": torch.Tensor.double,
    "device": lambda x: x.to("meta"),
    "class": lambda x: nn.Parameter(x, requires_grad=False),
    "requires_grad": torch.Tensor.requires_grad_,
    "negated": torch._neg_view,
    "sparse": torch.Tensor.to_sparse,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("repeats", [1, 2])
def test_the_form_guard_sees_each_change(change, repeats):
    guard = _torch.form_guard([torch.ones(2, 3)] * repeats)
    assert guard(*[torch.zeros(2, 3)] * repeats)
    assert not guard(*[CHANGES[change](torch.ones(2, 3))] * repeats)


def test_the_fused_weight_norm_gradient_uses_the_norms_that_it_is_given():
    v, g, norms, grad = (
        torch.zeros(2, 3),
        torch.full((2, 1), 3.0),
        torch.ones(2, 1),
        torch.randn(2, 3),
    )
    torch.testing.assert_close(_torch.weight_norm_backward(grad, v, g, norms, 0), (3 * grad, 0 * g))


def test_each_run_of_the_engine_has_a_number_of_its_own():
    x, runs = torch.ones((), requires_grad=True), [_torch.engine_run()]
    x.register_hook(lambda grad: runs.append(_torch.engine_run()))
    for _ in range(2):
        x.backward()
    assert -1 == runs[0] < runs[1] < runs[2]


def test_a_modules_tables_and_dynamos_methods_are_where_we_look():
    tables = _torch.CHILDREN, _torch.PARAMETERS, _torch.BUFFERS, _torch.PRE_HOOKS
    assert {*tables, *_torch.LATER_HOOKS} <= vars(nn.Identity()).keys()
    methods = _torch.CALL_WITH_HOOKS, _torch.CONV_FORWARD, _torch.LOAD_STATE, _torch.REPLICATE
    assert all(hasattr(nn.Conv1d, name) for name in (*methods, _torch.CALL_OVERRIDE))
    assert all(hasattr(*each) for each in _torch.dynamo() if type(each) is tuple)

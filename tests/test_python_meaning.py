"""An accelerated model's Python means what it did: draws, caches, patches, hooks and pickles."""

import contextlib
import copy
import copyreg
import functools
import gc
import itertools
import os
import pickle
import random
import subprocess
import sys
import time
import types
import weakref
from contextvars import ContextVar
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import dudley_fast as df

from .support import cases, plain
from .support.critics import Around, images, pair

SCALE = ContextVar("scale", default=1.0)


def is_fused(y):
    return "Stack" in cases.graph_nodes(y)


def shuffled(m, x):
    order = list(range(6))
    random.shuffle(order)
    return x[:, :, order[:3]]


def reseeded(m, x):
    np.random.seed(0)
    return x * np.random.rand()


@functools.lru_cache
def projection(side):
    return torch.randn(side, side, dtype=torch.float64)


class Tools:
    def __init__(self):
        self.dice, self.numpy_dice = random.Random(0), np.random.default_rng(0)
        self.counter, self.cycle = itertools.count(1), itertools.cycle([1.0, 2.0, 3.0])

    @functools.cache  # noqa: B019
    def cached(self):
        return torch.randn(())

    @functools.cached_property
    def once(self):
        return torch.randn(())


FICKLE = {
    "shuffle": shuffled,
    "sample": lambda m, x: x[:, :, random.sample(range(6), 3)],
    "choice": lambda m, x: x * random.choice([1, 2, 3, 4]),
    "a Random": lambda m, x: x * m.tools.dice.random(),
    "np.random": lambda m, x: x + torch.from_numpy(np.random.normal(size=x.shape)),
    "np.random.seed": reseeded,
    "a NumPy generator": lambda m, x: x * m.tools.numpy_dice.random(),
    "a cached function": lambda m, x: x @ projection(6),
    "a cached method": lambda m, x: x * m.tools.cached(),
    "a cached property": lambda m, x: x * m.tools.once,
    "a counter": lambda m, x: x * next(m.tools.counter),
    "a cycle": lambda m, x: x * next(m.tools.cycle),
    "the environment": lambda m, x: x * float(os.environ["SCALE"]),
    "getenv": lambda m, x: x * float(os.getenv("SCALE")),
    "a context variable": lambda m, x: x * SCALE.get(),
    "the clock": lambda m, x: x * (time.time() > float(m.tools.deadline)),
}


@pytest.mark.parametrize("name", FICKLE)
def test_what_differs_between_calls_still_does(name, monkeypatch):
    def results(model):
        model.tools = Tools()
        model.tools.deadline = 0
        random.seed(1), np.random.seed(1), torch.manual_seed(1), projection.cache_clear()
        for step in range(3):
            monkeypatch.setenv("SCALE", str(step + 1))
            SCALE.set(step + 1.0)
            yield model(x)
        yield torch.tensor([random.random(), np.random.rand(), torch.rand(())])

    x = images()
    ours, truths = (list(results(model)) for model in pair(Around(FICKLE[name])))
    plain.assert_close(ours, truths)
    assert is_fused(ours[2])


def tiled(self, x, weight, bias):
    return F.conv2d(F.pad(x, self.padding * 2, "circular"), weight, bias)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def twice(owner, name):
    return mock.patch.object(owner, name, doubled(getattr(owner, name)))


def chain():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        weight_norm(nn.Linear(256, 1)),
    )


class Plain:
    def same(self, y):
        return y


class DoubledConvs(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        y = function(*args, **kwargs or {})
        return 2 * y if function is torch.conv2d else y


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.tools = chain(), Plain()

    def forward(self, x):
        return self.finish(self.main(x))

    def finish(self, y, shift=1):
        return self.tools.same(self.scaled(y.abs())) + shift

    @classmethod
    def scaled(cls, y):
        return 3 * y


def first(model, kind):
    return next(module for module in model.modules() if isinstance(module, kind))


def hook(module, inputs, y):
    return 2 * y


PATCHES = {
    "a layer's _conv_forward": lambda m: mock.patch.object(
        conv := first(m, nn.Conv2d), "_conv_forward", types.MethodType(tiled, conv)
    ),
    "a layer's forward": lambda m: twice(first(m, nn.Conv2d), "forward"),
    "Conv2d._conv_forward": lambda m: mock.patch.object(nn.Conv2d, "_conv_forward", tiled),
    "Conv2d.forward": lambda m: twice(nn.Conv2d, "forward"),
    "Conv2d.__call__": lambda m: twice(nn.Conv2d, "__call__"),
    "Sequential.forward": lambda m: twice(nn.Sequential, "forward"),
    "another class's forward": lambda m: mock.patch.object(
        nn.LeakyReLU, "forward", nn.Tanh.forward
    ),
    "F.conv2d": lambda m: twice(F, "conv2d"),
    "F.leaky_relu": lambda m: mock.patch.object(F, "leaky_relu", F.elu),
    "a hook on a weight norm": lambda m: (
        first(m, nn.Linear).parametrizations.weight[0].register_forward_hook(hook)
    ),
    "a global hook": lambda m: nn.modules.module.register_module_forward_hook(hook),
    "a function mode": lambda m: DoubledConvs(),
}
HOLDERS_PATCHES = {
    "a class method": lambda m: mock.patch.object(Holder, "scaled", classmethod(lambda _, y: y)),
    "a plain object's method": lambda m: twice(Plain, "same"),
    "a tensor's method": lambda m: twice(torch.Tensor, "abs"),
    "a default": lambda m: swapped(Holder.finish, "__defaults__", (2,)),
    "a layer's class": lambda m: swapped(m.main[1], "__class__", nn.Tanh),
    "Holder.forward": lambda m: twice(Holder, "forward"),
    "Holder.finish": lambda m: twice(Holder, "finish"),
    "the model's finish": lambda m: twice(m, "finish"),
    "new code in place": lambda m: swapped(Holder.finish, "__code__", (lambda _, y, s: y).__code__),
}


@contextlib.contextmanager
def swapped(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, old)


@pytest.mark.parametrize(
    ("build", "name"),
    [*((chain, name) for name in PATCHES), *((Holder, name) for name in PATCHES | HOLDERS_PATCHES)],
)
def test_a_patch_counts_for_as_long_as_it_is_there(build, name):
    (fast, twin), x = pair(build()), images()
    before, patch = fast(x), (PATCHES | HOLDERS_PATCHES)[name]
    with patch(twin):
        truth = plain.scores_and_r1(twin, x)
        plain.assert_close(df.scores_and_r1(twin, x), truth)
    assert not torch.allclose(truth[0], before)
    with patch(fast):
        plain.assert_close([fast(x), *df.scores_and_r1(fast, x)], [truth[0], *truth])
    assert is_fused(fast(x))
    plain.assert_close([fast(x)], [before])


def test_torchs_settings_stay_as_they_were():
    program = """
import torch, dudley_fast as df
from torch._dynamo.variables.builder import VariableBuilder
def settings():
    configs = torch._dynamo.config.get_config_copy()
    return torch.distributions.Distribution._validate_args, configs, VariableBuilder._wrap
before = settings()
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
df.accelerate(model)(torch.ones(2, 2))
assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def rebuilt(state):
    model = Holder()
    model.load_state_dict(state)
    return model


class ByReduce(Holder):
    def __reduce__(self):
        return rebuilt, (self.state_dict(),)


class ByItsType(Holder):
    def __reduce__(self):
        return type(self), (), {"main": None, "_modules": self._modules}

    def __setstate__(self, state):
        self._modules.update(state["_modules"])


class ByTheDefault(Holder):
    def __reduce_ex__(self, protocol):
        maker, arguments, state, *rest = super().__reduce_ex__(protocol)
        return maker, arguments, state | {"unpicklable": None}, *rest


class ByCopyreg(Holder):
    pass


copyreg.pickle(ByCopyreg, ByReduce.__reduce__)


@pytest.mark.parametrize("kind", [ByReduce, ByItsType, ByTheDefault, ByCopyreg])
def test_a_classs_own_pickling_wins(kind):
    model, x = kind(), torch.randn(2, 3, 8, 8)
    model.main[3] = nn.Linear(256, 1) if kind in (ByItsType, ByTheDefault) else model.main[3]
    model.unpicklable = (step for step in ())
    expected = df.accelerate(model)(x)
    data = pickle.dumps(model)
    assert b"dudley_fast" not in data
    torch.testing.assert_close(pickle.loads(data)(x), expected)
    replica = copy.deepcopy(model)
    assert is_fused(replica(x))
    torch.testing.assert_close(replica(x), expected)


def prepared(model):
    """What Hugging Face's `prepare` does for mixed precision."""
    inner = torch.autocast("cpu", torch.bfloat16)(model.forward.__func__)
    outer = functools.wraps(inner)(lambda *args: inner(*args).float())
    model.forward = types.MethodType(outer, model)
    return model


@pytest.mark.parametrize("steps", [(prepared, df.accelerate), (df.accelerate, prepared)])
def test_before_or_after_a_wrapper_around_forward(steps):
    model, x = Holder(), torch.randn(2, 3, 8, 8)
    truth = prepared(copy.deepcopy(model))(x)
    model = steps[1](steps[0](model))
    for each in (model, copy.deepcopy(model)):
        y = each(x)
        assert is_fused(y)
        torch.testing.assert_close(y, truth, atol=0.02, rtol=0.02)
        assert torch.equal(y, y.bfloat16().float())
    assert not is_fused(df.restore(model)(x))


def talkative(m, x):
    print(end="")
    return m.conv(x)


def test_restore_leaves_nothing_behind_and_keeps_weight_norms():
    (fast, twin), x = pair(Around(talkative, inner=df.accelerate(chain()))), images()
    parameters, replica = list(map(id, fast.parameters())), copy.deepcopy(fast)
    assert is_fused(fast(x))
    assert df.restore(fast) is fast
    assert (type(fast), type(fast.inner), type(fast.conv)) == (Around, nn.Sequential, nn.Conv2d)
    assert [set(vars(m)) for m in fast.modules()] == [set(vars(m)) for m in twin.modules()]
    assert list(map(id, fast.parameters())) == parameters
    assert list(fast.state_dict()) == list(twin.state_dict())
    assert not is_fused(fast(x))
    assert torch.equal(fast(x), twin(x))
    assert is_fused(pickle.loads(pickle.dumps(replica))(x))
    assert is_fused(df.accelerate(fast)(x))
    with pytest.raises(TypeError, match=r"must be an nn\.Module, not int"):
        df.restore(3)


def test_restore_reaches_under_a_class_that_was_put_on_top():
    model, mixin = df.accelerate(Holder()), type("Sharded", (), {})
    model.__class__ = type("ShardedHolder", (mixin, type(model)), {})  # as `fully_shard` does
    assert type(df.restore(model)).__bases__ == (mixin, Holder)
    assert not is_fused(model(torch.randn(2, 3, 8, 8)))


@pytest.mark.parametrize("middle", [lambda m, x: x, talkative])
def test_a_dropped_model_is_freed(middle):
    model = df.accelerate(Around(middle))
    model(images().float())
    weight = weakref.ref(model.conv.weight)
    del model
    gc.collect()
    assert weight() is None

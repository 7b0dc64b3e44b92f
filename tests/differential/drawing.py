"""Draws critics, as source code that a failure can print, and inputs for them."""

import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import dudley_fast as df

from ..support import cases, plain
from . import spellings

MODULE = """class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        {}

    def forward(self, x):
        {}
        return x

critic = Critic()"""


def stock(layer):
    return lambda *args, **options: plain.PlainLayer(layer(*args, **options), plain.normalised)


def stock_wn_conv2d(x, v, g, bias=None, negative_slope=None, **options):
    y = F.conv2d(x, plain.normalised(v, g), bias, **options)
    return plain.activated(y, negative_slope)


# Stands for the library in a critic's eager twin.
STOCK = SimpleNamespace(
    WNConv1d=stock(df.WNConv1d),
    WNConv2d=stock(df.WNConv2d),
    WNLinear=stock(df.WNLinear),
    functional=SimpleNamespace(wn_conv2d=stock_wn_conv2d),
)


def names(library):
    return {"torch": torch, "nn": nn, "F": F, "parametrizations": parametrizations, "df": library}


def build(source, library):
    """The same weights at each call."""
    torch.manual_seed(0)
    exec(source, scope := names(library))
    return cases.shaken(scope["critic"])


class Script:
    """A critic in the making. Each step is tried in eager, which gives the next one its shape."""

    def __init__(self, dice, shape, widths, ours_only=False):
        self.dice, self.widths, self.ours_only = dice, widths, ours_only
        self.x, self.members, self.steps = torch.zeros(shape), [], []
        self.biased = dice.random() < 0.6  # without biases, zeros stay exact

    def __getitem__(self, name):
        x = self.x[0]
        sizes = {"c": len(x), "h": x.shape[1], "w": x.shape[-1], "features": x.numel()}
        return sizes[name] if name in sizes else getattr(self, name)()

    def add(self, spelling, as_modules=False):
        """Raises, and adds nothing, if `spelling` does not fit."""
        self.fresh = []
        step = spelling.format_map(self)
        if as_modules:
            trial = f"x = nn.Sequential({step})(x)"
        else:
            *statements, last = step.split("; ")
            trial = step = "; ".join([*statements, f"x = {last}"])
        scope = names(STOCK) | {"self": nn.Module(), "x": self.x.clone()}
        exec("\n".join([*self.fresh, trial]), scope)
        if not 0 < scope["x"][0].numel() <= 8192:
            raise ValueError("the result is empty, or slow to test")
        self.x = scope["x"].detach()
        self.members += self.fresh
        self.steps.append(step)

    def add_one_of(self, choices, as_modules=False):
        for _ in range(20):
            try:
                return self.add(self.dice.choice(choices), as_modules)
            except (RuntimeError, ValueError):
                continue

    def as_module(self):
        return MODULE.format(*("\n        ".join(lines) for lines in (self.members, self.steps)))

    def as_sequential(self):
        return "critic = nn.Sequential(\n    {},\n)".format(",\n    ".join(self.steps))

    def member(self, source, wrap="{}"):
        name = f"self.m{len(self.members) + len(self.fresh)}"
        self.fresh.append(f"{name} = {wrap.format(source)}")
        return name

    def parameter(self, *shape, scale=0.5):
        return self.member(f"torch.randn({shape}) * {scale:.2}", "nn.Parameter({})")

    def layer(self, kind, arguments, ours=False):
        arguments += f", bias={self.biased and self.dice.random() < 0.8}"
        if ours or self.ours_only or self.dice.random() < 0.2:
            slope = self.dice.choice((None, 0.0, self.slope())) if kind != "Linear" else None
            return f"df.WN{kind}({arguments}, negative_slope={slope})"
        norms = ("nn.utils.weight_norm", "parametrizations.weight_norm")
        norm = self.dice.choice((*norms, "parametrizations.spectral_norm", "", "", ""))
        return f"{norm}(nn.{kind}({arguments}))" if norm else f"nn.{kind}({arguments})"

    # What a spelling may name. `new_` ones are constructors, and the rest are values.

    def flag(self):
        return self.dice.choice((False, True))

    def slope(self):
        """Not 0, where we select as ReLU does, and torch's LeakyReLU makes NaN of infinities."""
        return self.dice.choice((0.01, 0.2, 0.2, 1.0, 1.5))

    def gain(self):
        return self.dice.choice((2, 0.7, 1.4, -1.0, 0.0))

    def new_conv(self):
        """Of any geometry, with the usual ones the likeliest."""
        width = self.dice.choice(self.widths)
        odd = cases.random_conv(self.dice.random())[0]
        groups = self.dice.choice([n for n in (1, 2, 4) if self["c"] % n == width % n == 0])
        axes, options = self.x.ndim - 2, (odd.kernel, odd.stride, odd.padding, odd.dilation)
        unusual = ", ".join([*(str(option[:axes]) for option in options), str(groups)])
        sides = self.dice.choice(("3, 1, 1", "3, 1, 1", "4, 2, 1", "3", "1", unusual, unusual))
        return self.layer(f"Conv{axes}d", f"{self['c']}, {width}, {sides}")

    def new_head(self):
        return self.layer("Linear", f"{self['features']}, 1")

    def any_conv(self):
        return self.member(self.new_conv())

    def conv(self, kind="Conv2d", ours=False):
        """It keeps the shape."""
        sides = self.dice.choice(("3, 1, 1", "3, 1, 1", "1", "3, 1, 2, 2"))
        return self.member(self.layer(kind, f"{self['c']}, {self['c']}, {sides}", ours))

    def conv1d(self):
        return self.conv("Conv1d")

    def our_conv(self):
        return self.conv(ours=True)

    def head(self):
        return self.member(self.new_head())

    def weight(self):
        return self.parameter(self["c"], self["c"], 3, 3, scale=self["c"] ** -0.5 / 3)

    def taps(self):
        return self.member(f"torch.randn({self['c']}, 1, 3, 4) / 3", "nn.Buffer({})")

    def matrix(self):
        return self.parameter(self["w"], self["w"], scale=self["w"] ** -0.5)

    def bias(self):
        return self.parameter(self["c"])

    def column(self):
        return self.parameter(self["c"], 1, 1)

    def scalar(self):
        return self.parameter()

    def every_other(self, length):
        low = self.dice.choice(("-torch.inf", "-torch.inf", "torch.finfo(torch.float32).min"))
        return f"torch.where(torch.arange({length}) % 2 == 1, {low}, 0.0)"

    def mask(self):
        return self.member(self.every_other(self["w"]), "nn.Buffer({})")

    def channel_mask(self):
        return self.member(self.every_other(self["c"]), "nn.Buffer({}.view(-1, 1, 1))")


def random_module(script):
    dice = script.dice
    others = dice.choice((0, 0, 0.3))
    for _ in range(dice.randint(1, 3)):
        if script.steps or dice.random() < 0.7:
            script.add_one_of(["{any_conv}(x)", "F.leaky_relu({any_conv}(x), {slope})"])
        for _ in range(dice.randint(1, 2)):
            family = dice.choice(list(spellings.LINEAR.values()))
            script.add_one_of(spellings.OTHERS if dice.random() < others else family)
    script.add_one_of(["{conv}(x)"])
    script.add_one_of(spellings.SCORES * 3 + spellings.RECTIFIED_SCORES + spellings.MAPS)
    return script.as_module()


def random_sequential(script):
    others, ends = script.dice.choice((0, 0.6)), spellings.MODULE_ENDS
    if not others and script.dice.random() < 0.3:
        script.add("nn.Flatten(2)", as_modules=True)  # a signal
        ends = [end for end in ends if "2d" not in end]
    for _ in range(script.dice.randint(1, 3)):
        if script.dice.random() < others:
            script.add_one_of(spellings.MODULES, as_modules=True)
        script.add_one_of(spellings.CHAIN, as_modules=True)
    script.add_one_of(spellings.CHAIN[1:], as_modules=True)
    if script.dice.random() < others:
        script.add_one_of(spellings.MODULES, as_modules=True)
    script.add_one_of(ends, as_modules=True)
    return script.as_sequential()


def module_of(steps, shape, end="{head}(x.flatten(1))"):
    """A critic with each of these spellings between a conv and an activation."""
    script = Script(random.Random(0), shape, widths=())
    for step in steps:
        script.add("{conv}(x)")
        script.add(step)
        script.add("F.leaky_relu(x, 0.3)")
    script.add(end)
    return script.as_module()


def on_a_background(x, level):
    """A patch on a flat ground, as in MNIST, where convs tie exactly."""
    flat = torch.full_like(x, level)
    rows, columns = (slice(side // 2, side // 2 + max(1, side // 3)) for side in x.shape[2:])
    flat[..., rows, columns] = x[..., rows, columns]
    return flat


def with_a_pixel(x, value):
    x[(0, *(int(torch.randint(side, ())) for side in x.shape[1:]))] = value
    return x


INPUTS = {
    "noise": lambda x: x,
    "a flat ground": lambda x: on_a_background(x, -1.0),
    "a ground of zeros": lambda x: on_a_background(x, 0.0),
    "a blank sample": lambda x: x.index_fill(0, torch.tensor(0), 0.0),
    "-inf": lambda x: with_a_pixel(x, -torch.inf),
    "inf": lambda x: with_a_pixel(x, torch.inf),
}

"""For a long run, name the seeds: `DUDLEY_FAST_TEST_SEEDS=0:1000 pytest tests/differential`."""

import os
import random
import re
from functools import partial

import numpy as np
import pytest
import torch

import dudley_fast as df
from dudley_fast.backends.choice import why_not
from dudley_fast.capture.graph.ops import OPS

from . import drawing, spellings
from .comparison import USES, Pair

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*weight_norm.*deprecated", "ignore:Using padding='same'", "ignore:This overload of"
)

# What draws the critic, and whether it is accelerated. If not, its layers are all ours.
INTERFACES = {
    "captured": (drawing.random_module, True),
    "sequential": (drawing.random_sequential, True),
    "layers-in-a-module": (drawing.random_module, False),
    "layers-in-a-sequential": (drawing.random_sequential, False),
}
FREEZE = "\nfor each in list(critic.parameters())[-2::-2]: each.requires_grad_(False)"
FUSED = {"Stack", "LinearisedGradient", "ScoresAndR1"}  # autograd nodes


def seeds(quick):
    return range(*map(int, os.environ.get("DUDLEY_FAST_TEST_SEEDS", str(quick)).split(":")))


class Trial:
    """One critic. It gathers the faults of several comparisons, to report them with its source."""

    def __init__(self, source, shape, dice, accelerated=True):
        self.source, self.shape, self.dice = source, shape, dice
        self.fast, self.twin = (drawing.build(source, each) for each in (df, drawing.STOCK))
        self.twin.load_state_dict(self.fast.state_dict())
        if accelerated:
            df.accelerate(self.fast)
        self.format = dice.choice((torch.contiguous_format,) * 2 + (torch.channels_last,))
        self.faults, self.compared, self.uncertain = [], 0, 0
        self.nodes, self.input_learns = set(), True

    @classmethod
    def drawn(cls, interface, seed, widths, sides):
        dice = random.Random(f"{interface} {seed} {widths}")
        shape = dice.choice((1, 2, 3)), dice.choice(widths), *dice.choices(sides, k=2)
        draw, accelerated = INTERFACES[interface]
        script = drawing.Script(dice, shape, widths, ours_only=not accelerated)
        source = draw(script) + dice.choice(("", "", "", "", "\ncritic.eval()", FREEZE))
        trial = cls(source, shape, dice, accelerated)
        trial.input_learns = dice.random() < 0.75
        # torch 2.11's own GroupNorm crashes on a channels-last input that needs no gradient.
        if torch.__version__ < "2.12" and re.search("group_?norm", source, re.I):
            trial.format = torch.contiguous_format
        return trial

    def images(self, kind, batch):
        torch.manual_seed(self.dice.getrandbits(32))
        x = drawing.INPUTS[kind](torch.randn(batch, *self.shape[1:]))
        return x.contiguous(memory_format=self.format).requires_grad_(self.input_learns)

    def compare(self, backends, dtype, kinds, uses, more_samples=0, device="cpu"):
        pair = Pair(self.fast, self.twin, dtype, device)
        for kind in kinds:
            x = self.images(kind, self.shape[0] + more_samples)
            for use in self.dice.sample(list(USES), uses) if isinstance(uses, int) else uses:
                for backend, faults in pair.faults(x, use, backends):
                    self.compared += 1
                    self.uncertain += faults is None
                    if faults:
                        shown = ", ".join(f"{name} {error:.0e}" for name, error in faults.items())
                        case = f"{backend}, {dtype}, {use}, {kind} in {tuple(x.shape)}"
                        self.faults.append(f"{case}: {shown}")
        self.nodes |= pair.nodes

    def conclude(self, record_property):
        record_property("compared", self.compared)
        record_property("uncertain", self.uncertain)
        if self.faults:
            pytest.fail("\n".join([self.source, str(self.format), *self.faults]), pytrace=False)
        assert FUSED & self.nodes, self.source
        if self.uncertain > self.compared / 2:
            pytest.skip("eager's own results hang on rounding")


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("seed", seeds(6))
def test_random_critics_on_the_cpu(interface, seed, record_property, monkeypatch):
    monkeypatch.setattr("dudley_fast.autograd.curves.FEWEST_VALUES", 1)
    trial = Trial.drawn(interface, seed, (1, 3, 4, 8, 16, 32, 32), range(5, 17))
    built = not why_not("native", torch.device("cpu"), torch.float32)
    backends = ["aten", "auto", *["native"] * built]
    trial.compare(backends, torch.float32, drawing.INPUTS, uses=2)
    # At a second batch size, the capture has symbolic shapes.
    trial.compare(["aten"], torch.float64, drawing.INPUTS, uses=2, more_samples=seed % 2)
    trial.conclude(record_property)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_random_critics_on_triton(interface, seed, device, launches, record_property, monkeypatch):
    # The interpreter's BLAS rounds equal rows differently, which a GPU does not.
    monkeypatch.setattr(np, "matmul", partial(np.einsum, "...ik,...kj->...ij"))
    trial = Trial.drawn(interface, seed, (1, 2, 3, 4), range(4, 8))
    kinds = trial.dice.sample(list(drawing.INPUTS)[1:], 3)
    trial.compare(["triton"], torch.float32, kinds, uses=1, device=device)
    assert "conv_forward" in launches
    trial.conclude(record_property)


SHAPE = (3, 4, 8, 8)


@pytest.mark.parametrize("name", [*spellings.LINEAR, *spellings.OTHERS])
def test_every_spelling(name, record_property):
    source = drawing.module_of(spellings.LINEAR.get(name, [name]), SHAPE)
    trial = Trial(source, SHAPE, random.Random(0))
    kinds = "noise", "a ground of zeros"
    trial.compare(["aten"], torch.float64, kinds, ["first order", "scores_and_r1"])
    trial.conclude(record_property)
    assert "LinearisedGradient" in trial.nodes or name not in spellings.LINEAR


@pytest.mark.parametrize("end", spellings.RECTIFIED_SCORES)
def test_a_last_relu_hides_an_infinite_gradient(end, record_property):
    shape = (16, *SHAPE[1:])
    trial = Trial(drawing.module_of([], shape, end), shape, random.Random(0))
    assert 8 < trial.twin(trial.images("noise", 64)).count_nonzero() < 56
    trial.compare(["aten"], torch.float64, ["noise"], ["a root of the scores"])
    trial.conclude(record_property)
    assert {"LinearisedGradient", "ScoresAndR1"} & trial.nodes  # either closed form


def test_every_op_that_allows_the_closed_form_has_a_spelling():
    text = " ".join(line for family in spellings.LINEAR.values() for line in family)
    # Written as operators or as our layers; or they round, and so cannot be compared.
    apart = {"getitem", "layer", "conv1d", "float", "half", "bfloat16"}
    linear = {name for name, op in OPS.items() if op.piecewise_linear}
    assert linear - set(re.findall(r"\.(\w+?)_?\(", text)) <= apart


@pytest.mark.parametrize("seed", seeds(12))
def test_the_certified_bound_is_above_every_slope(seed):
    """One spelling at a time, since a product of bounds is loose enough to hide a wrong one."""
    dice, shape = random.Random(seed), (1, 4, 4, 4)
    every = [line for family in spellings.LINEAR.values() for line in family] + spellings.OTHERS
    script = drawing.Script(dice, shape, widths=())
    random.Random(0).shuffle(every)
    script.add(every[seed % len(every)])
    source = script.as_module()
    model = drawing.build(source, df).double().eval()
    try:
        upper = df.lipschitz_bound(model, shape[1:]).upper
    except df.NoKnownBound as error:
        if "has a slope of" in str(error):  # the bound fell below the search's own slope
            raise
        pytest.skip(f"no bound is claimed: {error}")
    for scale in (0.1, 1.0, 3.0):
        x = scale * torch.randn(shape, dtype=torch.float64)
        jacobian = torch.autograd.functional.jacobian(lambda x: model(x).flatten(), x).flatten(1)
        assert torch.linalg.matrix_norm(jacobian, 2) <= upper * (1 + 1e-12), source

"""The wide benchmark: what it draws, and that it refuses to time different work."""

import itertools

import pytest
import torch

from bench.publish.layers import layer_tables
from bench.racing.race import Race
from bench.racing.variants import OURS, Setting
from bench.sweep.layers import KINDS, SIZES
from bench.sweep.trials import AXES, draw_trials
from bench.sweep.work import case_of

TOY = Setting(torch.device("cpu"), "fp32", compile=False, toy=True)


def test_a_draw_covers_every_kind_size_and_use_and_follows_its_seed():
    trials = draw_trials(28, seed=1) + draw_trials(4, 1, ["3d"])
    assert {(t.kind, t.size) for t in trials} == set(itertools.product(KINDS, SIZES))
    assert {tag for t in trials for tag in t.tags} == {tag for v in AXES.values() for tag in v}
    assert all(SIZES[t.size][0] <= t.layer.multiply_adds < SIZES[t.size][1] for t in trials)
    assert trials[:28] == draw_trials(28, seed=1)
    assert not {t.layer for t in trials} & {t.layer for t in draw_trials(28, seed=2)}


def test_filters_leave_a_numbers_layer_as_it_is():
    layers = [trial.layer for trial in draw_trials(100, seed=0)]
    chosen = draw_trials(6, 0, ["grouped", "linear", "functional", "second"])
    assert {(t.kind, t.interface, t.order) for t in chosen} == {
        (kind, "functional", "second") for kind in ("grouped", "linear")
    }
    assert all(trial.layer == layers[trial.number] for trial in chosen)
    assert [trial.layer for trial in draw_trials(9, 0, ["7", "3", "bf16"])] == [
        layers[7],
        layers[3],
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [(["4d"], "'4d' is neither"), (["1d", "channels-last"], "no layer is 1d and channels-last")],
)
def test_filters_that_match_nothing_are_named(words, message):
    with pytest.raises(ValueError, match=message):
        draw_trials(5, 0, words)


@pytest.mark.parametrize(
    ("interface", "order"), list(zip(AXES["interface"], AXES["order"], strict=True))
)
def test_every_peer_of_every_kind_computes_what_we_do(interface, order):
    for trial in draw_trials(7, 3, [interface, order, "tiny", "fp32"]):
        race = Race(case_of(trial, TOY), TOY)
        assert ("three primitives" in race.errors) == (order == "second" and trial.kind != "linear")
        assert max(race.errors.values()) < 1e-4, trial


def test_one_small_gradient_that_is_wrong_stops_the_timing():
    (trial,) = draw_trials(1, 0, ["2d", "layer", "first", "fp32", "small"])
    case = case_of(trial, TOY)
    work = case.variants[OURS]()

    def with_a_wrong_gain_gradient():
        *rest, d_g, d_v = work()
        return [*rest, 1.02 * d_g, d_v]

    case.variants[OURS] = lambda: with_a_wrong_gain_gradient
    with pytest.raises(AssertionError, match="from eager"):
        Race(case, TOY)


def test_the_tables_set_us_against_the_best_peer():
    records = [
        {"seed": 0, "number": n, "layer": f"layer {n}", "tags": trial.tags, "seconds": seconds}
        for n, (trial, seconds) in enumerate(
            zip(
                draw_trials(2, 0),
                [{"eager": 9, "three primitives": 8, OURS: 1}, {"eager": 1, OURS: 2}],
                strict=True,
            )
        )
    ]
    summary, worst = (table.replace(" ", "").splitlines() for table in layer_tables(records, 1))
    assert summary[2] == "|all|2|2.00|0.50|8.00|"
    assert [row.split("|")[2] for row in worst[2:]] == ["layer1"]

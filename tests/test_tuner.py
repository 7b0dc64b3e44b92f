"""The choice of "auto" on a GPU, with injected timers."""

import multiprocessing
from collections import Counter

import pytest
import torch

import dudley_fast as df
from dudley_fast import dispatch
from dudley_fast.autograd import head
from dudley_fast.backends.gpu import tuned
from dudley_fast.backends.gpu.agreement import Terms, agrees
from dudley_fast.backends.gpu.kernels import tiles, weight_norm
from dudley_fast.backends.gpu.triton import TritonBackend
from dudley_fast.backends.gpu.tuner import BASELINE, Contest, Tuner, WinnerStore
from dudley_fast.specs import PartialGrads, Result

from .support import cases, plain
from .test_kernel_steps import check_iteration


class NoCompiler:
    """`needed` says whether kernels would have to be compiled."""

    def __init__(self, needed=False):
        self.needed, self.events = needed, []

    def start(self, works):
        self.events.append(len(list(works)))
        return self.needed

    def finish(self):
        self.events.append("finish")


class Race:
    """Candidates that return (answer, seconds), or raise. The right answer is the baseline's."""

    def __init__(self, folder, setting="H100", **candidates):
        self.outcomes = {BASELINE: (1, 5.0)} | candidates
        self.calls, self.capturing, self.compiler = Counter(), False, NoCompiler()
        self.tuner = Tuner(
            WinnerStore(folder, setting),
            self.compiler,
            lambda work: work()[1],
            lambda: self.capturing,
        )

    def run(self, name):
        self.calls[name] += 1
        if isinstance(self.outcomes[name], Exception):
            raise self.outcomes[name]
        return self.outcomes[name]

    def choose(self, key="shape"):
        def agrees(outcome, expected):
            return None if expected[0] is None else outcome[0] == expected[0]

        candidates = {name: lambda name=name: self.run(name) for name in self.outcomes}
        return self.tuner.choose(
            key, lambda: Contest(candidates, agrees, lambda outcome: outcome, "conv")
        )


@pytest.mark.parametrize(("seconds", "winner"), [(2.0, "b"), (5.0, BASELINE), (9.0, BASELINE)])
def test_the_fastest_wins_and_is_measured_once(seconds, winner, tmp_path):
    race = Race(tmp_path, a=(1, 7.0), b=(1, seconds))
    assert race.choose() == winner
    race.calls.clear()
    assert race.choose() == winner
    assert not race.calls


@pytest.mark.parametrize(
    ("outcome", "fault"), [((2, 0.1), "differs"), (SyntaxError("ptxas"), "ptxas")]
)
def test_a_wrong_or_broken_candidate_is_reported_once_and_dropped(outcome, fault, tmp_path):
    race = Race(tmp_path, bad=outcome, good=(1, 3.0))
    with pytest.warns(UserWarning, match=f"dropped bad.*{fault}") as reports:
        assert [race.choose("small"), race.choose("large")] == ["good", "good"]
    assert len(reports) == race.calls["bad"] == 1


def test_a_whole_steps_compiles_start_before_any_is_waited_for(tmp_path):
    race, put_off = Race(tmp_path, a=(1, 1.0), b=(1, 2.0)), Tuner.contests_put_off
    race.compiler.needed = True
    assert [race.choose("first"), race.choose("second")] == [BASELINE] * 2
    assert (race.compiler.events, race.calls) == ([2, 2], {})
    assert [race.choose("first"), race.choose("second")] == ["a"] * 2
    assert race.compiler.events == [2, 2, "finish", "finish"]
    assert Tuner.contests_put_off == put_off + 2


def test_the_winner_is_stored_by_gpu_and_versions(tmp_path):
    Race(tmp_path, a=(1, 1.0)).choose()
    later = Race(tmp_path, a=(1, 9.0))
    assert later.choose() == "a"
    assert not later.calls
    assert Race(tmp_path, "A100", a=(1, 9.0)).choose() == BASELINE


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe\0\0", b"a tile of another version\n"])
def test_a_corrupt_entry_is_rebuilt(damage, tmp_path):
    Race(tmp_path, a=(1, 1.0)).choose()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage)
    assert Race(tmp_path, a=(1, 1.0)).choose() == "a"
    assert entry.read_text().startswith("a\n")


def test_an_unwritable_cache_costs_nothing_but_time(tmp_path):
    (tmp_path / "file").touch()
    assert Race(tmp_path / "file" / "cache", a=(1, 1.0)).choose() == "a"


def write_and_read(folder, name):
    store = WinnerStore(folder, "H100")
    for index in range(200):
        store.write("shared", name * 5000, {})
        store.write((name, index), name, {})
        assert store.read("shared") in {letter * 5000 for letter in "abc"}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_concurrent_processes_lose_and_tear_nothing(tmp_path):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.starmap(write_and_read, [(tmp_path, name) for name in "abc"])
    store = WinnerStore(tmp_path, "H100")
    assert all(store.read((name, index)) == name for name in "abc" for index in range(200))
    assert len(list(tmp_path.iterdir())) == 601


def test_nothing_is_tuned_during_capture(tmp_path):
    race = Race(tmp_path, a=(1, 1.0))
    race.choose("warm")
    race.capturing = True
    race.calls.clear()
    assert [race.choose("warm"), race.choose("cold")] == ["a", BASELINE]
    assert not race.calls
    race.capturing = False
    assert race.choose("cold") == "a"


def test_deterministic_mode_fixes_the_choice(tmp_path):
    race = Race(tmp_path, a=(1, 1.0))
    race.choose()
    torch.use_deterministic_algorithms(True)
    try:
        assert [race.choose(), race.choose("new")] == [BASELINE, BASELINE]
    finally:
        torch.use_deterministic_algorithms(False)


def test_operands_that_prove_nothing_postpone_the_choice(tmp_path):
    race = Race(tmp_path, cudnn=(None, 5.0), a=(1, 1.0))
    assert race.choose() == BASELINE
    race.outcomes[BASELINE] = (1, 5.0)
    assert race.choose() == "a"


def test_running_out_of_memory_falls_back_and_stores_nothing(tmp_path):
    assert Race(tmp_path, a=torch.OutOfMemoryError()).choose() == BASELINE
    assert Race(tmp_path, a=(1, 1.0)).choose() == "a"


def test_agreement_notices_one_wrong_element_a_nan_and_a_wrong_mask():
    values, mask = torch.randn(10_000), torch.zeros(1000, dtype=torch.uint8)
    expected = Result(values, mask)

    def verdict(outcome, expected=expected):
        return agrees(outcome, expected, Terms(values, values, 1), tolerance=2**-6)

    assert verdict(Result(values.bfloat16().float(), mask))
    for wrong in (values[-1] + 0.5, torch.nan):
        assert verdict(Result(torch.cat([values[:-1], torch.tensor([wrong])]), mask)) is False
    assert verdict(Result(values, mask + 1)) is False
    assert verdict(expected, Result(values * 0)) is None
    assert verdict(expected, Result(values * torch.inf)) is None


def test_a_sum_that_cancels_is_held_to_the_size_of_its_terms():
    x, dy, weight = torch.randn(64, 100), torch.ones(64), torch.randn(1, 100)

    def verdict(bias):
        outcome, expected = (PartialGrads(weight, torch.tensor([[b]])) for b in (bias, 1e-9))
        return agrees(outcome, expected, Terms(x, dy, 64), tolerance=2**-13)

    assert verdict(-3e-7)
    assert verdict(1.0) is False  # one term too many


@pytest.fixture
def tuned_backend(device, tmp_path, monkeypatch):
    """Installs "auto" with a timer under which either cuDNN or the last tile always wins."""

    def install(cudnn_wins):
        clock = iter(range(10_000) if cudnn_wins else range(0, -10_000, -1))
        store = WinnerStore(tmp_path, "test")
        tuner = Tuner(store, NoCompiler(), lambda work: next(clock), lambda: False)
        backend = tuned.TunedBackend(weight_norm, tuner)
        for module in (head, dispatch):
            monkeypatch.setattr(module, "backend_for", lambda x: backend)
        return tuner

    return install


@pytest.mark.filterwarnings("error:dudley_fast dropped")
@pytest.mark.parametrize("cudnn_wins", [True, False])
def test_an_iteration_is_right_whichever_wins(cudnn_wins, tuned_backend, device):
    tuner = tuned_backend(cudnn_wins)
    check_iteration(device)
    assert len(tuner.winners) > 20
    assert {winner == BASELINE for winner in tuner.winners.values()} == {cudnn_wins}


@pytest.mark.filterwarnings("error:dudley_fast dropped")
@pytest.mark.parametrize("name", ["bf16", "fp16", "tf32"])
def test_right_tiles_are_not_dropped_in_low_precision(name, tuned_backend, device, precision):
    precision("tf32")
    tuner, dtype = tuned_backend(cudnn_wins=False), cases.DTYPES[name]
    layer = df.WNConv2d(8, 48, 3, 2, 1, groups=2, negative_slope=0.2).to(device, dtype)
    layer(torch.randn(2, 8, 5, 5).to(device, dtype).requires_grad_()).square().sum().backward()
    assert len(tuner.winners) == 3
    assert BASELINE not in tuner.winners.values()


@pytest.mark.filterwarnings("error:dudley_fast dropped")
def test_right_tiles_are_not_dropped_where_the_last_bias_has_no_gradient(tuned_backend, device):
    tuner, critic = tuned_backend(cudnn_wins=False), cases.tiny_critic().to(device)
    real, fake = torch.randn(2, 7, 3, 8, 8, device=device)
    df.DudleyLoss(bound=None).critic(critic, real, fake).loss.backward()
    assert critic[-1].bias.grad.abs() < 1e-6
    assert tuner.winners
    assert BASELINE not in tuner.winners.values()


def test_a_miscompiled_kernel_never_reaches_the_user(tuned_backend, device, monkeypatch):
    tuned_backend(cudnn_wins=False)
    right = TritonBackend.conv

    def wrong(*args):
        result = right(*args)
        result.values[-1, -1, -1, -1] += 1
        return result

    monkeypatch.setattr(TritonBackend, "conv", wrong)
    layer, x = df.WNConv2d(3, 4, 3).to(device), torch.randn(2, 3, 5, 5, device=device)
    with pytest.warns(UserWarning, match="differs from cuDNN"):
        assert plain.error(layer(x), plain.twin(layer)(x)) < 1e-5


def test_the_rule_takes_large_tiles_only_where_they_fill_the_gpu():
    small, large = (tiles.Product(rows, 256, 2048, 1, "half") for rows in (1024, 65536))
    assert tiles.conv_tile(small)[:2] == (64, 64)
    assert tiles.conv_tile(large)[:2] == (128, 128)
    assert tiles.suitable_tiles(small) == tiles.suitable_tiles(large)

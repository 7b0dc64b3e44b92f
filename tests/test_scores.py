"""The scores of generated images, and `dudley-fast eval`."""

import collections
import json
import math
import sys
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from dudley_fast.metrics import frechet_distance, inception_scores, parzen_score
from dudley_fast.train.data import load_images
from dudley_fast.train.evaluate import evaluate
from dudley_fast.train.saved_run import SavedRun

from .support.command import cli
from .support.files import GREY, npy, write


def test_the_parzen_score_of_a_gaussian_around_one_sample():
    images = 0.5 + 0.1 * torch.randn(4000, 1, 3, 3)
    nats, width = parzen_score(torch.full((7, 1, 3, 3), 0.5), images[:2000], images[2000:])
    assert width == pytest.approx(0.1, rel=0.04)
    assert nats == pytest.approx(-9 / 2 * math.log(2 * math.pi * math.e * 0.01), abs=0.15)


def test_the_parzen_score_matches_its_formula_and_keeps_no_batch_of_samples():
    samples, validation, test = torch.rand(3, 150, 3, 4, 4)
    given = []

    def batches():
        for batch in samples.split(40):
            assert all(earlier() is None for earlier in given[:-1])
            batch = batch.clone()
            given.append(weakref.ref(batch.untyped_storage()))
            yield batch

    nats, width = parzen_score(batches(), validation, test)
    densities = torch.distributions.Normal(samples.double(), width).log_prob(test[:, None])
    truth = densities.sum((2, 3, 4)).logsumexp(1).mean() - math.log(150)
    assert nats == pytest.approx(float(truth), rel=1e-5)
    assert parzen_score(samples, validation, test) == pytest.approx((nats, width))


def test_real_digits_have_their_known_parzen_score(mnist):
    train, test = (torch.tensor(split.array) / 255 for split in load_images(mnist))
    assert parzen_score(train[:16_000], train[-1000:], test[::5]).nats == pytest.approx(261, abs=4)


@pytest.mark.parametrize("count", [4, 50])
def test_the_frechet_distance_matches_its_formula_also_at_low_rank(count):
    a, b = (
        torch.randn(count, 6).double(),
        1 + torch.randn(count + 3, 6).double() @ torch.randn(6, 6).double(),
    )
    roots = torch.linalg.eigvals(a.T.cov() @ b.T.cov()).real.clamp_min(0).sqrt().sum()
    truth = (a.mean(0) - b.mean(0)).square().sum() + a.var(0).sum() + b.var(0).sum() - 2 * roots
    assert frechet_distance(a, b) == pytest.approx(float(truth), rel=1e-6)
    assert frechet_distance(a, a) == pytest.approx(0, abs=1e-9)


def scores_of(run):
    return {
        row["score"]: row
        for row in map(json.loads, (run / "scores.jsonl").read_text().splitlines())
    }


def test_eval_prints_and_records_each_score(run, data, capsys):
    assert cli("eval", run, data) == 0
    printed, scores = capsys.readouterr().out, scores_of(run)
    for words in (
        "Parzen score",
        "Lipschitz constant",
        "Dudley distance",
        "Rademacher",
        "says nothing",
    ):
        assert words in printed
    assert (
        scores["parzen"]["value"] == json.loads((run / "summary.json").read_text())["parzen_score"]
    )
    assert (scores["parzen"]["samples"], scores["parzen"]["step"]) == (70, 2)
    assert 0 < scores["lipschitz_lower"]["value"] < scores["lipschitz_upper"]["value"]


def test_eval_says_when_the_data_is_not_the_runs_own(run, data, tmp_path, capsys):
    for images, is_other in ((GREY, False), (GREY + 1, True)):
        assert cli("eval", run, write(tmp_path / "other", {"x.npy": npy(images)})) == 0
        assert ("not the images that the run was" in capsys.readouterr().out) == is_other


def test_eval_without_data_takes_only_a_run_on_the_drawn_shapes(data, tmp_path, monkeypatch):
    digits = np.random.default_rng(0).integers(256, size=(2, 5, 1, 28, 28), dtype=np.uint8)
    monkeypatch.setattr("dudley_fast.train.data.cache.draw_shapes", lambda *_: digits[0])
    np.save("digits.npy", digits[1])
    for name, words, code in (("shapes", [], 0), ("digits", ["digits.npy"], 1)):
        assert cli("train", *words, "--out", f"runs/{name}", "--steps=1", "--set=width=1") == 0
        assert cli("eval", f"runs/{name}") == code
        assert (tmp_path / "runs" / name / "scores.jsonl").exists() == (code == 0)


def test_the_feature_models_get_the_gpus_index(run, data, monkeypatch):
    module, gpu = "dudley_fast.train.evaluate", torch.device("cuda:1")
    monkeypatch.setattr(f"{module}.SavedRun", lambda path, _: SavedRun(path, torch.device("cpu")))
    monkeypatch.setattr(f"{module}.lipschitz", lambda *_: [])
    with (
        mock.patch("dudley_fast.metrics.dinov2_distance", return_value=1.0) as dino,
        mock.patch("dudley_fast.metrics.inception_scores", return_value={}) as inception,
    ):
        evaluate(run, data, gpu, 4, "dino", "")
    assert dino.call_args.kwargs["device"] == inception.call_args.kwargs["device"] == gpu


@pytest.mark.end_to_end
def test_eval_on_local_feature_models(run, data, capsys):
    """With random weights, so that no download is needed."""
    for name in ("torch_fidelity", "transformers"):
        pytest.importorskip(name)
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(
        Dinov2Config(hidden_size=12, num_hidden_layers=1, num_attention_heads=2)
    ).save_pretrained("dino")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: {})
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_, **__: None)
        inception = FeatureExtractorInceptionV3("x", ["2048"], feature_extractor_weights_path="x")
    for weight in (p for p in inception.parameters() if p.ndim == 4):
        torch.nn.init.kaiming_normal_(weight)
    torch.save(inception.state_dict(), "inception.pth")

    models = "--dinov2", "dino", "--inception", "inception.pth"
    with mock.patch.object(
        Dinov2Model, "from_pretrained", wraps=Dinov2Model.from_pretrained
    ) as load:
        assert cli("eval", run, data, "--count", 4, *models) == 0
    assert load.call_count == 1
    scores = scores_of(run)
    for name, features in (
        ("frechet_distance", "dino"),
        ("fid", "inception.pth"),
        ("inception_score", "inception"),
    ):
        assert 0 < scores[name]["value"] < np.inf
        assert features in scores[name]["features"]
        assert (scores[name]["samples"], scores[name]["real_images"]) == (4, 4)
    assert cli("eval", run, data, "--count", 4, "--inception", run / "real.png") == 1
    assert "Inception's weights" in capsys.readouterr().err


def test_inception_runs_on_the_gpu_that_is_named(gpu, monkeypatch):
    last, used = torch.cuda.device_count() - 1, []

    def calculate_metrics(cuda, **options):
        used.append((cuda, torch.cuda.current_device()))
        return collections.defaultdict(float)

    fidelity = types.SimpleNamespace(calculate_metrics=calculate_metrics)
    monkeypatch.setitem(sys.modules, "torch_fidelity", fidelity)
    inception_scores(*torch.zeros(2, 2, 3, 4, 4, dtype=torch.uint8), device=f"cuda:{last}")
    assert used == [(True, last)]

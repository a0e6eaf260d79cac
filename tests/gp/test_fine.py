"""The fine layer: its maths against dense formulas, and what it does for a federation."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from torch_spahm import InputError, gp, run_rounds
from torch_spahm.gp._maths import fine_points as points
from torch_spahm.gp._maths import fine_scales as scales
from torch_spahm.gp._maths.fine_layer import FineLayer
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

pytestmark = pytest.mark.filterwarnings("ignore::torch_spahm.gp.PrivacyWarning")
FILES = Path(__file__).parent / "files"


def draw(count, rough, seed):
    """A trend along the first feature, and ripples along it too short for six points to hold."""
    random = torch.Generator().manual_seed(seed)
    x = torch.rand(count, 2, generator=random, dtype=torch.float64) * torch.tensor([6, 1000])
    noise = 0.1 * torch.randn(count, generator=random, dtype=torch.float64)
    return x, x[:, 0].sin() + rough * 0.5 * (25 * x[:, 0]).sin() + noise


@functools.cache
def sites(rough):
    data = [draw(240, rough, seed) for seed in range(3)]
    return [gp.fit_sparse_gp(x, y, 6, max_iterations=25) for x, y in data], data


@functools.cache
def fused(rough=True, mode="fine", **options):
    models, data = sites(rough)
    return gp.fuse_models(
        models, mode=mode, data=data, refinement_rounds=0, max_inducing=8, **options
    )


def scores(model, rough=True):
    x, y = draw(1000, rough, 99)
    predicted = model.predict(x, observation_noise=True)
    error = (predicted.mean - y).abs()
    return error.square().mean().sqrt(), (error < 1.96 * predicted.stddev).double().mean()


def random_layer(count, seed=0, device="cpu"):
    random = np.random.default_rng(seed)
    parts = (
        random.normal(size=(count, 2)) + 1e6,
        random.normal(size=count),
        random.integers(1, 5, count),
    )
    return FineLayer(*(torch.tensor(p, device=device).double() for p in (*parts, [0.5, 2.0], 0.75)))


def kernel(layer, a, b):
    return layer.share * torch.exp(-((a[:, None] - b) / layer.lengthscales).norm(dim=-1))


def test_with_few_points_the_layer_is_the_dense_gp(device):
    layer, x = random_layer(20, 0, device), random_layer(7, 1, device).atoms
    joint = kernel(layer, layer.atoms, layer.atoms) + torch.diag(0.25 / layer.rows)
    weights = torch.linalg.solve(joint, kernel(layer, layer.atoms, x)).T
    covariance = kernel(layer, x, x) - weights @ kernel(layer, layer.atoms, x)
    given = layer.condition(x)
    torch.testing.assert_close(layer.mean(given), weights @ layer.values)
    torch.testing.assert_close(given.variance, covariance.diagonal())
    torch.testing.assert_close(layer.covariance(x), covariance)


def test_with_many_points_the_covariance_is_positive_and_has_the_variances():
    layer, x = random_layer(300), random_layer(40, 1).atoms
    covariance = layer.covariance(x)
    torch.testing.assert_close(covariance.diagonal(), layer.condition(x).variance)
    assert torch.linalg.eigvalsh(covariance).min() > 0


def test_the_scores_gradient_is_its_slope():
    random = np.random.default_rng(0)
    x, residuals, probes = random.normal(size=(9, 3)), random.normal(size=9), np.arange(9)
    position = random.normal(size=4)

    def total(at):  # all eight other rows are neighbours, so this is the dense leave-one-out score
        distance = np.linalg.norm((x[:, None] - x) / np.exp(at[:3]), axis=-1)
        share = 1 / (1 + np.exp(-at[3]))
        inverse = np.linalg.inv(share * np.exp(-distance) + (1 - share) * np.eye(9))
        error, variance = inverse @ residuals / inverse.diagonal(), 1 / inverse.diagonal()
        return np.log(np.mean(residuals**2) / variance / np.mean(error**2 / variance)).sum() / 2

    found = scales.score(position, x, residuals, probes)
    assert found.gains.sum() == pytest.approx(total(position))
    slopes = [(total(position + step) - total(position - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(found.gradient, slopes, atol=1e-6)


@settings(max_examples=25)
@given(count=st.integers(5, 60), most=st.integers(1, 70), least=st.integers(1, 5))
def test_groups_keep_to_their_limits_and_lose_no_rows(count, most, least):
    layer = random_layer(count, seed=most)
    labels = points.group(layer, most, least)
    assert labels.max() < most
    assert labels.bincount().min() >= least
    merged = points.average(layer, labels)
    torch.testing.assert_close(merged.rows @ merged.values, layer.rows @ layer.values)


def test_the_layer_finds_what_the_shared_model_misses_and_knows_its_error():
    error, coverage = scores(fused())
    assert error < 0.2 < 0.3 < scores(fused(mode="exact"))[0]
    assert 0.9 < coverage < 0.995
    assert fused()._fine.lengthscales[1] > 1000  # the second feature does not matter


def test_intervals_hold_where_the_function_bends_within_a_group(tmp_path):
    fused(min_rows=8).save(tmp_path / "fused")
    model = gp.FusedGP.load(tmp_path / "fused")
    assert scores(model)[1] > 0.9
    predicted = model.predict(draw(30, True, 5)[0])
    torch.testing.assert_close(predicted.covariance_matrix.diagonal(), predicted.variance)


def test_a_lone_client_with_many_rows_can_show_a_small_gain():
    random = np.random.default_rng(0)
    x = random.uniform(0, 6, (5000, 1))
    residuals = 0.75 * np.sin(25 * x[:, 0]) + random.normal(size=5000)
    found = scales.learn(x, residuals, x.std(0))
    assert found.gain > 6 * found.gain_variance**0.5


def test_flower_gives_the_same_layer_across_a_missed_round_and_a_resume(tmp_path):
    def train(context, shared):
        j = context.node_config["partition-id"]
        is_away = (j, shared.config["server-round"]) == (1, 4)
        return None if is_away else gp.GPClient(sites(True)[0][j], *sites(True)[1][j])

    for rounds in (3, 4):
        aggregator = gp.GPAggregator("fine", refinement_rounds=0, max_inducing=8)
        strategy = SPAHMStrategy(aggregator=aggregator, checkpoint_dir=tmp_path)
        result = simulate(strategy, client_app(train), 3, num_rounds=rounds)
    assert [m["aggregated"] for m in result.train_metrics_clientapp.values()] == [0, 1]
    torch.testing.assert_close(scores(gp.FusedGP.from_arrays(result.arrays)), scores(fused()))


def test_a_predictions_covariance_has_its_variances():
    predicted = fused().predict(draw(30, True, 5)[0], observation_noise=True)
    torch.testing.assert_close(predicted.covariance_matrix.diagonal(), predicted.variance)


def test_far_from_its_points_the_layer_changes_nothing():
    x = torch.tensor([[500.0, 0]], dtype=torch.float64)
    with_layer, without = (
        fused(mode=m).predict(x, observation_noise=True) for m in ("fine", "exact")
    )
    torch.testing.assert_close(with_layer.mean, without.mean)
    torch.testing.assert_close(with_layer.variance, without.variance)


def test_a_smooth_function_gets_no_layer():
    assert fused(False).fine_points.shape == (0, 2)
    assert scores(fused(False), False) == scores(fused(False, "exact"), False)


@pytest.mark.parametrize("budget", [1, 60])
def test_the_budget_holds_and_every_row_counts_once(budget):
    model = fused(max_fine_points=budget, min_rows=1)
    assert 0.7 * budget <= len(model.fine_points) <= budget
    assert model._fine.rows.sum() == 720


def test_no_point_that_is_sent_stands_for_fewer_than_min_rows():
    class Watched(gp.GPClient):
        def reply(self, stage, shared):
            reply = super().reply(stage, shared)
            if stage == "match/fine":
                sent.append(reply["rows"].tolist())
            return reply

    (models, data), sent = sites(True), []
    clients = [Watched(model, *rows) for model, rows in zip(models, data, strict=True)]
    clients.append(Watched(models[0], *draw(4, True, 7)))
    run_rounds(gp.GPAggregator("fine", min_rows=5, refinement_rounds=0, max_inducing=8), clients)
    assert [min(rows, default=None) for rows in sent] == [5, 5, 5, None]


@pytest.mark.parametrize("mode", ["fine", "exact"])
def test_a_personal_model_has_short_scales_on_its_own_rows(mode, tmp_path):
    personal = gp.PersonalGP.fit(fused(mode=mode), *sites(True)[1][0], num_inducing=4)
    assert scores(personal)[0] < 0.2
    personal.save(tmp_path / "personal")
    assert scores(gp.PersonalGP.load(tmp_path / "personal").to("cpu")) == scores(personal)


@pytest.mark.parametrize(("mode", "version"), [("fine", "2"), ("exact", "1")])
def test_only_a_file_with_a_layer_shuts_out_older_releases(mode, version, tmp_path):
    fused(mode=mode).save(tmp_path / "model")
    with safe_open(tmp_path / "model", "pt") as file:
        assert file.metadata()["version"] == version


@pytest.mark.parametrize("kind", [gp.FusedGP, gp.PersonalGP])
def test_version_2_files_load(kind):
    name = "fused" if kind is gp.FusedGP else "personal"
    assert scores(kind.load(FILES / f"{name}-gp-v2.safetensors"))[0] < 0.2


def test_what_cannot_carry_the_layer_says_so():
    with pytest.warns(UserWarning, match="without its fine layer"):
        fused().apply_to(gp.SparseGP(torch.zeros(1, 2)))
    with pytest.warns(UserWarning, match="without its fine layer"):
        gp.fuse_models([fused(), sites(True)[0][0]])
    with pytest.raises(InputError, match="min_rows"):
        gp.GPAggregator("fine", min_rows=0)

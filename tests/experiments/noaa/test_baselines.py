import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.linear_model import LinearRegression

from torch_spahm import gp
from torch_spahm.experiments.noaa import _baselines as baselines
from torch_spahm.experiments.noaa._scores import Prediction, score, score_states
from torch_spahm.experiments.noaa._task import Rows, Split


def curve(count, seed, start=0.0):
    random = np.random.default_rng(seed)
    x = start + random.uniform(0, 3, (count, 1))
    y = np.sin(x[:, 0]) + random.normal(0, 0.1, count)
    return Rows(torch.tensor(x), torch.tensor(y), torch.tensor(y + 1))


def test_scores_agree_with_scipy():
    y, mean, sd = np.random.default_rng(0).uniform(0.1, 2, (3, 200))
    low, high = norm(mean, sd).interval(0.95)
    found = score(Prediction(torch.tensor(mean), torch.tensor(sd**2)), torch.tensor(y))
    assert found == pytest.approx(
        {
            "rmse": np.sqrt(np.mean((y - mean) ** 2)),
            "nlpd": -norm(mean, sd).logpdf(y).mean(),
            "coverage": np.mean((low < y) & (y < high)),
        }
    )


def test_each_state_is_scored_with_its_own_predictor_on_its_own_rows():
    def level(value, count):
        y = torch.full((count,), float(value))
        return Rows(y[:, None], y, y)

    def constant(value):
        return lambda rows: Prediction(torch.full_like(rows.y, value), torch.ones_like(rows.y))

    split = Split(list("abc"), [], [level(1, 2), level(2, 3), level(3, 4)], level(10, 5))
    shared = constant(0)
    scores = score_states([shared, constant(7), shared], split)
    assert [(s["rmse_self"], s["rmse_usa"]) for s in scores] == [(1, 10), (5, 3), (3, 10)]


def test_linear_agrees_with_scikit_learn_despite_a_constant_feature():
    def with_year(rows):
        return Rows(torch.column_stack([rows.x, rows.x * 0 + 2022]), rows.y, rows.previous)

    train, test = with_year(curve(50, 0)), with_year(curve(9, 1))
    expected = LinearRegression().fit(train.x.numpy(), train.y.numpy()).predict(test.x.numpy())
    assert np.allclose(baselines.linear(train)(test).mean, expected)


@torch.no_grad()
def test_the_committee_is_the_usual_formula_when_its_experts_share_a_prior():
    experts = [gp.fit_sparse_gp(r.x, r.y, 5) for r in (curve(40, 0), curve(40, 1, start=2))]
    for expert in experts:
        expert.mean_module.constant = 0.0
        expert.covar_module.outputscale = 2.0
        expert.likelihood.noise = 0.25
    test = curve(20, 2, start=1)
    means = np.array([expert(test.x).mean.numpy() for expert in experts])
    variances = np.array([expert(test.x).variance.numpy() for expert in experts])
    beta = 0.5 * (np.log(2) - np.log(variances))
    variance = 1 / ((beta / variances).sum(0) + (1 - beta.sum(0)) / 2)
    found = baselines.robust_committee(experts)(test)
    assert np.allclose(found.mean, variance * (beta * means / variances).sum(0), atol=1e-5)
    assert np.allclose(found.variance, variance + 0.25, atol=1e-5)


def test_neighbours_add_the_change_at_the_five_nearest_stations_of_the_same_day():
    def rows(days, longitudes, changes):
        x = [[day, 1, 2022, 40, east, 0] for day, east in zip(days, longitudes, strict=True)]
        previous = torch.full((len(x),), 50.0, dtype=torch.float64)
        return Rows(torch.tensor(x).double(), previous + torch.tensor(changes), previous)

    train = rows([1] * 6 + [2], [-90, -91, -92, -93, -94, -120, -90], [1, 2, 3, 4, 5, 99, -7])
    predicted = baselines.neighbours(train)(rows([1, 2, 3], [-90.1] * 3, [0] * 3))
    assert predicted.mean.tolist() == [53, 43, 50]

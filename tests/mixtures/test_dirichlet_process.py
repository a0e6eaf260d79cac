import math
import pickle

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_t
from sklearn.datasets import load_iris, make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from tests.mixtures.blobs import blob_of, draw
from torch_spahm import families
from torch_spahm.errors import ConvergenceWarning, InputError
from torch_spahm.mixtures import DirichletProcessMixture, fuse_models

PRIOR = families.NormalInverseWishart(mean=0, mean_precision=0.1, degrees_of_freedom=5, scale=2)


def four_gaussians():
    rng, blobs = np.random.default_rng(0), np.arange(200) % 4
    centres = np.array([[0, 0], [5, 0], [0, 5], [5, 5]])
    shapes = np.array(
        [np.eye(2), [[1.2, 0.5], [0, 0.6]], [[0.6, 0], [0, 1.3]], [[1, -0.6], [0, 0.7]]]
    )
    return centres[blobs] + np.einsum("nd,nde->ne", rng.normal(size=(200, 2)), shapes[blobs]), blobs


def student(rows):
    """The textbook predictive distribution under PRIOR, after these rows."""
    precision, freedom = 0.1 + len(rows), 5 + len(rows) - 1
    mean = rows.sum(0) / precision
    scale = 2 * np.eye(2) + rows.T @ rows - precision * np.outer(mean, mean)
    return multivariate_t(mean, scale * (precision + 1) / (precision * freedom), freedom)


def log_joint(x, labels, alpha):
    """Seat the rows one by one in the Chinese restaurant."""
    total = 0.0
    for i, row in enumerate(x):
        company = x[:i][labels[:i] == labels[i]]
        total += math.log((len(company) or alpha) / (i + alpha)) + student(company).logpdf(row)
    return total


def partitions(count):
    found = [[0]]
    for _ in range(count - 1):
        found = [[*labels, last] for labels in found for last in range(max(labels) + 2)]
    return np.array(found)


@parametrize_with_checks([DirichletProcessMixture()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("starts", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_every_start_ends_at_the_same_partition(starts):
    x, blobs = four_gaussians()
    models = [
        DirichletProcessMixture(n_init_clusters=(20, 1, 60)[seed % 3], random_state=seed).fit(x)
        for seed in range(starts)
    ]
    assert len({tuple(model.labels_) for model in models}) == 1
    assert models[0].n_components_ == 4
    assert adjusted_rand_score(blobs, models[0].labels_) > 0.9


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_the_best_of_all_partitions(seed):
    x = 3 * np.random.default_rng(seed).normal(size=(6, 2))
    model = DirichletProcessMixture(PRIOR, concentration=0.7).fit(x)
    assert model.log_joint_ == pytest.approx(log_joint(x, model.labels_, 0.7))
    assert model.log_joint_ == pytest.approx(max(log_joint(x, z, 0.7) for z in partitions(6)))


def test_predictions_are_the_posterior_predictive():
    x, _ = four_gaussians()
    model, new = DirichletProcessMixture(PRIOR, concentration=2).fit(x), x[:9] * 1.5
    groups = [x[model.labels_ == k] for k in range(model.n_components_)]
    joint = np.array([len(rows) * student(rows).pdf(new) for rows in groups]).T
    density = (joint.sum(1) + 2 * student(x[:0]).pdf(new)) / 202
    np.testing.assert_allclose(model.score_samples(new), np.log(density))
    np.testing.assert_allclose(model.predict_proba(new), joint / joint.sum(1, keepdims=True))
    np.testing.assert_allclose(model.means_, [rows.mean(0) for rows in groups])
    assert (pickle.loads(pickle.dumps(model)).predict(x) == model.labels_).all()


@pytest.mark.parametrize(
    ("rows", "width", "count", "sd"), [(400, 5, 1, 1), (200, 3, 5, 1e-3), (200, 20, 5, 1)]
)
def test_it_counts_the_blobs_and_measures_them(rows, width, count, sd):
    x, blobs = make_blobs(rows, width, centers=count, cluster_std=sd, random_state=0)
    model = DirichletProcessMixture().fit(x)
    assert adjusted_rand_score(blobs, model.labels_) == 1
    assert model.covariances_.diagonal(0, 1, 2).mean() == pytest.approx(sd**2, rel=0.2)


def test_a_grid_of_blobs_and_a_rare_one_are_found_from_a_single_cluster():
    rng = np.random.default_rng(0)
    blobs = np.append(rng.integers(9, size=3000), [30] * 8)
    x = rng.normal(9 * np.stack([blobs // 3, blobs % 3], axis=1))
    assert (
        adjusted_rand_score(blobs, DirichletProcessMixture(n_init_clusters=1).fit_predict(x)) == 1
    )


def test_it_finds_the_three_irises():
    x, species = load_iris(return_X_y=True)
    assert adjusted_rand_score(species, DirichletProcessMixture().fit_predict(x)) > 0.85


def test_units_and_constant_columns_change_nothing():
    x, _ = four_gaussians()
    changed = torch.tensor(np.column_stack([x * [1e-6, 1e4] + [1, 1e9], np.full(200, 3.0)]))
    plain, model = DirichletProcessMixture().fit(x), DirichletProcessMixture().fit(changed)
    assert (plain.labels_ == model.labels_).all()
    assert (model.predict(changed) == plain.predict(x)).all()
    assert fuse_models([model, model], data=[changed] * 2).counts.tolist() == [2] * 4


@pytest.mark.parametrize("x", [np.ones((1, 2)), np.ones((30, 2))])
def test_one_distinct_row_is_one_cluster(x):
    model = DirichletProcessMixture().fit(x)
    assert model.n_components_ == 1
    assert np.isfinite(model.score(x))


@pytest.mark.parametrize("name", ["GammaPoisson", "DirichletMultinomial", "Gaussian"])
def test_other_families(name):
    rng, blobs = np.random.default_rng(0), np.arange(120) % 3
    means = 4 + 40 * np.eye(3).repeat(2, axis=1)[blobs]
    x = rng.normal(means) if name == "Gaussian" else rng.poisson(means)
    model = DirichletProcessMixture(getattr(families, name)()).fit(x)
    assert adjusted_rand_score(blobs, model.predict(x)) > 0.9
    with pytest.raises(InputError, match="default family"):
        fuse_models([model])


def test_nobody_has_to_know_k():
    rows, _ = draw()
    models = [DirichletProcessMixture().fit(x) for x in rows]
    assert sorted(blob_of(fuse_models(models).model.means_)) == [0, 1, 2, 3, 4]


def test_stopping_early_warns_and_global_random_state_is_left_alone():
    before = pickle.dumps(np.random.get_state()), torch.get_rng_state()  # noqa: NPY002
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        model = DirichletProcessMixture(n_init_clusters=1, max_iter=1).fit(four_gaussians()[0])
    assert not model.converged_
    assert before[0] == pickle.dumps(np.random.get_state())  # noqa: NPY002
    assert torch.equal(before[1], torch.get_rng_state())


@pytest.mark.parametrize(
    ("settings", "x", "message"),
    [
        ({"concentration": 0}, [[1]], "concentration: expected a positive number"),
        ({"n_init_clusters": 0}, [[1]], "n_init_clusters: expected an integer"),
        ({"max_iter": 1.5}, [[1]], "max_iter: expected an integer"),
        ({"family": "gaussian"}, [[1]], "a Family instance"),
        ({"family": families.GammaPoisson()}, [[1], [-1]], "row 1: GammaPoisson expected"),
        ({}, [[1e200], [0]], "Expected numbers within"),
        ({}, np.eye(1000), "over the limit"),
    ],
)
def test_bad_input(settings, x, message):
    with pytest.raises((InputError, TypeError), match=message):
        DirichletProcessMixture(**settings).fit(x)

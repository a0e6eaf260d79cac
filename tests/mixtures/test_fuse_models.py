import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

from tests.mixtures.blobs import HOLDINGS, blob_of, draw
from torch_spahm import Gaussian
from torch_spahm.errors import InputError
from torch_spahm.mixtures import DirichletProcessMixture, FusedMixture, fuse_models

ROWS, BLOBS = draw()
X, Y = np.concatenate(ROWS), np.concatenate(BLOBS)
COVARIANCE_TYPES = ["spherical", "diag", "tied", "full"]


def fit(kind, x, count):
    if kind == "kmeans":
        return KMeans(count, n_init=3, random_state=0).fit(x)
    if kind == "minibatch":
        return MiniBatchKMeans(count, n_init=3, random_state=0).fit(x)
    return GaussianMixture(count, covariance_type=kind, random_state=0).fit(x)


def fit_all(kinds, rows=ROWS):
    kinds = [kinds] * len(rows) if isinstance(kinds, str) else kinds
    return [fit(k, x, len(held)) for k, x, held in zip(kinds, rows, HOLDINGS, strict=True)]


def means_of(model):
    return model.cluster_centers_ if hasattr(model, "cluster_centers_") else model.means_


@pytest.mark.parametrize("kind", ["kmeans", *COVARIANCE_TYPES])
def test_one_round_gives_the_moments_of_the_pooled_rows(kind, device):
    models = fit_all(kind)
    fused = fuse_models(models, data=ROWS, device=device)
    blobs = blob_of(means_of(fused.model))
    assert sorted(blobs) == [0, 1, 2, 3, 4]
    assert fused.counts.tolist() == [sum(blob in held for held in HOLDINGS) for blob in blobs]
    for model, assignment in zip(models, fused.assignments, strict=True):
        assert blobs[assignment].tolist() == blob_of(means_of(model)).tolist()

    weights = np.bincount(Y)[blobs] / len(Y)
    full = np.array([np.cov(X[blob == Y].T, bias=True) for blob in blobs])
    expected = {
        "full": full,
        "tied": np.tensordot(weights, full, 1),
        "diag": full.diagonal(0, 1, 2),
    }
    expected = expected.get(kind, expected["diag"].mean(1))
    np.testing.assert_allclose(fused.model.weights_, weights, atol=1e-6)
    np.testing.assert_allclose(means_of(fused.model), [X[b == Y].mean(0) for b in blobs], atol=1e-5)
    np.testing.assert_allclose(fused.model.covariances_, expected, atol=1e-4)
    assert (blobs[fused.model.predict(X)] == Y).all()


def test_kmeans_needs_no_rows_to_weigh_its_clusters():
    model = fuse_models(fit_all("kmeans")).model
    blobs = blob_of(model.cluster_centers_)
    np.testing.assert_allclose(model.cluster_centers_, [X[b == Y].mean(0) for b in blobs])
    assert model.weights_ @ model.covariances_ * X.size == pytest.approx(-model.score(X))
    assert model.transform(X).shape == (len(X), 5)


def test_the_fused_mixture_is_a_working_estimator():
    model = pickle.loads(pickle.dumps(fuse_models(fit_all("full")).model))
    parts = zip(model.weights_, model.means_, model.covariances_, strict=True)
    density = logsumexp([np.log(w) + multivariate_normal(m, c).logpdf(X) for w, m, c in parts], 0)
    np.testing.assert_allclose(model.score_samples(X), density)
    assert model.bic(X) < GaussianMixture(3, random_state=0).fit(X).bic(X)
    assert model.set_params(random_state=0).sample(7)[0].shape == (7, 3)
    assert (clone(model).fit(X).predict(X) == model.predict(X)).all()


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (["kmeans", "minibatch", "kmeans", "kmeans"], "kmeans"),
        (["kmeans", "spherical", "kmeans", "kmeans"], "spherical"),
        (["kmeans", "spherical", "diag", "diag"], "diag"),
        (["tied", "diag", "tied", "tied"], "full"),
        (["full", "kmeans", "tied", "spherical"], "full"),
    ],
)
def test_kinds_may_be_mixed(kinds, expected):
    model = fuse_models(fit_all(kinds)).model
    assert getattr(model, "covariance_type", "kmeans") == expected
    assert adjusted_rand_score(Y, model.predict(X)) == 1


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_a_bayesian_mixtures_unused_components_are_dropped(kind):
    options = {"n_components": 7, "covariance_type": kind, "max_iter": 1000, "random_state": 0}
    models = [BayesianGaussianMixture(**options, mean_precision_prior=0.01).fit(x) for x in ROWS]
    fused = fuse_models(models)
    assert any((assignment == -1).any() for assignment in fused.assignments)
    for model, x, assignment in zip(models, ROWS, fused.assignments, strict=True):
        assert (assignment[model.predict_proba(x).sum(0) > 1] >= 0).all()
        assert (assignment[model.predict_proba(x).sum(0) < 0.1] == -1).all()
    mass = np.bincount(blob_of(fused.model.means_), fused.model.weights_)
    np.testing.assert_allclose(mass, np.bincount(Y) / len(Y), atol=0.01)


def test_num_rows_weighs_the_clients():
    models = [fit("full", x, 1) for x in draw([(0,), (1,)])[0]]
    for num_rows, expected in [
        (None, [0.5, 0.5]),
        ([30, 10], [0.75, 0.25]),
        ([9, None], [0.5] * 2),
    ]:
        fused = fuse_models(models, num_rows=num_rows)
        np.testing.assert_allclose(
            fused.model.weights_[np.concatenate(fused.assignments)], expected
        )


@pytest.mark.parametrize("seed", range(3))
def test_two_clients_find_the_one_cluster_that_they_share(seed):
    rows, _ = draw([(0, 1), (1, 2)], seed=seed)
    assert fuse_models([fit("kmeans", x, 2) for x in rows]).counts.tolist() == [2, 1, 1]


def test_a_given_family_is_used():
    fused = fuse_models(fit_all("kmeans"), family=Gaussian(noise_variance=1e-9))
    assert fused.counts.tolist() == [1] * sum(map(len, HOLDINGS))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["kmeans", *COVARIANCE_TYPES])
def test_refinement_is_em_on_the_pooled_rows(kind, device):
    rows, _ = draw(scale=3.5)
    models = fit_all(kind, rows)
    start = fuse_models(models, data=rows).model
    fused = fuse_models(models, data=rows, refinement_rounds=3, tol=0, device=device)
    pooled = clone(start).set_params(max_iter=3, tol=0).fit(np.concatenate(rows))
    assert not np.allclose(means_of(start), means_of(pooled))
    np.testing.assert_allclose(means_of(fused.model), means_of(pooled), atol=1e-8)
    if kind != "kmeans":
        np.testing.assert_allclose(fused.model.weights_, pooled.weights_)
        np.testing.assert_allclose(fused.model.covariances_, pooled.covariances_)
        assert fused.scores[0] == pytest.approx(start.score(np.concatenate(rows)))
    assert (np.diff(fused.scores) > 0).all()


def test_refinement_stops_once_it_gains_nothing():
    assert len(fuse_models(fit_all("full"), data=ROWS, refinement_rounds=50).scores) == 2


@pytest.mark.parametrize("kind", ["kmeans", "tied", "full"])
def test_a_component_without_rows_keeps_its_place(kind):
    rows, _ = draw([(0, 1), (1, 4)])
    models = [fit(kind, x, 2) for x in rows]
    model = fuse_models(models, data=[rows[0], rows[1][:0]], refinement_rounds=2).model
    blobs = blob_of(means_of(model))
    assert sorted(blobs) == [0, 1, 4]
    assert model.weights_[blobs == 4] < 1e-9


def test_rows_far_from_the_origin_lose_no_digits():
    near, far = (
        fuse_models(fit_all("full", rows), data=rows, refinement_rounds=1).model
        for rows in (ROWS, [x + 1e7 for x in ROWS])
    )
    np.testing.assert_allclose(far.covariances_, near.covariances_, atol=1e-6)


def test_clusters_of_one_repeated_row_and_constant_columns():
    x = np.array([[0.0, 7], [5, 7], [9, 7]]).repeat(4, axis=0)
    assert fuse_models([fit("kmeans", x, 3)] * 3).counts.tolist() == [3, 3, 3]
    model = fuse_models([fit("kmeans", x[:8], 2), fit("full", x[4:], 2)]).model
    assert np.isfinite(model.score(x))


@pytest.mark.parametrize("kind", ["kmeans", "full"])
def test_float32_models_give_a_model_for_float32_rows(kind):
    rows = [x.astype(np.float32) for x in ROWS]
    model = fuse_models(fit_all(kind, rows), data=rows, refinement_rounds=1).model
    assert adjusted_rand_score(Y, model.predict(X.astype(np.float32))) == 1


@pytest.mark.parametrize("kind", ["kmeans", "full"])
def test_fused_models_can_be_fused_again(kind):
    models = fit_all(kind)
    halves = [fuse_models(models[i : i + 2], data=ROWS[i : i + 2]).model for i in (0, 2)]
    sizes = [sum(map(len, ROWS[i : i + 2])) for i in (0, 2)]
    means = means_of(fuse_models(halves, num_rows=sizes).model)
    np.testing.assert_allclose(means, [X[b == Y].mean(0) for b in blob_of(means)], atol=1e-5)
    assert len(means) == 5


def test_the_clients_order_does_not_matter_and_their_models_are_not_changed():
    models = fit_all("full")
    before = copy.deepcopy(models)
    forward, backward = fuse_models(models), fuse_models(models[::-1])
    np.testing.assert_allclose(forward.model.means_, backward.model.means_)
    assert pickle.dumps([m.covariances_ for m in models]) == pickle.dumps(
        [m.covariances_ for m in before]
    )


@pytest.mark.filterwarnings("error")
def test_feature_names_are_kept_and_must_agree():
    frames = [pd.DataFrame(x, columns=["a", "b", "ç"]) for x in ROWS]
    models = fit_all("kmeans", frames)
    model = fuse_models(models, data=frames, refinement_rounds=1).model
    assert adjusted_rand_score(BLOBS[0], model.predict(frames[0])) == 1
    swapped = frames[1][["b", "a", "ç"]]
    with pytest.raises(InputError, match=r"Client 1: expected the columns \['a', 'b'"):
        fuse_models([models[0], fit("kmeans", swapped, 3)])
    aligned = fuse_models(models, data=[frames[0], swapped, *frames[2:]], refinement_rounds=1)
    np.testing.assert_allclose(aligned.model.cluster_centers_, model.cluster_centers_)


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (KMeans(2), {}, "Client 1: Expected a fitted KMeans"),
        (ROWS[0], {}, "Client 1: Expected a fitted model among"),
        (fit("full", X[:, :2], 2), {}, "Client 1: expected atoms of width 3.*got 2"),
        (None, {"refinement_rounds": 1}, "Client 0: Refinement needs the client's rows"),
        (None, {"refinement_rounds": -1}, "refinement_rounds: expected an integer"),
        (None, {"tol": float("nan")}, "tol: expected"),
        (None, {"data": [X]}, "data: expected one for each of 2 models"),
        (None, {"data": [X, X[:, :2]]}, "Client 1: x: expected the model's 3 features, got 2"),
        (None, {"data": [X, X * np.nan]}, "Client 1: x: .*NaN"),
        (None, {"data": [X[:0]] * 2, "refinement_rounds": 1}, "no client has any"),
        (None, {"num_rows": [5, 0]}, "Client 1: num_rows: expected an integer"),
        (None, {"num_rows": 5}, "num_rows: expected a list"),
    ],
)
def test_bad_input_names_the_client_and_the_cause(second, options, message):
    first = fit("kmeans", ROWS[0], 2)
    with pytest.raises(InputError, match=message):
        fuse_models([first, first if second is None else second], **options)


def test_a_list_of_models_is_needed():
    with pytest.raises(InputError, match="at least one"):
        fuse_models([])
    with pytest.raises(InputError, match="a list of models"):
        fuse_models(fit("kmeans", X, 2))


@pytest.mark.parametrize("rounds", [0, 2])
def test_dirichlet_processes_fuse_in_small_units(rounds):
    rows = [1e-5 * x for x in ROWS]
    models = [DirichletProcessMixture().fit(x) for x in rows]
    fused = fuse_models(models, data=rows, refinement_rounds=rounds)
    assert adjusted_rand_score(Y, fused.model.predict(1e-5 * X)) == 1


@pytest.mark.parametrize("first_step", ["fit", "partial_fit"])
def test_a_streamed_model_keeps_clusters_that_its_last_batch_lacks(first_step):
    model = getattr(MiniBatchKMeans(2, n_init=3, random_state=0), first_step)(ROWS[0])
    fused = fuse_models([model.partial_fit(ROWS[0][:5])])
    shares = np.bincount(BLOBS[0]) / len(BLOBS[0])
    assert sorted(fused.assignments[0]) == [0, 1]
    expected = shares[blob_of(fused.model.cluster_centers_)]
    np.testing.assert_allclose(fused.model.weights_, expected, atol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda models: fuse_models(None), "a list of models"),
        (lambda models: fuse_models(models, tol=None), "tol: expected"),
        (lambda models: fuse_models(models, device="gpu"), "got 'gpu'"),
        (lambda models: FusedMixture.from_arrays({}), "Did any round succeed"),
    ],
)
def test_ordinary_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call([fit("kmeans", ROWS[0], 2)])


def test_rows_correct_the_spread_of_a_weighted_kmeans():
    models = [fit("kmeans", x, len(held)) for x, held in zip(ROWS, HOLDINGS, strict=True)]
    expected = fuse_models(models, data=ROWS).model.covariances_
    models[0].fit(ROWS[0], sample_weight=np.full(len(ROWS[0]), 1000.0))
    found = fuse_models(models, data=ROWS).model.covariances_
    np.testing.assert_allclose(np.sort(found), np.sort(expected))


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_sample_weights_do_not_spoil_the_match_and_refinement_keeps_them(size):
    weights = [size * np.random.default_rng(0).uniform(0.1, 3, len(x)) for x in ROWS]
    models = [
        KMeans(len(held), n_init=3, random_state=0).fit(x, sample_weight=w)
        for x, w, held in zip(ROWS, weights, HOLDINGS, strict=True)
    ]
    assert sorted(fuse_models(models).counts) == [2, 2, 2, 2, 3]
    with pytest.raises(InputError, match="fitted with sample weights"):
        fuse_models(models, data=ROWS, refinement_rounds=2)
    fused = fuse_models(models, data=ROWS, sample_weights=weights, refinement_rounds=2).model
    pooled = KMeans(5, init=fused.cluster_centers_).fit(X, sample_weight=np.concatenate(weights))
    np.testing.assert_allclose(fused.cluster_centers_, pooled.cluster_centers_, atol=1e-9)
    with pytest.raises(InputError, match="Client 0: sample_weight"):
        fuse_models(models, data=ROWS, sample_weights=[-w for w in weights])

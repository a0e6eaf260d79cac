from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from tests.hmm.chains import CORNERS, rotations, simulate
from torch_spahm.hmm._emissions import EmissionPrior
from torch_spahm.hmm._inference import Fit
from torch_spahm.hmm._moments import with_ones
from torch_spahm.hmm._transitions import TransitionPrior
from torch_spahm.hmm._windows import Windows

PRIOR = EmissionPrior(width=2, mean_weight=0.3, noise_weight=0.7)


def textbook_posterior(prior, rows):
    inputs, frames = rows[:, : -prior.width], rows[:, -prior.width :]
    precision = prior.mean_weight * np.eye(inputs.shape[1]) + inputs.T @ inputs
    weights = np.linalg.solve(precision, inputs.T @ frames)
    scale = prior.noise_weight * np.eye(prior.width) + frames.T @ (frames - inputs @ weights)
    return weights, np.linalg.inv(precision), scale, prior.width + 2 + len(rows)


def chained_student_t(prior, rows):
    total = 0.0
    for seen, row in enumerate(rows):
        weights, spread, scale, freedom = textbook_posterior(prior, rows[:seen])
        u, freedom = row[: -prior.width], freedom - prior.width + 1
        shape = scale * (1 + u @ spread @ u) / freedom
        total += stats.multivariate_t(u @ weights, shape, df=freedom).logpdf(row[-prior.width :])
    return total


def polya_urn(prior, path):
    size = len(prior.popularity)
    counts, total = np.zeros((size + 1, size)), 0.0
    for origin, state in zip([size, *path], path, strict=False):
        own = prior.concentration * prior.popularity[state] + prior.stickiness * (origin == state)
        everything = prior.concentration + prior.stickiness * (origin < size)
        total += np.log((own + counts[origin, state]) / (everything + counts[origin].sum()))
        counts[origin, state] += 1
    return total


def random_guess(sequences, lags, num_states, seed, stickiness=3.0):
    data = Windows(sequences, lags)
    states = np.random.default_rng(seed).dirichlet(np.full(num_states, 0.2), len(data))
    transitions = TransitionPrior(2.0, stickiness, 4.0, np.empty(0))
    return Fit.guess(data, states, EmissionPrior(data.width), transitions)


@pytest.mark.parametrize("window", [2, 4])
@pytest.mark.parametrize("count", [0, 1, 9])
def test_the_evidence_is_a_product_of_student_t_predictions(window, count):
    rows = with_ones(np.random.default_rng(0).normal(1, 2, (count, window)))
    assert PRIOR.log_evidence(rows.T @ rows) == pytest.approx(chained_student_t(PRIOR, rows))


def test_the_expected_log_density_agrees_with_sampled_parameters():
    rng, draws = np.random.default_rng(0), 20_000
    rows = with_ones(rng.normal(size=(9, 4)))
    weights, spread, scale, freedom = textbook_posterior(PRIOR, rows[1:])
    noise = stats.invwishart(freedom, scale).rvs(draws, random_state=rng)
    roots = np.linalg.cholesky(noise)
    sampled = weights + np.linalg.cholesky(spread) @ rng.normal(size=(draws, 3, 2)) @ roots.mT
    residuals = np.linalg.solve(roots, (rows[0, 3:] - rows[0, :3] @ sampled)[..., None])
    logs = -((residuals**2).sum((1, 2)) + np.linalg.slogdet(2 * np.pi * noise)[1]) / 2

    (form,) = PRIOR.expected_log_density((rows[1:].T @ rows[1:])[None])
    assert -rows[0] @ form @ rows[0] / 2 == pytest.approx(logs.mean(), abs=4 * stats.sem(logs))


def test_the_estimate_is_the_posterior_mean():
    rows = with_ones(np.random.default_rng(0).normal(1, 2, (9, 4)))
    weights, _, scale, freedom = textbook_posterior(PRIOR, rows)
    _, (mean,), (covariance,) = PRIOR.estimate((rows.T @ rows)[None])
    slopes = np.linalg.solve(covariance[:2, :2], covariance[:2, 2:])
    np.testing.assert_allclose(np.vstack([mean[2:] - mean[:2] @ slopes, slopes]), weights)
    noise = covariance[2:, 2:] - covariance[2:, :2] @ slopes
    np.testing.assert_allclose(noise, scale / (freedom - 3))


@pytest.mark.parametrize(("lags", "num_states"), [(0, 1), (1, 1), (0, 2), (1, 2)])
def test_the_bound_is_below_the_enumerated_evidence_and_close_to_it(lags, num_states):
    frames = np.array([[0.1], [-0.2], [0.3], [9.0], [9.4], [8.8]])
    fit = random_guess([frames], lags, num_states, seed=0)
    for _ in range(30):
        fit = fit.step()
    joints = []
    for path in product(range(num_states), repeat=len(fit.data)):
        groups = (fit.data.rows[np.equal(path, state)] for state in range(num_states))
        emitted = sum(chained_student_t(fit.emissions, rows) for rows in groups)
        joints.append(polya_urn(fit.transitions, path) + emitted)
    constant = fit.data.log_jacobian + fit.transitions.log_prior()
    # With one path the bound is exact. With more, it is worth at least the path that it favours.
    favoured = np.ravel_multi_index(fit.states.argmax(1), [num_states] * len(fit.data))
    assert joints[favoured] - 1e-4 < fit.bound - constant < logsumexp(joints) + 1e-4


@pytest.mark.parametrize("lags", [0, 1])
@pytest.mark.parametrize("stickiness", [0.0, 50.0])
@pytest.mark.parametrize("seed", range(3))
def test_the_bound_never_falls(lags, stickiness, seed):
    made = simulate(CORNERS[:3] / 4, rotations(0.3, -1, 2) / 2, lengths=(40, 1, 25), seed=seed)
    fit, bounds = random_guess(made.sequences, lags, 6, seed, stickiness), []
    for _ in range(40):
        fit = fit.step()
        bounds.append(fit.bound)
    assert np.diff(bounds).min() > -1e-8
    assert bounds[-1] > bounds[0] + 1

"""Noise as real clients have it: uneven, heavy-tailed, correlated, repeated or in other units."""

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.stats import gamma, multivariate_normal

from benchmarks.problems import Problem, class_means, simulated
from tests.oracles import buffet_log_prior
from torch_spahm import Fusion, Gaussian, InputError, UnmatchedWarning, fuse
from torch_spahm.families import Product

WIDTH = 30


def problem_with(noise, clients=16, seed=0):
    """Draw well-separated atoms, with ``noise(rng, client)``, (15, WIDTH), on each client's."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(30, WIDTH))
    truth = [rng.permutation(30)[:15] for _ in range(clients)]
    return Problem([centres[held] + noise(rng, j) for j, held in enumerate(truth)], truth)


def white(rng, client=None):
    return 0.1 * rng.normal(size=(15, WIDTH))


DIRECTIONS = np.random.default_rng(1).normal(size=(3, WIDTH))
NOISES = {
    "a few noisy clients": lambda rng, j: white(rng) * (3 if j < 4 else 0.5),
    "a few precise clients": lambda rng, j: white(rng) * (0.03 if j < 4 else 3),
    "student": lambda rng, j: white(rng) / np.sqrt(rng.chisquare(4, (15, 1)) / 4),
    "one direction": lambda rng, j: rng.normal(0, 0.4, (15, 1)) * DIRECTIONS[0] + white(rng) / 5,
    "three directions": lambda rng, j: rng.normal(0, 0.3, (15, 3)) @ DIRECTIONS + white(rng) / 5,
    "random walk": lambda rng, j: white(rng).cumsum(1) / 2,
}


@pytest.mark.parametrize("name", NOISES)
def test_well_separated_atoms_are_matched(name, device):
    problem = problem_with(NOISES[name])
    found = fuse(problem.local_atoms, device=device).assignments
    assert problem.score([own.cpu() for own in found]) > 0.98


@pytest.mark.parametrize(
    "family", [Gaussian(isotropic=True), Product([(Gaussian(), 15), (Gaussian(), 15)])]
)
def test_other_gaussians_have_tails_too(family):
    problem = problem_with(NOISES["student"])
    assert problem.score(fuse(problem.local_atoms, family=family).assignments) > 0.98


def test_only_what_is_there_is_learned():
    def learned(noise):
        family = fuse(problem_with(noise).local_atoms).family
        rank = 0 if family.noise_loadings is None else family.noise_loadings.shape[1]
        return family.degrees_of_freedom.item(), family.client_degrees_of_freedom.item(), rank

    assert learned(white) == (np.inf, np.inf, 0)
    freedom, client_freedom, rank = learned(NOISES["student"])
    assert (freedom, rank) == (4, 0)
    assert client_freedom >= 16
    assert learned(NOISES["a few noisy clients"])[1] <= 4
    assert learned(NOISES["one direction"])[2] == 1


def test_precise_clients_count_for_more():
    problem = problem_with(NOISES["a few precise clients"])
    fusion = fuse(problem.local_atoms)
    assert (fusion.atoms[fusion.assignments[0]].numpy() - problem.local_atoms[0]).std() < 0.02


def test_a_given_noise_is_a_plain_gaussians():
    local_atoms = problem_with(NOISES["a few noisy clients"]).local_atoms
    with pytest.warns(UnmatchedWarning, match="Clients 0, 1, 2, 3 share no atom"):
        family = fuse(local_atoms, family=Gaussian(noise_variance=0.05**2)).family
    assert family.noise_variance.eq(0.05**2).all()
    assert family.degrees_of_freedom == family.client_degrees_of_freedom == np.inf


def test_the_correlated_log_joint_and_estimate_equal_a_dense_gaussians(tmp_path):
    rng = np.random.default_rng(0)
    loadings = rng.uniform(-0.65, 0.65, (2, 3, 2))
    variances = np.array([[40.0, 50, 60], [0.5, 1, 2]])
    prior, noise = (
        np.sqrt(np.outer(own, own)) * (each @ each.T + np.diag(1 - (each**2).sum(1)))
        for own, each in zip(variances, loadings, strict=True)
    )
    family = Gaussian(
        mean=1,
        prior_variance=variances[0],
        noise_variance=variances[1],
        prior_loadings=loadings[0],
        noise_loadings=loadings[1],
    )
    local_atoms = simulated(5, 6, 3, 1).local_atoms
    fusion = fuse(local_atoms, family=family)
    atoms, labels = np.concatenate(local_atoms), torch.cat(fusion.assignments).numpy()
    total = buffet_log_prior(fusion.assignments, fusion.prior.concentration, fusion.prior.mass)
    for label, size in enumerate(fusion.counts.tolist()):
        block = atoms[labels == label]
        covariance = np.kron(np.ones((size, size)), prior) + np.kron(np.eye(size), noise)
        term = multivariate_normal(cov=covariance).logpdf(block.ravel() - 1)
        assert family.log_marginal(family.statistics(torch.tensor(block)).sum(0)) == pytest.approx(
            term
        )
        estimate = 1 + np.tile(prior, size) @ np.linalg.solve(covariance, block.ravel() - 1)
        assert fusion.atoms[label].numpy() == pytest.approx(estimate)
        total += term
    assert fusion.log_joint == pytest.approx(total)
    fusion.save(tmp_path / "fusion")
    assert Fusion.load(tmp_path / "fusion").match(local_atoms[0]).equal(fusion.assignments[0])


@pytest.mark.parametrize("name", ["degrees_of_freedom", "client_degrees_of_freedom"])
def test_the_log_joint_is_a_close_lower_bound_under_heavy_tails(name):
    """The first copy has so much weight that only the second one's precision matters."""
    values = np.array([1.5, -2.0, 2.5, 0.5])
    family = Gaussian(mean=0, prior_variance=1e6, noise_variance=1, weighted=True, **{name: 50})
    fusion = fuse([[[0, 0, 0, 0, 1e6]], [[*values, 1]]], family=family)

    def density(precision):
        fit = multivariate_normal(cov=np.eye(4) / precision).pdf(values)
        return fit * gamma(25, scale=1 / 25).pdf(precision)

    exact = np.log(quad(density, 0, 5)[0]) + multivariate_normal(cov=1e6 * np.eye(4)).logpdf(0)
    exact += buffet_log_prior(fusion.assignments, fusion.prior.concentration, fusion.prior.mass)
    assert fusion.counts.tolist() == [2]
    assert exact - 0.1 < fusion.log_joint < exact


@pytest.mark.parametrize(
    ("times", "jitter", "rows"), [(2, 0, 15), (3, 0, 15), (2, 1e-3, 15), (2, 0, 9)]
)
def test_clients_that_are_given_again(times, jitter, rows):
    once, rng = problem_with(white, clients=5), np.random.default_rng(0)
    again = [rng.normal(own[:rows], jitter) for own in once.local_atoms] * (times - 1)
    truth = once.truth + [own[:rows] for own in once.truth] * (times - 1)
    problem = Problem(once.local_atoms + again, truth)
    assert problem.score(fuse(problem.local_atoms).assignments) == 1


@pytest.mark.parametrize(
    "convert",
    [lambda x: 100 * x, lambda x: x / 100, lambda x: x + 273, lambda x: x * ([1e3] + [1] * 29)],
)
def test_a_client_in_other_units_is_named_and_harms_no_other(convert, device):
    problem = problem_with(white)
    with pytest.warns(UnmatchedWarning, match="Client 16 shares no atom"):
        fusion = fuse([*problem.local_atoms, convert(problem.local_atoms[0])], device=device)
    assert problem.score([own.cpu() for own in fusion.assignments[:-1]]) == 1


def test_far_clients_still_match_one_another():
    near, far = problem_with(white, clients=8), problem_with(white, clients=3, seed=1)
    with pytest.warns(UnmatchedWarning, match="Clients 8, 9, 10 share"):
        fusion = fuse(near.local_atoms + [own + 1000 for own in far.local_atoms])
    assert near.score(fusion.assignments[:8]) == far.score(fusion.assignments[8:]) == 1


def test_correlated_strangers_stay_apart():
    rng = np.random.default_rng(0)
    strangers = rng.normal(size=(12, 30, 2)) @ DIRECTIONS[:2] + rng.normal(0, 0.3, (12, 30, WIDTH))
    assert fuse(strangers).counts.max() == 1


def test_columns_that_nearly_repeat_one_another_get_a_prior_as_thin():
    """The atoms lie on a plane in 12 columns. A prior that is held wide would overmatch them."""
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(2, 12))
    centres = rng.normal(size=(40, 2)) @ mixing + rng.normal(0, 0.02, (40, 12))
    truth = [rng.permutation(40)[:20] for _ in range(12)]
    noises = [rng.normal(0, 0.2, (20, 2)) @ mixing + rng.normal(0, 0.02, (20, 12)) for _ in truth]
    fusion = fuse([centres[held] + noise for held, noise in zip(truth, noises, strict=True)])
    uniqueness = 1 - fusion.family.prior_loadings.square().sum(1)
    assert uniqueness.median() < 0.01


@pytest.mark.slow
def test_skewed_and_correlated_class_means_are_matched(real_data):
    problems = [class_means("voices", 10, 10, 20, seed=seed) for seed in range(20)]
    assert np.mean([p.score(fuse(p.local_atoms).assignments) for p in problems]) > 0.59


def test_repeated_warm_starts_do_not_collapse_the_atoms():
    local_atoms = class_means("digits", 30, 3, 6).local_atoms
    fusion = fuse(local_atoms)
    for _ in range(5):
        fusion = fuse(local_atoms, warm_start=fusion)
    assert 10 <= len(fusion.atoms) <= 14


@pytest.mark.parametrize("weight", [1e-20, 1e16, 1e20])
def test_a_weight_that_swamps_its_blocks_total(weight):
    rng, truth = np.random.default_rng(0), np.array([[0.0, 0], [10, 10], [-10, 10]])
    local_atoms = [np.c_[rng.normal(truth, 0.1 / w**0.5), [w] * 3] for w in (1, 1, 1, weight)]
    fusion = fuse(local_atoms, family=Gaussian(weighted=True))
    assert fusion.family.noise_variance.isfinite().all()
    assert np.isfinite(fusion.log_joint)


@pytest.mark.parametrize(
    "values",
    [
        {"degrees_of_freedom": 0},
        {"client_degrees_of_freedom": [1, 2]},
        {"noise_loadings": [[1.0], [0.0]]},
        {"noise_loadings": [[0.5]]},
        {"prior_loadings": [[0.5], [0.5]], "mean": None},
    ],
)
def test_impossible_values_are_refused_by_name(values):
    given = {"mean": 0, "prior_variance": 1, "noise_variance": 1} | values
    with pytest.raises(InputError, match=next(iter(values))):
        fuse([[[0, 1]], [[1, 0]]], family=Gaussian(**given))

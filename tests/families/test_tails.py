"""Noise that is not a tidy Gaussian's widens the learned variance, and Gaussian noise does not."""

import numpy as np
import pytest
import torch

from benchmarks.problems import Problem, class_means, simulated
from torch_spahm import Gaussian, fuse
from torch_spahm.families import Product
from torch_spahm.families._gaussian_maths import CentredGaussian
from torch_spahm.families._gaussian_weighted import WeightedGaussian
from torch_spahm.families._tails import noise_factor

WIDTH = 12


def factor(residuals, prior_variance=1e6, weights=None):
    """Return the factor for 1,000 blocks of four copies, with unit noise."""
    zeros, labels = torch.zeros(WIDTH).double(), torch.arange(4000) // 4
    kind = CentredGaussian if weights is None else WeightedGaussian
    family = kind(zeros, zeros, zeros + prior_variance, zeros + 1)
    atoms = torch.tensor(residuals) + labels[:, None]
    if weights is not None:
        atoms = torch.cat([atoms, torch.tensor(weights)], dim=1)
    statistics = family.statistics(atoms)
    return noise_factor(family, statistics, statistics.view(1000, 4, -1).sum(1), labels)


def normal(columns):
    return np.random.default_rng(0).normal(size=(4000, columns))


def test_gaussian_noise_is_left_alone():
    assert factor(normal(WIDTH)) == 1
    weights = np.random.default_rng(1).uniform(0.1, 10, (4000, 1))
    assert factor(normal(WIDTH) / np.sqrt(weights), weights=weights) == 1


@pytest.mark.parametrize("repeats", [2, 4, 12])
def test_columns_that_repeat_spread_a_chi_square_by_as_much(repeats):
    residuals = normal(WIDTH // repeats).repeat(repeats, axis=1)
    assert factor(residuals) ** 2 == pytest.approx(repeats, rel=0.15)


def test_the_noise_stays_well_short_of_the_spread_of_all_atoms():
    assert factor(normal(1).repeat(WIDTH, axis=1), prior_variance=3) == pytest.approx(2)


def uneven(seed):
    """Draw copies that each have a noise level of their own."""
    clean, rng = simulated(20, 15, 30, 0, 0.6, seed=seed), np.random.default_rng(seed)
    noisy = [rng.normal(own, 2 * rng.lognormal(0, 0.4, (len(own), 1))) for own in clean.local_atoms]
    return Problem(noisy, clean.truth)


@pytest.mark.parametrize(
    "family",
    [Gaussian(), Gaussian(isotropic=True), Product([(Gaussian(), 15), (Gaussian(), 15)])],
    ids=["diagonal", "isotropic", "product"],
)
def test_noisier_copies_join_their_atoms(family, monkeypatch):
    def accuracy():
        problems = map(uneven, range(3))
        return np.mean([p.score(fuse(p.local_atoms, family=family).assignments) for p in problems])

    assert accuracy() > 0.99
    monkeypatch.setattr("torch_spahm.families._gaussian_learner.noise_factor", lambda *_: 1)
    assert accuracy() < 0.97


def test_a_given_noise_is_not_widened():
    fusion = fuse(uneven(0).local_atoms, family=Gaussian(noise_variance=4))
    assert fusion.family.noise_variance.eq(4).all()
    assert len(fusion.atoms) > 15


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


def test_the_log_joint_given_up_is_known(monkeypatch):
    local_atoms = uneven(0).local_atoms
    widened = fuse(local_atoms)
    monkeypatch.setattr("torch_spahm.families._gaussian_learner.noise_factor", lambda *_: 1)
    plain = fuse(local_atoms)
    assert plain._tail_cost == 0 < widened._tail_cost
    assert widened.log_joint + widened._tail_cost == pytest.approx(plain.log_joint)

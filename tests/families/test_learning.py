"""Learned hyperparameters come out near those that made the data, and options have their effect."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import special_ortho_group
from torch.testing import assert_close

from tests.families.cases import SOURCES
from tests.oracles import grouping
from torch_spahm import Fusion, fuse
from torch_spahm.families import DirichletMultinomial, GammaPoisson, Gaussian, NormalInverseWishart


@pytest.mark.parametrize(
    ("name", "truth"),
    [
        ("isotropic", {"mean": 2, "prior_variance": 25, "noise_variance": 0.25}),
        ("weighted", {"prior_variance": 25, "noise_variance": 4}),
        (
            "normal-inverse-wishart",
            {"mean_precision": 0.005, "degrees_of_freedom": 9, "scale": 0.5},
        ),
        ("von-mises-fisher", {"concentration": 150}),
        ("counts", {"concentration": 0.2}),
        ("gamma-poisson", {"shape": 2, "rate": 0.1}),
        ("binary", {"mean": 0.5, "concentration": 0.2}),
        ("user-defined", {"shape": 3, "rate": 1}),
        ("monte-carlo", {"location": 2.5, "spread": 0.8}),
    ],
)
def test_hyperparameters_are_recovered(name, truth):
    source = SOURCES[name]
    family = fuse(source.draw(clients=10, atoms=40)[0], family=source.family).family
    for key, value in truth.items():
        assert getattr(family, key).mean().item() == pytest.approx(value, rel=0.3), key


def test_a_given_value_is_kept():
    family = fuse(SOURCES["gamma-poisson"].draw()[0], family=GammaPoisson(shape=7)).family
    assert family.shape.eq(7).all()
    assert (family.shape / family.rate).mean().item() == pytest.approx(20, rel=0.3)


def test_draws_reflect_how_closely_probability_vectors_agree():
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.ones(30), 6)
    for draws in (500, 50_000):
        local = [rng.multinomial(draws, topics) / draws for _ in range(6)]
        fusion = fuse(local, family=DirichletMultinomial())
        assert fusion.counts.tolist() == [6] * 6
        assert draws / 2 < fusion.family.draws < 2 * draws


def test_a_vocabulary_of_thousands():
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(4000, 0.05), 8)
    fusion = fuse([rng.multinomial(2000, topics) for _ in range(5)], family=DirichletMultinomial())
    assert all(assignment.equal(fusion.assignments[0]) for assignment in fusion.assignments)


@pytest.mark.parametrize("sparsity", [0.01, 0.5])
@pytest.mark.parametrize("form", ["counts", "probabilities", "given draws"])
def test_smoothed_topics_match_their_copies_and_no_strangers(form, sparsity):
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(3000, sparsity), 9)
    truth = [[0, 1, 2, 3], [0, 1, 4, 5], [0, 2, 6], [1, 7, 8, 3]]
    local = [rng.multinomial(1000, topics[held]) + 0.3 for held in truth]
    if form == "probabilities":
        local = [counts / counts.sum(1, keepdims=True) for counts in local]
    fusion = fuse(local, family=DirichletMultinomial(draws=2000 if form == "given draws" else None))
    assert grouping(fusion.assignments) == truth


def test_a_centroid_of_5_points_counts_less_than_one_of_5000():
    family = Gaussian(mean=0, prior_variance=1e6, noise_variance=1, weighted=True)
    assert fuse([[[1, 5]], [[0, 5000]]], family=family).atoms.item() == pytest.approx(5 / 5005)
    assert len(fuse([[[1, 5000]], [[0, 5000]]], family=family).atoms) == 2


@pytest.mark.parametrize("weight", [1e-6, 1, 1e6])
def test_equal_weights_change_nothing(weight):
    local = SOURCES["gaussian"].draw()[0]
    local[0][0, 0] = 1e7  # an outlier is set aside, and reported without its weight
    weighted = [np.c_[atoms, np.full(len(atoms), weight)] for atoms in local]
    plain, fusion = fuse(local), fuse(weighted, family=Gaussian(weighted=True))
    assert_close(fusion.atoms, plain.atoms)
    assert fusion.log_joint == pytest.approx(plain.log_joint)


def test_isotropic_fusion_turns_with_the_atoms():
    local, rotation = SOURCES["isotropic"].draw()[0], special_ortho_group(8, seed=0).rvs()
    plain = fuse(local, family=Gaussian(isotropic=True))
    turned = fuse([atoms @ rotation for atoms in local], family=Gaussian(isotropic=True))
    assert len(plain.family.noise_variance.unique()) == 1
    assert turned.log_joint == pytest.approx(plain.log_joint, abs=1e-3)


def test_full_covariance_ignores_units_and_origin():
    local, units = SOURCES["normal-inverse-wishart"].draw(seed=1)[0], np.logspace(-6, 6, 5)
    plain = fuse(local, family=NormalInverseWishart())
    moved = fuse([(atoms + 1e6) * units for atoms in local], family=NormalInverseWishart())
    assert_close(moved.atoms / torch.tensor(units) - 1e6, plain.atoms, atol=1e-3, rtol=0)


def test_the_first_file_format_still_loads():
    fusion = Fusion.load(Path(__file__).with_name("every-family-v1.safetensors"))
    # Values and a weight, a point, a direction, shares, a count, and a flag.
    first = [0.0, 5, 1, 1, 0.6, 0.8, 0.9, 0.1, 3, 1]
    second = [9.0, 7, -4, 6, -1, 0, 0.2, 0.8, 40, 0]
    rows = fusion.match([first, second])
    assert fusion.atoms[rows, 0].tolist() == pytest.approx([0, 9], abs=0.2)

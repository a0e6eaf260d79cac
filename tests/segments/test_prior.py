"""Expectation propagation and the prior on partitions, against simulation."""

from collections import Counter

import numpy as np
import pytest
from scipy import special

from torch_spahm.segments._ep import orthant
from torch_spahm.segments._prior import LayerPrior

DRAWS = 200_000


@pytest.mark.parametrize(("count", "scale"), [(5, 1.0), (40, 0.5), (40, 3.0)])
def test_ep_agrees_with_monte_carlo(count, scale):
    random = np.random.default_rng(count)
    rows, mean = scale * random.normal(size=(count, 3)), np.array([0.0, 0.3, -0.5])
    rows *= np.sign(rows @ random.normal(size=3) + random.normal(size=count))[:, None]
    draws = mean + random.normal(size=(DRAWS, 3))
    factors = special.ndtr(draws @ rows.T)
    weights = factors.prod(1)

    found = orthant(rows, mean)
    assert found.log_probability == pytest.approx(np.log(weights.mean()), abs=0.1)
    np.testing.assert_allclose(found.mean, np.average(draws, 0, weights), atol=0.05)
    np.testing.assert_allclose(found.covariance, np.cov(draws.T, aweights=weights), atol=0.05)
    without = [np.delete(factors, n, 1).prod(1).sum() for n in range(5)]
    np.testing.assert_allclose(special.ndtr(found.held_out[:5]), weights.sum() / without, atol=0.03)


@pytest.mark.parametrize("centre", [-100.0, -3.0, 0.0, 50.0])
def test_ep_is_exact_for_one_row_even_far_in_the_tail(centre):
    found = orthant(np.array([[2.0, 1.0]]), np.array([centre, 0.0]))
    assert found.log_probability == pytest.approx(special.log_ndtr(2 * centre / 6**0.5), abs=1e-3)


def arc(count, noise):
    angles = np.linspace(0, 2, count)
    return np.sqrt(1 - noise) * np.c_[np.cos(angles), np.sin(angles)]


@pytest.mark.parametrize(("discount", "concentration", "noise"), [(0.1, 3, 0.03), (0.3, 1, 0.3)])
def test_partitions_are_as_likely_as_the_process_makes_them(discount, concentration, noise):
    random, loadings = np.random.default_rng(0), arc(6, noise)
    labels = np.full((DRAWS, 6), -1)
    for k in range(3):
        sticks = random.beta(1 - discount, concentration + (k + 1) * discount, (DRAWS, 1))
        heights = random.normal(size=(DRAWS, 2)) @ loadings.T
        heights += noise**0.5 * random.normal(size=heights.shape)
        labels[(labels < 0) & (heights < special.ndtri(sticks))] = k
    seen = Counter(map(tuple, labels[labels.min(1) >= 0].tolist()))
    common = {key: n for key, n in seen.items() if n >= 200 and len(set(key)) == max(key) + 1}

    prior = LayerPrior(loadings, discount, concentration)
    assert {max(key) for key in common} >= {0, 1}
    for key, count in common.items():
        expected = np.log(count / DRAWS)
        assert prior.log_probability(np.array(key)) == pytest.approx(expected, abs=0.3)


def test_conditionals_are_ratios_of_partitions_probabilities():
    prior, labels = LayerPrior(arc(12, 0.3), 0.1, 3.0), np.repeat([1, 0, 2], 4)
    for n, row in enumerate(prior.log_conditionals(labels)):
        joints = [prior.log_probability(np.where(np.arange(12) == n, k, labels)) for k in range(3)]
        np.testing.assert_allclose(special.softmax(row), special.softmax(joints), atol=0.03)


def test_a_floor_cuts_off_only_what_lies_below_it():
    labels = np.repeat([1, 0, 2], 4)
    exact = LayerPrior(arc(12, 0.3), 0.1, 3.0).log_probability(labels)
    assert LayerPrior(arc(12, 0.3), 0.1, 3.0).log_probability(labels, exact - 0.01) == exact
    assert LayerPrior(arc(12, 0.3), 0.1, 3.0).log_probability(labels, -0.01) == -np.inf

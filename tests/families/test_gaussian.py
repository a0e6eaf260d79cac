import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from benchmarks.problems import simulated
from tests import oracles
from torch_spahm import Gaussian, InputError, fuse
from torch_spahm.families import Family

VALUES = {"mean": [1.0, -2.0, 0.0], "prior_variance": [4.0, 0.5, 9.0], "noise_variance": 0.7}


def draw(rows, device):
    return torch.tensor(np.random.default_rng(rows).normal(0, 2, (rows, 3)), device=device)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_marginal_likelihood_equals_a_dense_gaussians(size, device):
    family, block = Gaussian(**VALUES), draw(size, device)
    found = family.log_marginal(family.statistics(block).sum(0))
    assert found.item() == pytest.approx(oracles.dense_log_marginal(block.cpu(), **VALUES))


def test_matrix_product_gains_equal_differences_of_marginals(device):
    family = Gaussian(**VALUES)
    atoms, blocks = (family.statistics(draw(rows, device)) for rows in (4, 5))
    blocks = blocks.cumsum(0) - blocks[0]
    expected = Family.log_predictive(family, atoms, blocks)
    torch.testing.assert_close(family.log_predictive(atoms, blocks), expected)


def test_estimate_is_the_posterior_mean():
    family, block = Gaussian(mean=1, prior_variance=4, noise_variance=2), draw(5, "cpu")
    weights = np.linalg.solve(2 * np.eye(5) + 4, np.full(5, 4.0))
    found = family.estimate(family.statistics(block).sum(0, keepdim=True))[0]
    assert found.numpy() == pytest.approx(1 + weights @ (block.numpy() - 1))


def test_learned_values_maximise_the_marginal_likelihood():
    problem = simulated(6, 25, 4, 1.5, 0.5)
    fusion = fuse(problem.local_atoms)
    column, labels = np.concatenate(problem.local_atoms)[:, :1], torch.cat(fusion.assignments)
    blocks = [column[labels.numpy() == i] for i in range(len(fusion.atoms))]

    def loss(x):
        return -sum(oracles.dense_log_marginal(block, x[0], *np.exp(x[1:])) for block in blocks)

    best, family = minimize(loss, [0, 3, 0]).x, fusion.family
    found = [family.mean[0], family.prior_variance[0].log(), family.noise_variance[0].log()]
    assert [value.item() for value in found] == pytest.approx(best, abs=0.01)


def test_true_values_are_recovered():
    family = fuse(simulated(20, 100, 30, 2).local_atoms).family
    assert family.mean.mean().item() == pytest.approx(2, abs=0.4)
    assert family.prior_variance.mean().item() == pytest.approx(50, rel=0.1)
    assert family.noise_variance.mean().item() == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("name", VALUES)
def test_a_given_value_is_kept_while_the_rest_are_learned(name):
    problem = simulated(8, 10, 3, 0.3)
    value = {"mean": 1.0, "prior_variance": 40.0, "noise_variance": 0.1}[name]
    fusion = fuse(problem.local_atoms, family=Gaussian(**{name: value}))
    assert getattr(fusion.family, name).tolist() == pytest.approx([value] * 3)
    assert problem.score(fusion.assignments) == 1


@pytest.mark.parametrize(
    "values",
    [
        {"noise_variance": 0},
        {"prior_variance": -1},
        {"prior_variance": [1, float("inf")]},
        {"mean": float("nan")},
        {"mean": "zero"},
        {"noise_variance": [[1.0]]},
        {"noise_variance": [1, 2, 3]},
    ],
)
def test_impossible_values_are_refused_by_name(values):
    with pytest.raises(InputError, match=next(iter(values))):
        fuse([[[0, 1]], [[1, 0]]], family=Gaussian(**values))

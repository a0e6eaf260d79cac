"""Each family at fixed values, with its model written again in SciPy and integrated numerically."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from tests.families.cases import LogNormalPoisson, WaitingTimes
from torch_spahm.families import (
    BinaryFeatures,
    DirichletMultinomial,
    Family,
    GammaPoisson,
    Gaussian,
    NormalInverseWishart,
    Product,
    VonMisesFisher,
)


@dataclass(frozen=True)
class Integral:
    """One block of atoms and its model.

    Attributes:
        prior: Maps points of the unit cube, (K, dimensions), to draws of the parameter.
        log_likelihood: Of one atom, at all draws: (K,).
        summary: What the family reports, given the posterior mean of the parameter and the atoms.
    """

    family: Family
    atoms: list
    dimensions: int
    prior: Callable
    log_likelihood: Callable
    summary: Callable = lambda mean, atoms: mean

    def evaluate(self):
        """Return the block's log marginal and its global atom."""
        draws = self.prior(stats.qmc.Sobol(self.dimensions, seed=0).random_base2(15))
        atoms = np.array(self.atoms, float)
        log_weights = sum(self.log_likelihood(draws, atom) for atom in atoms)
        estimate = self.summary(special.softmax(log_weights) @ draws, atoms)
        return special.logsumexp(log_weights) - np.log(len(draws)), estimate


_SCALE = np.array([[6.0, 2.0], [2.0, 5.0]])


def _mean_and_covariance(u):
    """Bartlett's construction, for ν = 7, κ0 = 2 and μ0 = (1, -1)."""
    lower = np.zeros((len(u), 2, 2))
    lower[:, [0, 1], [0, 1]] = stats.chi.ppf(u[:, :2], [7, 6])
    lower[:, 1, 0] = stats.norm.ppf(u[:, 2])
    root = np.linalg.cholesky(np.linalg.inv(_SCALE)) @ lower
    covariance = np.linalg.inv(root @ root.mT)
    offset = np.linalg.cholesky(covariance / 2) @ stats.norm.ppf(u[:, 3:, None])
    return np.c_[offset[..., 0] + [1, -1], covariance.reshape(-1, 4)]


def _bivariate_normal(draws, atom):
    root = np.linalg.cholesky(draws[:, 2:].reshape(-1, 2, 2))
    white = np.linalg.solve(root, (atom - draws[:, :2])[..., None])[..., 0]
    return stats.norm.logpdf(white).sum(1) - np.log(root[:, 0, 0] * root[:, 1, 1])


def _around_the_pole(u):
    """vMF((0, 0, 1), 2), by inverting the distribution of the height."""
    height, angle = 1 + np.log(u[:, 0] + (1 - u[:, 0]) * np.exp(-4)) / 2, 2 * np.pi * u[:, 1]
    radius = np.sqrt(1 - height**2)
    return np.c_[radius * np.cos(angle), radius * np.sin(angle), height]


def _broken_stick(u):
    """Dirichlet(1, 2, 1.5)."""
    first, second = stats.beta.ppf(u, [1, 2], [3.5, 1.5]).T
    return np.c_[first, (1 - first) * second, (1 - first) * (1 - second)]


_GAUSSIAN = {"mean": [1, -2], "prior_variance": [4, 1], "noise_variance": [2, 0.5]}

INTEGRALS = {
    "gaussian": Integral(
        Gaussian(**_GAUSSIAN),
        [[0, -1], [2, -2.5], [3, -1.5]],
        2,
        lambda u: stats.norm.ppf(u, [1, -2], [2, 1]),
        lambda t, v: stats.norm.logpdf(v, t, np.sqrt([2, 0.5])).sum(1),
    ),
    "weighted": Integral(
        Gaussian(**_GAUSSIAN, weighted=True),
        [[0, -1, 0.1], [2, -2.5, 0.3], [3, -1.5, 0.4]],
        2,
        lambda u: stats.norm.ppf(u, [1, -2], [2, 1]),
        lambda t, v: stats.norm.logpdf(v[:2], t, np.sqrt([2, 0.5] / v[2])).sum(1),
    ),
    "normal-inverse-wishart": Integral(
        NormalInverseWishart(mean=[1, -1], mean_precision=2, degrees_of_freedom=7, scale=_SCALE),
        [[0, -1], [2, 0.5], [1.5, -1.5]],
        5,
        _mean_and_covariance,
        _bivariate_normal,
        lambda mean, atoms: mean[:2],
    ),
    "von-mises-fisher": Integral(
        VonMisesFisher(mean_direction=[0, 0, 3], prior_concentration=2, concentration=4),
        [[0.6, 0, 0.8], [0, 1, 0], [0.48, 0.64, 0.6]],
        2,
        _around_the_pole,
        lambda t, v: stats.vonmises_fisher(v, 4).logpdf(t),
        lambda mean, atoms: mean / np.linalg.norm(mean),
    ),
    "counts": Integral(
        DirichletMultinomial(concentration=[1, 2, 1.5]),
        [[3, 0, 1], [2, 2, 4], [0, 1, 0]],
        2,
        _broken_stick,
        lambda t, v: stats.multinomial.logpmf(v, v.sum(), t),
    ),
    "probabilities": Integral(
        DirichletMultinomial(concentration=[1, 2, 1.5], draws=8),
        [[0.5, 0.25, 0.25], [0.125, 0, 0.875]],
        2,
        _broken_stick,
        lambda t, v: stats.multinomial.logpmf(8 * v, 8, t),
    ),
    "gamma-poisson": Integral(
        GammaPoisson(shape=[2, 5], rate=0.7),
        [[0, 6], [3, 9], [1, 4]],
        2,
        lambda u: stats.gamma.ppf(u, [2, 5], scale=1 / 0.7),
        lambda t, v: stats.poisson.logpmf(v, t).sum(1),
    ),
    "binary": Integral(
        BinaryFeatures(mean=[0.3, 0.6], concentration=3),
        [[0, 1], [1, 1], [0, 1]],
        2,
        lambda u: stats.beta.ppf(u, [0.9, 1.8], [2.1, 1.2]),
        lambda t, v: stats.bernoulli.logpmf(v, t).sum(1),
    ),
    "product": Integral(
        Product(
            [
                (Gaussian(mean=1, prior_variance=4, noise_variance=2, weighted=True), 2),
                (GammaPoisson(shape=2, rate=0.5), 1),
            ]
        ),
        [[0, 2, 3], [2, 5, 6]],
        2,
        lambda u: np.c_[stats.norm.ppf(u[:, 0], 1, 2), stats.gamma.ppf(u[:, 1], 2, scale=2)],
        lambda t, v: (
            stats.norm.logpdf(v[0], t[:, 0], np.sqrt(2 / v[1]))
            + stats.poisson.logpmf(v[2], t[:, 1])
        ),
    ),
    "user-defined": Integral(
        WaitingTimes(shape=3, rate=[1, 2]),
        [[6, 15], [8, 12]],
        2,
        lambda u: stats.gamma.ppf(u, 3, scale=[1, 0.5]),
        lambda t, v: stats.gamma.logpdf(v, 20, scale=1 / t).sum(1),
        lambda mean, atoms: atoms.mean(0),
    ),
    "monte-carlo": Integral(
        LogNormalPoisson(location=1, spread=0.8),
        [[0, 6], [3, 9], [1, 4]],
        2,
        lambda u: stats.lognorm.ppf(u, 0.8, scale=np.e),
        lambda t, v: stats.poisson.logpmf(v, t).sum(1),
    ),
}

"""Every family with SciPy's own version of its model, from which the suite's oracles follow."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.distributions import constraints

from torch_spahm.families import (
    BinaryFeatures,
    DirichletMultinomial,
    ExponentialFamily,
    Family,
    GammaPoisson,
    Gaussian,
    MonteCarloFamily,
    NormalInverseWishart,
    Product,
    VonMisesFisher,
    hyperparameter,
)


class WaitingTimes(ExponentialFamily):
    """v ~ Gamma(20, θ) and θ ~ Gamma(shape, rate), with nothing but the normaliser given."""

    support = constraints.positive
    shape: Tensor = hyperparameter()
    rate: Tensor = hyperparameter()

    def log_base_measure(self, atoms):
        return (19 * atoms.log() - np.log(np.arange(1, 20)).sum()).sum(1)

    def log_normalizer(self, count, total):
        shape = self.shape + 20 * count
        return (shape.lgamma() - shape * (self.rate + total).log()).sum(-1)


class LogNormalPoisson(MonteCarloFamily):
    support = constraints.nonnegative_integer
    location: Tensor = hyperparameter(constraints.real, per_column=False)
    spread: Tensor = hyperparameter(per_column=False)

    def log_base_measure(self, atoms):
        return -(atoms + 1).lgamma().sum(1)

    def sample_prior(self, uniform):
        return (self.location + self.spread * torch.special.ndtri(uniform)).exp()

    def log_likelihood(self, theta, count, total):
        return total * theta.log() - count * theta


USER_FAMILIES = [WaitingTimes, LogNormalPoisson]


@dataclass(frozen=True)
class Source:
    """A family with nothing set, and a model to draw from.

    Attributes:
        parameter: Draws one global atom's parameter.
        copy: Draws a local atom, given that.
        expected: What the fusion should report for that parameter.
    """

    family: Family
    parameter: Callable
    copy: Callable
    expected: Callable = lambda theta: theta

    def draw(self, clients=10, atoms=8, seed=0):
        """Return each client's atoms, which global atom each is, and the global atoms."""
        rng = np.random.default_rng(seed)
        thetas = [self.parameter(rng) for _ in range(atoms)]
        truth = [rng.permutation(atoms)[: rng.integers(2, atoms)] for _ in range(clients)]
        local = [np.array([self.copy(rng, thetas[i]) for i in held], float) for held in truth]
        return local, truth, np.array([self.expected(theta) for theta in thetas])


def _normal_inverse_wishart(rng):
    covariance = stats.invwishart(9, 0.5 * np.eye(5)).rvs(random_state=rng)
    return rng.multivariate_normal(np.full(5, 3.0), covariance / 0.005), covariance


def _direction(rng, width=12):
    return stats.uniform_direction(width).rvs(random_state=rng)


def _near(rng, direction):
    return stats.vonmises_fisher(direction, 150).rvs(random_state=rng)[0]


def _weighted_copy(rng, theta):
    weight = rng.choice([5, 50, 5000])
    return [*rng.normal(theta, 2 / np.sqrt(weight)), weight]


SOURCES = {
    "gaussian": Source(Gaussian(), lambda r: r.normal(2, 5, 8), lambda r, t: r.normal(t, 0.5)),
    "isotropic": Source(
        Gaussian(isotropic=True), lambda r: r.normal(2, 5, 8), lambda r, t: r.normal(t, 0.5)
    ),
    "weighted": Source(Gaussian(weighted=True), lambda r: r.normal(2, 5, 8), _weighted_copy),
    "normal-inverse-wishart": Source(
        NormalInverseWishart(),
        _normal_inverse_wishart,
        lambda r, t: r.multivariate_normal(*t),
        lambda t: t[0],
    ),
    "von-mises-fisher": Source(VonMisesFisher(), _direction, _near),
    "counts": Source(
        DirichletMultinomial(),
        lambda r: r.dirichlet(np.full(40, 0.2)),
        lambda r, t: r.multinomial(r.integers(50, 300), t),
    ),
    "probabilities": Source(
        DirichletMultinomial(),
        lambda r: r.dirichlet(np.full(40, 0.2)),
        lambda r, t: r.dirichlet(200 * t + 0.01),
    ),
    "gamma-poisson": Source(
        GammaPoisson(), lambda r: r.gamma(2, 10, 10), lambda r, t: r.poisson(t)
    ),
    "binary": Source(
        BinaryFeatures(), lambda r: r.beta(0.1, 0.1, 80), lambda r, t: r.binomial(1, t)
    ),
    "product": Source(
        Product([(Gaussian(), 1), (VonMisesFisher(), 3), (GammaPoisson(), 4)]),
        lambda r: np.r_[r.normal(0, 20), _direction(r, 3), r.gamma(2, 10, 4)],
        lambda r, t: np.r_[r.normal(t[0], 2), _near(r, t[1:4]), r.poisson(t[4:])],
    ),
    "user-defined": Source(
        WaitingTimes(), lambda r: 20 / r.gamma(3, 1, 16), lambda r, t: r.gamma(20, t / 20)
    ),
    "monte-carlo": Source(
        LogNormalPoisson(), lambda r: r.lognormal(2.5, 0.8, 8), lambda r, t: r.poisson(t)
    ),
}

"""The Gaussian family's first guesses and floors, and its fit to blocks alone."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torch_spahm.families import Family, Gaussian
from torch_spahm.families._columns import NEGLIGIBLE, Columns
from torch_spahm.families._gaussian_maths import CentredGaussian
from torch_spahm.families._gaussian_weighted import WeightedGaussian
from torch_spahm.families.gaussian import given_columns, has_loadings, spread_of
from torch_spahm.search.arrays import Indices, as_tensor, fetch, working
from torch_spahm.search.likelihoods.base import Likelihood
from torch_spahm.search.likelihoods.factors import MAX_CORRELATED_COLUMNS
from torch_spahm.search.likelihoods.gaussian import GaussianLikelihood, filled_in, typical_weight
from torch_spahm.search.likelihoods.plain import Learner
from torch_spahm.search.likelihoods.scales import noise_scales
from torch_spahm.search.likelihoods.spread import Moments, SpreadFit

_PRIOR_FLOOR = 0.05


class GaussianLearner(Learner):
    """Learns whichever of the mean and the two covariances the family leaves unset.

    `fit` learns variances alone, as blocks' statistics allow. The matcher's `likelihood` has the
    atoms too, and learns the rest.
    """

    def __init__(self, family: Gaussian, atoms: Tensor, owners: Tensor) -> None:
        values = atoms[:, :-1] if family.weighted else atoms
        mean, prior, noise = given_columns(family, values.shape[1], atoms.device)
        self._family = family
        self._weight = weight = typical_weight(family, atoms)

        columns = Columns.of(values)
        if family.isotropic:
            columns = _pooled(columns)
        variance = columns.variance
        if noise is None:
            guesses, noise_floor = noise_scales(values, owners, columns)
            guesses = [weight * guess for guess in guesses]
        else:
            guesses, noise_floor = [noise], noise / weight
            variance = torch.where(columns.varies, variance, noise_floor)
        # Without any spread among the global atoms, a constant column is no evidence for a match.
        prior_floor = torch.where(columns.varies, _PRIOR_FLOOR * variance, NEGLIGIBLE * variance)
        *floors, width = fetch(columns.variance, prior_floor, noise_floor, columns.varies.sum())
        free = prior is None and noise is None and not family.isotropic
        self._fit = fit = SpreadFit(
            mean is None,
            prior is None,
            noise is None,
            family.isotropic,
            free and 1 < values.shape[1] <= MAX_CORRELATED_COLUMNS,
            *floors,
        )

        if prior is None:
            prior = torch.where(columns.varies, variance, prior_floor)
        offset = torch.zeros_like(variance) if mean is None else mean - columns.mean
        kind = WeightedGaussian if family.weighted else CentredGaussian
        starts: list[Family] = [kind(columns.mean, offset, prior, guess) for guess in guesses]
        width = int(width)
        per_variance = 1 if family.isotropic else width
        self.num_prior_parameters = width * fit.learns_mean + per_variance * fit.learns_prior
        super().__init__(
            [family] if has_loadings(family) else starts, per_variance * fit.learns_noise
        )

    def likelihood(self, start: Family, atoms: Tensor, sizes: Indices) -> Likelihood:
        if not isinstance(start, CentredGaussian):
            return GaussianLikelihood.given(self._family, atoms, sizes)
        fit = self._fit
        learns = fit.learns_mean or fit.learns_prior or fit.learns_noise
        return GaussianLikelihood.at(
            self._family, start, fit if learns else None, atoms, sizes, self._weight
        )

    def fit(self, family: Family, blocks: Tensor) -> Family:
        if not isinstance(family, CentredGaussian):
            return family
        spread, fit = spread_of(self._family, family, self._weight), self._fit
        start = spread.offset, spread.prior.variance, spread.noise.variance
        fitted = fit.variances(
            self._moments(family, blocks), *start, fit.prior_floor, fit.noise_floor
        )
        offset, prior, noise = map(as_tensor, fitted)
        return type(family)(family.origin, offset, prior, noise * self._weight)

    def finish(self, family: Family, blocks: Tensor) -> Family:
        if not isinstance(family, CentredGaussian):
            return family
        spread = spread_of(self._family, family, self._weight)
        spread = self._fit.noiseless(spread, self._moments(family, blocks)) or spread
        return filled_in(self._family, spread, (math.inf, math.inf), family.origin, self._weight)

    def _moments(self, family: CentredGaussian, blocks: Tensor) -> Moments:
        weights, averages, scatter = map(working, family.moments(blocks))
        within = scatter.clip(min=0).sum(0) / self._weight
        return Moments(weights / self._weight, averages, within, int(blocks[:, 0].sum()))


def _pooled(columns: Columns) -> Columns:
    """Treat the columns as one: all have the average variance, and none is constant."""
    ones = torch.ones_like(columns.variance)
    variance = (columns.variance * columns.varies).mean() * ones
    return replace(columns, variance=variance, varies=ones.bool())

"""EM for the Gaussian family's mean and covariances, above floors set by the data's own scales."""

import math
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families import _scales
from torch_spahm.families._covariance import (
    MAX_CORRELATED_COLUMNS,
    Covariance,
    Spread,
    Whitening,
    fit_covariance,
)
from torch_spahm.families._gaussian_maths import CentredGaussian
from torch_spahm.families._gaussian_weighted import WeightedGaussian
from torch_spahm.families._likelihood import Floats, Indices, Likelihood
from torch_spahm.families.base import Family, Learner

if TYPE_CHECKING:
    from torch_spahm.families.gaussian import Gaussian

_MAX_STEPS = 8
_TOLERANCE = 3e-3
_PRIOR_FLOOR = 0.05


class _Moments(NamedTuple):
    """The blocks' weights, (L, 1), and averages, (L, D), and the scatter of N atoms around those.

    The scatter is one sum of squares a column, (D,), or the whole matrix, (D, D).
    """

    weights: Floats
    averages: Floats
    scatter: Floats
    num_atoms: int


class GaussianLearner(Learner):
    """Learns whichever of the mean and the two covariances the family leaves unset.

    `fit` learns variances alone, as blocks' statistics allow. The matcher has the atoms too, and
    calls `fit_spread`. Floors, unlike a prior, leave the log joint as the one objective.
    """

    may_use_autograd = False

    def __init__(self, family: "Gaussian", atoms: Tensor, owners: Tensor) -> None:
        values = family._values(atoms)
        mean, prior, noise = family._columns(values.shape[1], atoms.device)
        self._family = family
        self._weight = weight = family._typical_weight(atoms)
        self._learns_mean = mean is None
        self._learns_prior = prior is None
        self._learns_noise = noise is None
        self.learns_spread = mean is None or prior is None or noise is None
        free = prior is None and noise is None and not family.isotropic
        self._correlates = free and 1 < values.shape[1] <= MAX_CORRELATED_COLUMNS

        columns = _scales.Columns.of(values)
        if family.isotropic:
            columns = _pooled(columns)
        variance = columns.variance
        if noise is None:
            guesses, noise_floor = _scales.noise_scales(values, owners, columns)
            guesses = [weight * guess for guess in guesses]
        else:
            guesses, noise_floor = [noise], noise / weight
            variance = torch.where(columns.varies, variance, noise_floor)
        # Without any spread among the global atoms, a constant column is no evidence for a match.
        prior_floor = torch.where(
            columns.varies, _PRIOR_FLOOR * variance, _scales.NEGLIGIBLE * variance
        )
        scales = torch.stack([columns.variance, prior_floor, noise_floor]).cpu().numpy()
        self._variance, self._prior_floor, self._noise_floor = scales

        if prior is None:
            prior = torch.where(columns.varies, variance, prior_floor)
        offset = torch.zeros_like(variance) if mean is None else mean - columns.mean
        kind = WeightedGaussian if family.weighted else CentredGaussian
        starts: list[Family] = [kind(columns.mean, offset, prior, guess) for guess in guesses]
        width = int(columns.varies.sum())
        per_variance = 1 if family.isotropic else width
        num_noise = per_variance * self._learns_noise
        self.num_prior_parameters = width * self._learns_mean + per_variance * self._learns_prior
        super().__init__([family] if family._is_correlated else starts, num_noise)

    def likelihood(self, start: Family, atoms: Tensor, sizes: np.ndarray) -> Likelihood:
        if not isinstance(start, CentredGaussian):
            return self._family._likelihood(atoms, sizes)
        return self._family._likelihood_at(start, self, atoms, sizes, self._weight)

    def fit(self, family: Family, blocks: Tensor) -> Family:
        if not isinstance(family, CentredGaussian):
            return family
        spread = self._family._spread(family, self._weight)
        floors = self._prior_floor, self._noise_floor
        start = spread.offset, spread.prior.variance, spread.noise.variance
        fitted = self._fit_variances(self._block_moments(family, blocks), *start, *floors)
        offset, prior, noise = torch.as_tensor(np.stack(fitted), device=blocks.device)
        return type(family)(family.origin, offset, prior, noise * self._weight)

    def finish(self, family: Family, blocks: Tensor) -> Family:
        if not isinstance(family, CentredGaussian):
            return family
        spread = self._family._spread(family, self._weight)
        spread = self._noiseless(spread, self._block_moments(family, blocks)) or spread
        return self._family._with(spread, (math.inf, math.inf), family.origin, self._weight)

    def independent(self) -> "GaussianLearner":
        """Return a learner that leaves the columns uncorrelated."""
        learner = copy(self)
        learner._correlates = False
        return learner

    def moments(self, points: Floats, weights: Floats, labels: Indices, blocks: Floats) -> _Moments:
        """Summarise atoms, (N, D), of precisions (N,), in `GaussianLikelihood` blocks, (L, S)."""
        averages = blocks[:, 3:] / blocks[:, 2:3]
        residuals = averages.take(labels, axis=0)
        residuals -= points
        residuals *= np.sqrt(weights)[:, None]
        scatter = (
            residuals.T @ residuals
            if self._correlates
            else np.einsum("nd,nd->d", residuals, residuals)
        )
        return _Moments(blocks[:, 2:3], averages, scatter, len(labels))

    def fit_spread(self, spread: Spread, moments: _Moments) -> Spread:
        """Fit the `moments` of atoms that `spread` has whitened."""
        whitening = spread.whitening
        # A column's floor applies to a whitened coordinate only if that is the same axis.
        units, width = whitening.forward**2, len(spread.offset)
        floors = np.full((2, width), _scales.NEGLIGIBLE)
        if units.ndim == 1:
            floors = np.stack([self._prior_floor, self._noise_floor]) * units
        start = whitening.apply(spread.offset), whitening.prior_variance, np.ones(width)
        within = moments.scatter.diagonal() if self._correlates else moments.scatter
        offset, prior, noise = self._fit_variances(
            moments._replace(scatter=within), *start, *floors
        )
        if not self._correlates:
            variances = Covariance.diagonal(prior / units), Covariance.diagonal(noise / units)
            return Spread(whitening.undo(offset), *variances)

        pulls = (moments.averages - offset) / (prior + noise / moments.weights)
        count, num_atoms = len(pulls), moments.num_atoms
        between = _sample(pulls.T @ pulls, prior, whitening)
        within = _sample(moments.scatter, noise, whitening)
        return Spread(
            whitening.undo(offset),
            fit_covariance(between, count - 1, self._prior_floor, num_atoms),
            fit_covariance(within, num_atoms - count, self._noise_floor, num_atoms),
        )

    def noiseless(self, spread: Spread, moments: _Moments) -> Spread | None:
        """Return a spread with no noise if no two copies differ. Arguments are `fit_spread`'s."""
        undo, scatter = spread.whitening.undo, moments.scatter
        within = undo(undo(scatter).T).diagonal() if self._correlates else undo(undo(scatter))
        return self._noiseless(
            spread, moments._replace(averages=undo(moments.averages), scatter=within)
        )

    def _noiseless(self, spread: Spread, moments: _Moments) -> Spread | None:
        negligible = _scales.NEGLIGIBLE * self._variance
        if not self._learns_noise or (moments.scatter > negligible * moments.weights.sum()).any():
            return None
        varies = self._prior_floor > 2 * negligible
        noise = np.where(varies, negligible, spread.noise.variance)
        prior = spread.prior
        if self._learns_prior and prior.rank == 0:
            variance = self._pool(np.square(moments.averages - spread.offset).mean(0))
            prior = Covariance.diagonal(np.maximum(variance, self._prior_floor))
        return Spread(spread.offset, prior, Covariance.diagonal(noise))

    def _block_moments(self, family: CentredGaussian, blocks: Tensor) -> _Moments:
        weights, averages, scatter = (part.cpu().numpy() for part in family.moments(blocks))
        within = scatter.clip(min=0).sum(0) / self._weight
        return _Moments(weights / self._weight, averages, within, int(blocks[:, 0].sum()))

    def _fit_variances(
        self,
        moments: _Moments,
        offset: Floats,
        prior: Floats,
        noise: Floats,
        prior_floor: Floats,
        noise_floor: Floats,
    ) -> tuple[Floats, Floats, Floats]:
        """Iterate the EM updates, each solved for the variance that stands on both of its sides.

        That form (MacKay's) has EM's fixed points, but takes a few steps where EM, slowed by
        every unmatched atom, takes hundreds. All values are (D,).
        """
        weights, averages, within, num_atoms = moments
        repeats, pool = num_atoms - len(weights), self._pool
        if self._learns_noise and repeats == 0:
            noise = noise_floor  # lone atoms cannot tell it from the prior's variance
        for _ in range(_MAX_STEPS):
            before = np.append(prior, noise)
            noise_of_average = noise / weights
            precision = 1 / (prior + noise_of_average)
            total_precision = precision.sum(0)
            if self._learns_mean:
                offset = (averages * precision).sum(0) / total_precision
            pull = np.square((averages - offset) * precision)
            if self._learns_noise and repeats:
                squares = within + noise * (pull * noise_of_average).sum(0)
                freedom = repeats + (precision * noise_of_average).sum(0)
                noise = np.maximum(pool(squares) / pool(freedom), noise_floor)
            if self._learns_prior:
                prior = np.maximum(prior * pool(pull.sum(0)) / pool(total_precision), prior_floor)
            if abs(np.append(prior, noise) / before - 1).mean() < _TOLERANCE:
                break
        return offset, prior, noise

    def _pool(self, values: Floats) -> Floats:
        """Give all columns, (D,), the same value if the variances are isotropic."""
        return np.full_like(values, values.mean()) if self._family.isotropic else values


def _sample(scatter: Floats, variance: Floats, whitening: Whitening) -> Floats:
    """Scale a whitened scatter, (D, D), to these variances, (D,), and undo the whitening."""
    diagonal = scatter.diagonal()
    scale = np.sqrt(variance / np.where(diagonal > 0, diagonal, np.inf))
    covariance = scatter * scale * scale[:, None]
    np.fill_diagonal(covariance, variance)
    return whitening.undo(whitening.undo(covariance).T)


def _pooled(columns: _scales.Columns) -> _scales.Columns:
    """Treat the columns as one: all have the average variance, and none is constant."""
    ones = torch.ones_like(columns.variance)
    variance = (columns.variance * columns.varies).mean() * ones
    return replace(columns, variance=variance, varies=ones.bool())

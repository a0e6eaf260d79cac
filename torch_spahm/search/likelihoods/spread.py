"""EM for the Gaussian family's mean and covariances, above floors set by the data's own scales."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from torch_spahm.families._columns import NEGLIGIBLE
from torch_spahm.families._covariance import Covariance, Spread, Whitening
from torch_spahm.search.arrays import Array, Floats, copy, fetch, library, on_host, send
from torch_spahm.search.likelihoods import gaussian_steps as steps
from torch_spahm.search.likelihoods.factors import fit_covariance

_MAX_STEPS = 8
_TOLERANCE = 3e-3


class Moments(NamedTuple):
    """The blocks' weights, (L, 1), and averages, (L, D), and the scatter of N atoms around those.

    The scatter is one sum of squares a column, (D,), or the whole matrix, (D, D).
    """

    weights: Array
    averages: Array
    scatter: Array
    num_atoms: int

    @classmethod
    def of(cls, points: Array, weights: Array, labels: Array, blocks: Array, whole: bool) -> Self:
        """Summarise atoms, (N, D), of precisions (N,), in `GaussianLikelihood` blocks, (L, S)."""
        averages = blocks[:, 3:] / blocks[:, 2:3]
        if whole:
            errors = steps.residuals(points, averages, labels, weights**0.5)
            scatter = errors.T @ errors
        else:
            scatter = steps.scatter(points, averages, labels, copy(weights))
        return cls(copy(blocks[:, 2:3]), averages, scatter, len(labels))


@dataclass(frozen=True, eq=False)
class SpreadFit:
    """Which parts of a `Spread` are learned, and how low they may go.

    Floors, unlike a prior, leave the log joint as the one objective.

    Attributes:
        isotropic: Whether a learned variance is one value for all columns.
        correlates: Whether factors are learned too.
        variance: (D,) of the atoms' columns.
        prior_floor: (D,).
        noise_floor: (D,).
    """

    learns_mean: bool
    learns_prior: bool
    learns_noise: bool
    isotropic: bool
    correlates: bool
    variance: Floats
    prior_floor: Floats
    noise_floor: Floats

    def fit(self, spread: Spread, moments: Moments) -> Spread:
        """Fit the `moments` of atoms that `spread` has whitened."""
        whitening = spread.whitening
        # A column's floor applies to a whitened coordinate only if that is the same axis.
        units, width = whitening.forward**2, len(spread.offset)
        floors = np.full((2, width), NEGLIGIBLE)
        if units.ndim == 1:
            floors = np.stack([self.prior_floor, self.noise_floor]) * units
        start = whitening.apply(spread.offset), whitening.prior_variance, np.ones(width)
        within = moments.scatter.diagonal() if self.correlates else moments.scatter
        offset, prior, noise = self.variances(moments._replace(scatter=within), *start, *floors)
        if not self.correlates:
            offset, prior, noise = fetch(offset, prior, noise)
            variances = Covariance.diagonal(prior / units), Covariance.diagonal(noise / units)
            return Spread(whitening.undo(offset), *variances)

        pulls = (moments.averages - offset) / (prior + noise / moments.weights)
        count, num_atoms = len(pulls), moments.num_atoms
        offset, prior, noise, between, within = fetch(
            offset, prior, noise, pulls.T @ pulls, moments.scatter
        )
        between, within = _sample(between, prior, whitening), _sample(within, noise, whitening)
        # Where columns all but repeat one another, so do the global atoms'. A prior that is held
        # wide across those thin directions would make any two atoms there look like copies.
        prior_floors = self.prior_floor, np.minimum(self.prior_floor, self.noise_floor)
        noise_floors = self.noise_floor, self.noise_floor
        return Spread(
            whitening.undo(offset),
            fit_covariance(between, count - 1, prior_floors, num_atoms, spread.prior),
            fit_covariance(within, num_atoms - count, noise_floors, num_atoms, spread.noise),
        )

    def variances(self, moments: Moments, *start: Floats) -> tuple[Array, Array, Array]:
        """Iterate the EM updates, each solved for the variance that stands on both of its sides.

        That form (MacKay's) has EM's fixed points, but takes a few steps where EM, slowed by
        every unmatched atom, takes hundreds.

        Args:
            start: The mean, the prior's and the noise's variances, and their floors: each (D,).
        """
        weights, averages, within, num_atoms = moments
        offset, prior, noise, prior_floor, noise_floor = send(np.stack(start), averages)
        xp, repeats, pool = library(averages), num_atoms - len(weights), self._pool
        if self.learns_noise and repeats == 0:
            noise = noise_floor  # lone atoms cannot tell it from the prior's variance
        for _ in range(_MAX_STEPS):
            old_prior, old_noise = prior, noise
            offset, sure, shares, pulls, weighted = steps.column_sums(
                averages, weights, offset, prior, noise, self.learns_mean
            )
            if self.learns_noise and repeats:
                squares, freedom = within + noise * noise * weighted, repeats + noise * shares
                noise = xp.maximum(pool(squares) / pool(freedom), noise_floor)
            if self.learns_prior:
                prior = xp.maximum(prior * pool(pulls) / pool(sure), prior_floor)
            if on_host(prior):  # a device takes all the steps sooner than it is asked
                change = abs(prior / old_prior - 1).sum() + abs(noise / old_noise - 1).sum()
                if change < 2 * len(prior) * _TOLERANCE:
                    break
        return offset, prior, noise

    def noiseless(self, spread: Spread, moments: Moments) -> Spread | None:
        """Return a spread with no noise if no two copies differ, by unwhitened `moments`."""
        negligible = NEGLIGIBLE * self.variance
        scatter, weight = fetch(moments.scatter, moments.weights.sum())
        if not self.learns_noise or (scatter > negligible * weight).any():
            return None
        varies = self.prior_floor > 2 * negligible
        noise = np.where(varies, negligible, spread.noise.variance)
        prior = spread.prior
        if self.learns_prior and prior.rank == 0:
            (averages,) = fetch(moments.averages)
            variance = self._pool(np.square(averages - spread.offset).mean(0))
            prior = Covariance.diagonal(np.maximum(variance, self.prior_floor))
        return Spread(spread.offset, prior, Covariance.diagonal(noise))

    def independent(self) -> Self:
        """Return the fit that leaves the columns uncorrelated."""
        return replace(self, correlates=False)

    def _pool(self, values: Array) -> Array:
        """Give all columns, (D,), one value if the variances are isotropic."""
        return values.mean() if self.isotropic else values


def _sample(scatter: Floats, variance: Floats, whitening: Whitening) -> Floats:
    """Scale a whitened scatter, (D, D), to these variances, (D,), and undo the whitening."""
    diagonal = scatter.diagonal()
    scale = np.sqrt(variance / np.where(diagonal > 0, diagonal, np.inf))
    covariance = scatter * scale * scale[:, None]
    np.fill_diagonal(covariance, variance)
    return whitening.undo(whitening.undo(covariance).T)

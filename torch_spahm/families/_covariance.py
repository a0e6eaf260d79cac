"""Covariances of low rank plus a diagonal: fitting one, and whitening by two at once."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families._likelihood import Floats, Indices
from torch_spahm.families._scales import NEGLIGIBLE

Values = TypeVar("Values", Tensor, Floats)

MAX_CORRELATED_COLUMNS = 256
"""Whitening costs the cube of the number of columns, so wider atoms have independent ones."""

_MAX_RANK = 16
_ROWS_PER_FACTOR = 10  # with fewer, a factor can take up the difference between two atoms
_FACTOR_STEPS = 5
_LEAST_UNIQUENESS = 1e-8  # what 1 - Σ loadings² still resolves


@dataclass(frozen=True, eq=False)
class Covariance:
    """Variances, (D,), and the columns' correlations with r independent factors, (D, r)."""

    variance: Floats
    loadings: Floats

    @classmethod
    def diagonal(cls, variance: Floats) -> "Covariance":
        return cls(variance, np.empty((len(variance), 0)))

    @property
    def rank(self) -> int:
        return self.loadings.shape[1]

    @cached_property
    def uniqueness(self) -> Floats:
        """(D,) the share of each column's variance that no factor explains."""
        return 1 - np.square(self.loadings).sum(1)


def factor_price(width: int, rank: int | Indices, num_atoms: int) -> Floats:
    """Return Schwarz's charge, in nats, for the free loadings of `rank` factors."""
    return np.asarray(rank * (width - (rank - 1) / 2) * math.log(num_atoms) / 2)


def fit_covariance(sample: Floats, freedom: float, floor: Floats, num_atoms: int) -> Covariance:
    """Fit factor analysis to a sample covariance, (D, D), with as many factors as pay their way.

    Args:
        freedom: The sample's degrees of freedom.
        floor: (D,) the least variance that a column keeps to itself.
        num_atoms: Sets the price that a factor has to pay for.
    """
    variance, width = np.maximum(sample.diagonal(), floor), len(floor)
    best, most = Covariance.diagonal(variance), min(_MAX_RANK, width // 2)
    most = min(most, int(freedom) // _ROWS_PER_FACTOR)
    if most == 0:
        return best
    correlation = sample / np.sqrt(np.outer(variance, variance))
    np.fill_diagonal(correlation, 1)
    least = np.clip(floor / variance, _LEAST_UNIQUENESS, 1)

    # Probabilistic PCA gives every rank's likelihood from the eigenvalues alone.
    values = np.linalg.eigvalsh(correlation)[::-1][:most].clip(min=least.mean())
    ranks = np.arange(1, most + 1)
    rest = ((width - values.cumsum()) / (width - ranks)).clip(min=least.mean())
    rises = -freedom / 2 * (np.log(values).cumsum() + (width - ranks) * np.log(rest))
    prices = np.diff(factor_price(width, np.arange(most + 1), num_atoms))
    rises -= prices.cumsum()
    if rises.max() <= 0:
        return best

    rank = int(rises.argmax()) + 1
    uniqueness = np.maximum(rest[rank - 1], least)
    if freedom >= 2 * width:
        # The usual start, where the sample allows it: what the other columns leave unexplained.
        unexplained = 1 / np.linalg.inv(correlation + _LEAST_UNIQUENESS * np.eye(width)).diagonal()
        uniqueness = (unexplained * freedom / (freedom - width)).clip(least, 1)
    for _ in range(_FACTOR_STEPS):
        root = np.sqrt(uniqueness)[:, None]
        values, axes = np.linalg.eigh(correlation / root / root.T)
        # PCA takes the columns' own variances to be even, and finds factors that only mend that.
        excess = (values[::-1][:rank] - 1).clip(min=0)
        rank = max(1, int(np.sum(freedom / 2 * (excess - np.log1p(excess)) > prices[:rank])))
        loadings = root * axes[:, ::-1][:, :rank] * np.sqrt(excess[:rank])
        uniqueness = np.maximum(1 - np.square(loadings).sum(1), least)
    total = uniqueness + np.square(loadings).sum(1)
    return Covariance(variance * total, loadings / np.sqrt(total)[:, None])


@dataclass(frozen=True, eq=False)
class Whitening:
    """The coordinates in which the noise is white and the prior's covariance is diagonal.

    Attributes:
        forward: (D, D) maps a row there, or (D,) if it only scales the columns.
        backward: Its inverse, likewise.
        prior_variance: (D,) the prior's variances there.
        log_det: The log determinant of `forward`.
    """

    forward: Floats
    backward: Floats
    prior_variance: Floats
    log_det: float

    @classmethod
    def of(cls, prior: Covariance, noise: Covariance) -> "Whitening":
        scale = np.sqrt(noise.variance * noise.uniqueness)
        log_det, ratio = -float(np.log(scale).sum()), prior.variance / scale**2
        if prior.rank == noise.rank == 0:
            return cls(1 / scale, scale, ratio, log_det)
        # In units of `scale`, the noise's covariance is I + FFᵀ, whose roots are of low rank too.
        factors = noise.loadings / np.sqrt(noise.uniqueness)[:, None]
        axes, lengths, _ = np.linalg.svd(factors, full_matrices=False)
        stretch = np.sqrt(1 + lengths**2)

        def times_root(matrix: Floats, power: int) -> Floats:
            return matrix + (matrix @ axes * (stretch**power - 1)) @ axes.T

        shared = prior.loadings * np.sqrt(ratio)[:, None]
        spread = shared @ shared.T + np.diag(ratio * prior.uniqueness)
        values, rotation = np.linalg.eigh(times_root(times_root(spread, -1).T, -1))
        return cls(
            times_root(rotation.T, -1).T / scale[:, None],
            times_root(rotation.T, 1) * scale,
            values.clip(min=1e-15 * values[-1]),
            log_det - float(np.log(stretch).sum()),
        )

    def apply(self, rows: Values) -> Values:
        """Whiten rows, (..., D)."""
        return _times(rows, self.forward)

    def undo(self, rows: Values) -> Values:
        return _times(rows, self.backward)


def _times(rows: Values, values: Floats) -> Values:
    factor = torch.as_tensor(values, device=rows.device) if isinstance(rows, Tensor) else values
    return rows * factor if factor.ndim == 1 else rows @ factor


@dataclass(frozen=True, eq=False)
class Spread:
    """The prior's mean, (D,) from some origin, its covariance, and a typical copy's noise."""

    offset: Floats
    prior: Covariance
    noise: Covariance

    @cached_property
    def whitening(self) -> Whitening:
        return Whitening.of(self.prior, self.noise)

    @cached_property
    def width(self) -> int:
        """The number of columns, less the constant ones, which say nothing of a copy's noise."""
        varies = self.prior.variance > 2 * NEGLIGIBLE * self.noise.variance
        return int(varies.sum()) or len(varies)

    @cached_property
    def most_stretch(self) -> float:
        """No copy is noisier than the atoms vary as a whole, or it could be a copy of anything."""
        return 1 + math.exp(np.log(np.sort(self.whitening.prior_variance)[-self.width :]).mean())

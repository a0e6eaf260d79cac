"""Covariances of low rank plus a diagonal, and whitening by two at once."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_spahm.families._columns import NEGLIGIBLE

Floats = NDArray[np.float64]
Values = TypeVar("Values", Tensor, Floats)


@dataclass(frozen=True, eq=False)
class Covariance:
    """Variances, (D,), and the columns' correlations with r independent factors, (D, r)."""

    variance: Floats
    loadings: Floats

    @classmethod
    def diagonal(cls, variance: Floats) -> "Covariance":
        return cls(variance, np.empty((len(variance), 0)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Covariance) and self._values == other._values

    def __hash__(self) -> int:
        return hash(self._values)

    @cached_property
    def _values(self) -> tuple[bytes, bytes]:
        return self.variance.tobytes(), self.loadings.tobytes()

    @property
    def rank(self) -> int:
        return self.loadings.shape[1]

    @cached_property
    def uniqueness(self) -> Floats:
        """(D,) the share of each column's variance that no factor explains."""
        return 1 - np.square(self.loadings).sum(1)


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
    @lru_cache(maxsize=1)  # each of a family's methods asks anew
    def of(cls, prior: Covariance, noise: Covariance) -> "Whitening":
        scale = np.sqrt(noise.variance * noise.uniqueness)
        log_det, ratio = -float(np.log(scale).sum()), prior.variance / scale**2
        if prior.rank == noise.rank == 0:
            return cls(1 / scale, scale, ratio, log_det)
        # In units of `scale`, the noise's covariance is I + FFᵀ.
        factors = noise.loadings / np.sqrt(noise.uniqueness)[:, None]
        root = np.linalg.cholesky(factors @ factors.T + np.eye(len(scale)))
        inverse = np.linalg.inv(root)
        parts = (
            inverse * np.sqrt(ratio * prior.uniqueness),
            inverse * np.sqrt(ratio) @ prior.loadings,
        )
        values, rotation = np.linalg.eigh(sum(part @ part.T for part in parts))
        return cls(
            inverse.T @ rotation / scale[:, None],
            (root @ rotation).T * scale,
            values.clip(min=1e-15 * values[-1]),
            log_det - float(np.log(root.diagonal()).sum()),
        )

    def apply(self, rows: Values) -> Values:
        """Whiten rows, (..., D)."""
        return _times(rows, self.forward)

    def undo(self, rows: Values) -> Values:
        return _times(rows, self.backward)


def _times(rows: Values, values: Floats) -> Values:
    factor = torch.from_numpy(values).to(rows.device) if isinstance(rows, Tensor) else values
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

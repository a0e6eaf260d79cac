"""A state as the mean and covariance of its windows.

A window is a frame, (D,), or for autoregressive emissions the previous frame followed by the
frame, (2D,). The emission is the Gaussian over windows, conditioned on all but their last frame.
"""

from typing import NamedTuple

import numpy as np
import torch

from torch_spahm._moments import pool_moments


class Moments(NamedTuple):
    """How many windows each state has, (K,), their means, (K, W), and covariances, (K, W, W)."""

    counts: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    @classmethod
    def of(cls, scatter: np.ndarray) -> "Moments":
        """Undo `scatter`."""
        counts = scatter[:, 0, 0]
        second = scatter / counts[:, None, None]
        return cls(counts, second[:, 0, 1:], second[:, 1:, 1:] - _outer(second[:, 0, 1:]))

    def pool(self, groups: np.ndarray) -> "Moments":
        """Return the moments of each group's windows together. `groups`, (K,), counts from 0."""
        counts, means, covariances = (torch.tensor(part, dtype=torch.float64) for part in self)
        pooled = pool_moments(counts, means, [covariances], torch.tensor(groups))
        return Moments(*(part.numpy() for part in pooled))

    def scatter(self) -> np.ndarray:
        """Return Σ z zᵀ over each state's z = [1, window]: (K, 1 + W, 1 + W)."""
        second = _outer(with_ones(self.means))
        second[:, 1:, 1:] += self.covariances
        return self.counts[:, None, None] * second


class Whitening(NamedTuple):
    """The coordinates in which windows of this mean, (W,), and Cholesky factor, (W, W), are white.

    The map is triangular, so a frame's regression on the previous one stays a regression.
    """

    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def of(cls, states: Moments) -> "Whitening":
        """Whiten all the states' windows together."""
        _, (mean,), (covariance,) = states.pool(np.zeros(len(states.counts), dtype=np.int64))
        return cls(mean, np.linalg.cholesky(covariance))

    def apply(self, moments: Moments) -> Moments:
        inverse = np.linalg.inv(self.root)
        covariances = inverse @ moments.covariances @ inverse.T
        return Moments(moments.counts, (moments.means - self.mean) @ inverse.T, covariances)

    def undo(self, moments: Moments) -> Moments:
        covariances = self.root @ moments.covariances @ self.root.T
        return Moments(moments.counts, moments.means @ self.root.T + self.mean, covariances)


def with_ones(windows: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(windows)), windows])


def _outer(rows: np.ndarray) -> np.ndarray:
    return rows[:, :, None] * rows[:, None, :]

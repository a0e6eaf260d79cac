"""Factor analysis with a price on each factor. Its matrices are small, and stay on the host."""

import math

import numpy as np

from torch_spahm.families._covariance import Covariance
from torch_spahm.search.arrays import Floats, Indices

MAX_CORRELATED_COLUMNS = 256
"""Whitening costs the cube of the number of columns, so wider atoms have independent ones."""

_MAX_RANK = 16
_ROWS_PER_FACTOR = 10  # with fewer, a factor can take up the difference between two atoms
_FIRST_STEPS = 2
_LEAST_UNIQUENESS = 1e-8  # what 1 - Σ loadings² still resolves


def factor_price(width: int, rank: int | Indices, num_atoms: int) -> Floats:
    """Return Schwarz's charge, in nats, for the free loadings of `rank` factors."""
    return np.asarray(rank * (width - (rank - 1) / 2) * math.log(num_atoms) / 2)


def fit_covariance(
    sample: Floats, freedom: float, floors: tuple[Floats, Floats], num_atoms: int, last: Covariance
) -> Covariance:
    """Fit factor analysis to a sample covariance, (D, D), with as many factors as pay their way.

    Args:
        freedom: The sample's degrees of freedom.
        floors: Each (D,): a column's least variance, and the least that it keeps to itself.
        num_atoms: Sets the price that a factor has to pay for.
        last: The previous fit. If it has factors, the iteration goes on from there.
    """
    variance, width = np.maximum(sample.diagonal(), floors[0]), len(sample)
    most = min(_MAX_RANK, width // 2, int(freedom) // _ROWS_PER_FACTOR)
    if most == 0:
        return Covariance.diagonal(variance)
    scale = variance**-0.5
    correlation = sample * scale * scale[:, None]
    np.fill_diagonal(correlation, 1)
    least = (floors[1] / variance).clip(_LEAST_UNIQUENESS, 1)
    totals = factor_price(width, np.arange(most + 1), num_atoms)
    prices = totals[1:] - totals[:-1]

    rank, uniqueness = most, np.maximum(last.uniqueness, least)
    if last.rank == 0:
        rank, uniqueness = _first_guess(correlation, freedom, least, prices)
    for _ in range(1 if last.rank else _FIRST_STEPS):
        if rank == 0:
            break
        root = np.sqrt(uniqueness)[:, None]
        values, axes = np.linalg.eigh(correlation / (root * root.T))
        # PCA takes the columns' own variances to be even, and finds factors that only mend that.
        excess = (values[::-1][:rank] - 1).clip(min=0)
        rank = int(np.sum(freedom / 2 * (excess - np.log1p(excess)) > prices[:rank]))
        loadings = root * axes[:, ::-1][:, :rank] * np.sqrt(excess[:rank])
        shared = np.square(loadings).sum(1)
        uniqueness = np.maximum(1 - shared, least)
    if rank == 0:
        return Covariance.diagonal(variance)
    total = uniqueness + shared
    return Covariance(variance * total, loadings / np.sqrt(total)[:, None])


def _first_guess(
    correlation: Floats, freedom: float, least: Floats, prices: Floats
) -> tuple[int, Floats]:
    """Return a rank that pays the factors' `prices`, and the columns' uniqueness, (D,)."""
    width, ranks = len(correlation), np.arange(1, len(prices) + 1)
    # Σ (λ - 1)⁴ bounds the largest eigenvalue, and costs a tenth as much.
    off_diagonal = correlation - np.eye(width)
    excess = math.sqrt(np.linalg.norm(off_diagonal @ off_diagonal))
    if freedom / 2 * (excess - math.log1p(excess)) <= prices[0]:
        return 0, np.ones(width)
    # Probabilistic PCA gives every rank's likelihood from the eigenvalues alone.
    values = np.linalg.eigvalsh(correlation)[::-1][: len(prices)].clip(min=least.mean())
    rest = ((width - values.cumsum()) / (width - ranks)).clip(min=least.mean())
    rises = -freedom / 2 * (np.log(values).cumsum() + (width - ranks) * np.log(rest))
    rises -= prices.cumsum()
    if rises.max() <= 0:
        return 0, np.ones(width)
    rank = int(rises.argmax()) + 1
    if freedom < 2 * width:
        return rank, np.maximum(rest[rank - 1], least)
    # The usual start, where the sample allows it: what the other columns leave unexplained.
    unexplained = 1 / np.linalg.inv(correlation + _LEAST_UNIQUENESS * np.eye(width)).diagonal()
    return rank, (unexplained * freedom / (freedom - width)).clip(least, 1)

"""Scales read off real-valued atoms before any matching. None depends on a column's units."""

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families._columns import NEGLIGIBLE, Columns
from torch_spahm.search.arrays import take, to_host
from torch_spahm.search.likelihoods.neighbours import nearest_elsewhere, some_rows

_NUM_PROBES = 128
_NUM_NEIGHBOURS = 4096
_NUM_SAMPLES = 512
_LEAST_ODDS = 0.1


def noise_scales(atoms: Tensor, owners: Tensor, columns: Columns) -> tuple[list[Tensor], Tensor]:
    """Return guesses at the noise variance, the likeliest first, and a floor under it: each (D,).

    Both come from how far atoms lie from their nearest neighbours in other clients, as a share of
    the columns' variance. Values that tie, such as a pixel's zeros, have a density that grows
    without bound as the noise vanishes, which would pay for shutting out every other value. So the
    floor rises with the odds of a column's median value.
    """
    close, typical = _typical_shares(_neighbour_shares(atoms, owners, columns))
    sample = sorted_sample(atoms)
    rounding = to_host(NEGLIGIBLE * columns.variance)[:, None]  # which k-means leaves on zeros
    ties = ((sample - sample[:, sample.shape[1] // 2, None]) ** 2 <= rounding).sum(1) - 1
    odds = (ties / (sample.shape[1] - ties)).clip(min=_LEAST_ODDS)
    floor = torch.as_tensor((close * odds).clip(min=NEGLIGIBLE), device=atoms.device)
    floor = floor.where(columns.varies, 1.0)
    guesses = [min(share, 1.0) for share in (2 * typical, 1.2 * close, 6 * typical)]
    variance = columns.variance
    return [floor.clamp(min=share) * variance for share in guesses], floor * variance


def _typical_shares(shares: np.ndarray) -> list[float]:
    """Return the first decile and the median of the shares that can be put down to noise."""
    inexact = shares[shares > 0]
    # Exact copies say nothing of the noise among the rest, unless the rest are plainly strangers.
    if len(inexact) == 0 or (len(inexact) < 0.75 * len(shares) and np.median(inexact) > 0.15):
        return [0.0, 0.0]
    return np.quantile(inexact, [0.1, 0.5]).tolist()


def _neighbour_shares(atoms: Tensor, owners: Tensor, columns: Columns) -> np.ndarray:
    """Return half the mean squared standardised distance to the nearest atom of another client."""
    weights = columns.variance.rsqrt() * columns.varies
    probes, others = (some_rows(atoms, n) for n in (_NUM_PROBES, _NUM_NEIGHBOURS))
    x, y = (take(atoms, rows).sub_(columns.mean).mul_(weights) for rows in (probes, others))
    own, near = nearest_elsewhere(x, y, owners[probes], owners[others])
    return ((x[own] - y[near]).square().sum(1) / (2 * columns.varies.sum())).cpu().numpy()


def sorted_sample(atoms: Tensor) -> np.ndarray:
    """Return some of each column's values in order, (D, n)."""
    sample = to_host(take(atoms, some_rows(atoms, _NUM_SAMPLES))).T.copy()
    sample.sort()
    return sample

"""Scales read off real-valued atoms before any matching. None depends on a column's units."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families._neighbours import nearest_elsewhere

_NUM_PROBES = 128
_NUM_NEIGHBOURS = 4096

NEGLIGIBLE = 1e-12
"""The smallest share of a column's variance that sums of squares still resolve."""


@dataclass(frozen=True)
class Columns:
    """Each column's moments, all (D,). One that never `varies` has variance 1."""

    mean: Tensor
    variance: Tensor
    kurtosis: Tensor
    varies: Tensor

    @classmethod
    def of(cls, atoms: Tensor) -> "Columns":
        # Measured from a real atom, a constant column is exactly zero.
        x = atoms - atoms[0]
        offset = x.mean(0)
        squares = x.sub_(offset).square_()
        variance, mean = squares.mean(0), atoms[0] + offset
        varies = variance > (1e-15 * mean).square() + 1e-130
        variance = torch.where(varies, variance, 1.0)
        varies |= ~varies.any()  # atoms that are all the same are copies, whatever their scale
        return cls(mean, variance, squares.div_(variance).square_().mean(0), varies)


def noise_scales(atoms: Tensor, owners: Tensor, columns: Columns) -> tuple[list[Tensor], Tensor]:
    """Return guesses at the noise variance, the likeliest first, and a floor under it: each (D,).

    Both come from how far atoms lie from their nearest neighbours in other clients, as a share of
    the columns' variance. Real noise has heavier tails than a Gaussian, and without a floor the
    best fit shuts the noisier copies out so as to shrink the variance of the rest.
    """
    shares = _neighbour_shares(atoms, owners, columns)
    close, typical = _typical_shares(shares)
    # A column that is nearly constant but for a few values is where that pays most...
    spikiness = (columns.kurtosis - 4).clamp(min=0)
    floor = (close * (0.1 + 4 * spikiness)).clamp(max=4)
    # ...and a few dozen atoms cannot show how long the tails are.
    few_atoms = 4 * min(close, 50 * close / len(atoms), 1 / len(atoms)) if shares.all() else 0.0
    floor = floor.clamp(min=max(few_atoms, NEGLIGIBLE))
    floor = torch.where(columns.varies, floor, 1.0)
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
    probes, others = (_spread(len(atoms), n, atoms.device) for n in (_NUM_PROBES, _NUM_NEIGHBOURS))
    x, y = ((atoms[rows] - columns.mean) * weights for rows in (probes, others))
    own, near = nearest_elsewhere(x, y, owners[probes], owners[others])
    return ((x[own] - y[near]).square().sum(1) / (2 * columns.varies.sum())).cpu().numpy()


def lone_outliers(atoms: Tensor) -> Tensor:
    """Flag, (N,), the few atoms that lie far from all others in some column.

    One of them would inflate the learned prior variance until distinct atoms looked alike.
    """
    num_atoms = len(atoms)
    gap = max(30, 3000 / num_atoms)  # among few atoms, wide gaps are ordinary
    sample = atoms[_spread(num_atoms, 512, atoms.device)].T.cpu().numpy()
    centre = np.sort(sample)[:, sample.shape[1] // 2]
    typical = np.sort(abs(sample - centre[:, None]))[:, sample.shape[1] // 2]
    low, high = atoms.amin(0).cpu().numpy(), atoms.amax(0).cpu().numpy()
    stretched = (typical > 0) & (np.maximum(high - centre, centre - low) > gap * typical)

    lone = np.zeros(num_atoms, dtype=bool)
    most = max(2, num_atoms // 20) if num_atoms > 5 else 1
    for column in np.flatnonzero(stretched).tolist():
        lone[_beyond_gap(atoms[:, column].cpu().numpy() - centre[column], gap, most)] = True
    return torch.from_numpy(lone & (lone.sum() <= most)).to(atoms.device)


def _beyond_gap(deviations: np.ndarray, gap: float, most: int) -> np.ndarray:
    """Return the rows `gap` times as far out as the bulk, unless they have company out there."""
    rows = np.argsort(-abs(deviations))[: most + 1]
    sizes = abs(deviations[rows])
    (cuts,) = np.nonzero((sizes[:-1] > gap * sizes[1:]) & (sizes[1:] > 0))
    rows = rows[: cuts[-1] + 1 if len(cuts) else 0]
    rows = rows[np.argsort(deviations[rows])]
    steps = np.diff(deviations[rows], prepend=-np.inf, append=np.inf)
    return rows[np.minimum(steps[:-1], steps[1:]) > 0.1 * abs(deviations[rows])]


def _spread(total: int, most: int, device: torch.device) -> Tensor:
    """Pick up to `most` of `total` rows, the same ones every time.

    `some_rows` draws other rows, so to use it here would change seeded results.
    """
    rows = np.arange(total)
    if total > most:
        # Not evenly spaced: that could pick the same position in every client.
        rows = np.random.default_rng(0).choice(total, most, replace=False)
    return torch.from_numpy(rows).to(device)

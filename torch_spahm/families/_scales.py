"""Scales read off real-valued atoms before any matching. None depends on a column's units."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.families._neighbours import nearest_elsewhere, some_rows

_NUM_PROBES = 128
_NUM_NEIGHBOURS = 4096
_NUM_SAMPLES = 512
_LEAST_ODDS = 0.1
_CLIENT_GAP = 4

NEGLIGIBLE = 1e-12
"""The smallest share of a column's variance that sums of squares still resolve."""


@dataclass(frozen=True)
class Columns:
    """Each column's moments, all (D,). One that never `varies` has variance 1."""

    mean: Tensor
    variance: Tensor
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
        return cls(mean, variance, varies)


def noise_scales(atoms: Tensor, owners: Tensor, columns: Columns) -> tuple[list[Tensor], Tensor]:
    """Return guesses at the noise variance, the likeliest first, and a floor under it: each (D,).

    Both come from how far atoms lie from their nearest neighbours in other clients, as a share of
    the columns' variance. Values that tie, such as a pixel's zeros, have a density that grows
    without bound as the noise vanishes, which would pay for shutting out every other value. So the
    floor rises with the odds of a column's median value.
    """
    close, typical = _typical_shares(_neighbour_shares(atoms, owners, columns))
    sample = _sorted_sample(atoms)
    ties = (sample == sample[:, sample.shape[1] // 2, None]).sum(1) - 1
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
    x, y = ((atoms[rows] - columns.mean) * weights for rows in (probes, others))
    own, near = nearest_elsewhere(x, y, owners[probes], owners[others])
    return ((x[own] - y[near]).square().sum(1) / (2 * columns.varies.sum())).cpu().numpy()


def lone_outliers(atoms: Tensor) -> Tensor:
    """Flag, (N,), the few atoms that lie far from all others in some column.

    One of them would inflate the learned prior variance until distinct atoms looked alike.
    """
    num_atoms = len(atoms)
    gap = max(30, 3000 / num_atoms)  # among few atoms, wide gaps are ordinary
    sample = _sorted_sample(atoms)
    centre = sample[:, sample.shape[1] // 2]
    typical = np.sort(abs(sample - centre[:, None]))[:, sample.shape[1] // 2]
    low, high = atoms.amin(0).cpu().numpy(), atoms.amax(0).cpu().numpy()
    stretched = (typical > 0) & (np.maximum(high - centre, centre - low) > gap * typical)

    lone = np.zeros(num_atoms, dtype=bool)
    most = max(2, num_atoms // 20) if num_atoms > 5 else 1
    for column in np.flatnonzero(stretched).tolist():
        lone[_beyond_gap(atoms[:, column].cpu().numpy() - centre[column], gap, most)] = True
    return torch.from_numpy(lone & (lone.sum() <= most)).to(atoms.device)


def _sorted_sample(atoms: Tensor) -> np.ndarray:
    """Return some of each column's values in order, (D, n)."""
    return np.sort(atoms[some_rows(atoms, _NUM_SAMPLES)].T.contiguous().cpu().numpy())


def _beyond_gap(deviations: np.ndarray, gap: float, most: int) -> np.ndarray:
    """Return the rows `gap` times as far out as the bulk, unless they have company out there."""
    rows = np.argsort(-abs(deviations))[: most + 1]
    sizes = abs(deviations[rows])
    (cuts,) = np.nonzero((sizes[:-1] > gap * sizes[1:]) & (sizes[1:] > 0))
    rows = rows[: cuts[-1] + 1 if len(cuts) else 0]
    rows = rows[np.argsort(deviations[rows])]
    steps = np.diff(deviations[rows], prepend=-np.inf, append=np.inf)
    return rows[np.minimum(steps[:-1], steps[1:]) > 0.1 * abs(deviations[rows])]


def far_clients(atoms: Tensor, sizes: np.ndarray) -> np.ndarray:
    """Flag, (J,), a few clients whose atoms, (N, D), lie far beyond all others' in a column.

    They were sent in other units or from another origin, and would swamp the prior variance.
    """
    far, starts = np.zeros(len(sizes), dtype=bool), sizes.cumsum() - sizes
    if (most := (len(sizes) - 1) // 2) == 0:
        return far
    # Each client has one say in the centre, however many atoms it holds.
    owners = np.arange(len(sizes)).repeat(sizes)
    counts = torch.as_tensor(sizes[:, None], device=atoms.device)
    centre = (sum_by_label(atoms, owners, len(sizes)) / counts).median(0).values
    squares = (atoms - centre).square_()
    reach = (sum_by_label(squares, owners, len(sizes)) / counts).cpu().numpy()
    ranked = np.sort(reach, axis=0)[::-1]
    gaps = (ranked[:most] > _CLIENT_GAP**2 * ranked[1 : most + 1]) & (ranked[1 : most + 1] > 0)
    for column in np.flatnonzero(gaps.any(0)).tolist():
        bulk = ranked[np.flatnonzero(gaps[:, column])[-1] + 1, column]
        beyond = (squares[:, column] > _CLIENT_GAP**2 * bulk).cpu().numpy()
        far |= np.add.reduceat(beyond, starts) >= np.maximum(sizes / 2, 3)  # not just an outlier
    return far & (far.sum() <= most)

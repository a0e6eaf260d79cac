"""Scales read off real-valued atoms before any matching. None depends on a column's units."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_NUM_PROBES = 128
_NUM_NEIGHBOURS = 4096
_FLOOR, _SPIKY_FLOOR, _CAP = 0.1, 1.0, 1.0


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
        return cls(mean, variance, squares.div_(variance).square_().mean(0), varies)


def noise_scales(atoms: Tensor, owners: Tensor, columns: Columns) -> tuple[list[Tensor], Tensor]:
    """Return guesses at the noise variance, and a floor under it, each (D,).

    Both come from how far atoms lie from their nearest neighbours in other clients, as a share
    of the columns' variance.
    """
    shares = _neighbour_shares(atoms, owners, columns)
    close, typical = np.quantile(shares, [0.1, 0.5]) if len(shares) else (0.0, 0.0)
    spikiness = (columns.kurtosis / 3 - 1).clamp(min=0)
    floor = (close * (_FLOOR + _SPIKY_FLOOR * spikiness)).clamp(1e-12, _CAP)
    floor = torch.where(columns.varies, floor, 1.0)
    guesses = [
        min(share, 1.0) for share in (2 * typical, 2 * close, 6 * typical)
    ]
    return [
        floor.clamp(min=share) * columns.variance for share in guesses
    ], floor * columns.variance


def _neighbour_shares(atoms: Tensor, owners: Tensor, columns: Columns) -> np.ndarray:
    """Return half the mean squared standardised difference to the nearest atom of another client.

    An atom with an exact copy says nothing of the noise among the rest, and is left out.
    """
    weights = columns.variance.rsqrt() * columns.varies
    probes, others = (_spread(len(atoms), n, atoms.device) for n in (_NUM_PROBES, _NUM_NEIGHBOURS))
    x, y = ((atoms[rows] - columns.mean) * weights for rows in (probes, others))
    distances = torch.addmm(y.square().sum(1), x, y.T, alpha=-2)
    distances.masked_fill_(owners[probes, None] == owners[others], torch.inf)
    least, nearest = distances.min(1)
    shares = (x - y[nearest]).square().sum(1) / (2 * columns.varies.sum().clamp(min=1))
    return shares[least.isfinite() & (shares > 0)].cpu().numpy()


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
    """Pick up to `most` of `total` rows, the same ones every time."""
    rows = np.arange(total)
    if total > most:
        # Not evenly spaced: that could pick the same position in every client.
        rows = np.random.default_rng(0).choice(total, most, replace=False)
    return torch.from_numpy(rows).to(device)

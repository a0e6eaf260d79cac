"""Atoms and clients that lie so far out that they would spoil a learned prior."""

import numpy as np
import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.families import Family, Gaussian, NormalInverseWishart, Product
from torch_spahm.families.product import split_atoms
from torch_spahm.search.arrays import Flags, Indices, fetch
from torch_spahm.search.likelihoods.scales import sorted_sample

_CLIENT_GAP = 4


def outliers(family: Family, atoms: Tensor) -> Flags:
    """Flag the atoms, (N, D) to (N,), that match nothing."""
    return _any_but_all([_lone_outliers(own) for own in _located(family, atoms)], len(atoms))


def far_clients(family: Family, atoms: Tensor, sizes: Indices) -> Flags:
    """Flag the consecutive clients of these sizes, (J,), that lie far from the rest."""
    return _any_but_all([_far_clients(own, sizes) for own in _located(family, atoms)], len(sizes))


def estimate_alone(family: Family, atoms: Tensor) -> Tensor:
    """Return the global atoms that stand for strays, (N, D), unmoved by a learned prior."""
    match family:
        case Gaussian() | NormalInverseWishart():
            return _values(family, atoms)
        case Product():
            return torch.cat([estimate_alone(*part) for part in split_atoms(family, atoms)], dim=1)
    return family.estimate(family.statistics(atoms))


def _located(family: Family, atoms: Tensor) -> list[Tensor]:
    """Return the groups of columns whose prior is placed and scaled by the atoms themselves."""
    match family:
        case Gaussian(prior_variance=None) | NormalInverseWishart(mean=None):
            return [_values(family, atoms)]
        case Product():
            return [own for part in split_atoms(family, atoms) for own in _located(*part)]
    return []


def _values(family: Family, atoms: Tensor) -> Tensor:
    return atoms[:, :-1] if isinstance(family, Gaussian) and family.weighted else atoms


def _any_but_all(groups: list[Flags], count: int) -> Flags:
    flags = np.any([np.zeros(count, dtype=bool), *groups], axis=0)
    return flags & ~flags.all()


def _lone_outliers(atoms: Tensor) -> Flags:
    """Flag, (N,), the few atoms that lie far from all others in some column.

    One of them would inflate the learned prior variance until distinct atoms looked alike.
    """
    num_atoms = len(atoms)
    gap = max(30, 3000 / num_atoms)  # among few atoms, wide gaps are ordinary
    sample = sorted_sample(atoms)
    centre = sample[:, sample.shape[1] // 2]
    typical = np.sort(abs(sample - centre[:, None]))[:, sample.shape[1] // 2]
    low, high = fetch(atoms.amin(0), atoms.amax(0))
    stretched = (typical > 0) & (np.maximum(high - centre, centre - low) > gap * typical)

    lone = np.zeros(num_atoms, dtype=bool)
    most = max(2, num_atoms // 20) if num_atoms > 5 else 1
    for column in np.flatnonzero(stretched).tolist():
        # Where most values tie, as the zeros that k-means leaves with its rounding on them, their
        # spread is no scale, and more than a couple of others are simply a sparse column's values.
        is_tied = 2 * len(np.unique(sample[column])) < sample.shape[1]
        deviations = atoms[:, column].cpu().numpy() - centre[column]
        lone[_beyond_gap(deviations, gap, min(most, 2) if is_tied else most)] = True
    return lone & (lone.sum() <= most)


def _beyond_gap(deviations: np.ndarray, gap: float, most: int) -> np.ndarray:
    """Return the rows `gap` times as far out as the bulk, unless they have company out there."""
    rows = np.argsort(-abs(deviations))[: most + 1]
    sizes = abs(deviations[rows])
    (cuts,) = np.nonzero((sizes[:-1] > gap * sizes[1:]) & (sizes[1:] > 0))
    rows = rows[: cuts[-1] + 1 if len(cuts) else 0]
    rows = rows[np.argsort(deviations[rows])]
    steps = np.diff(deviations[rows], prepend=-np.inf, append=np.inf)
    return rows[np.minimum(steps[:-1], steps[1:]) > 0.1 * abs(deviations[rows])]


def _far_clients(atoms: Tensor, sizes: Indices) -> Flags:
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

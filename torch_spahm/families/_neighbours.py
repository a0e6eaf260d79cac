"""Pairs of atoms that are probably copies, from which to guess the noise before any matching."""

import numpy as np
import torch
from torch import Tensor

_NUM_PROBES = 64
_NUM_CANDIDATES = 4096


def nearest_pairs(points: Tensor, owners: Tensor) -> Tensor:
    """Pair some of the points, (N, D), with their nearest in another client.

    Returns:
        (P, 2) rows, the closest pair first. P is 0 if there is only one client.
    """
    probes, others = some_rows(points, _NUM_PROBES), some_rows(points, _NUM_CANDIDATES)
    own, near = nearest_elsewhere(points[probes], points[others], owners[probes], owners[others])
    return torch.stack([probes[own], others[near]], dim=1)


def nearest_elsewhere(
    x: Tensor, y: Tensor, x_owners: Tensor, y_owners: Tensor
) -> tuple[Tensor, Tensor]:
    """Return rows of `x`, (n, D), and their nearest of another owner in `y`, (m, D): both (P,)."""
    distances = torch.cdist(x, y).masked_fill_(x_owners[:, None] == y_owners, torch.inf)
    least, nearest = distances.min(1)
    closest_first = least.argsort(stable=True)[: int(least.isfinite().sum())]
    return closest_first, nearest[closest_first]


def likely_copies(atoms: Tensor, owners: Tensor) -> list[Tensor]:
    """Return a cautious and a generous set of pairs, each (P, 2), or none for a single client."""
    centred = atoms - atoms.mean(0)
    pairs = nearest_pairs(centred / centred.square().mean(0).sqrt().clamp(min=1e-100), owners)
    return [pairs[: (len(pairs) + 1) // 2], pairs] if len(pairs) else []


def some_rows(table: Tensor, most: int) -> Tensor:
    """Pick up to `most` rows, the same ones every time."""
    if len(table) <= most:
        return torch.arange(len(table), device=table.device)
    rows = np.random.default_rng(0).choice(len(table), most, replace=False)
    return torch.from_numpy(np.sort(rows)).to(table.device)

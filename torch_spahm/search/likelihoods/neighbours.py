"""Pairs of atoms that are probably copies, from which to guess the noise before any matching."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from torch_spahm.search.arrays import arange, as_tensor, library, working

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
    x, y, x_owners, y_owners = map(working, (x, y, x_owners, y_owners))
    xp, rows = library(x), arange(len(x), x)
    squares = (-2 * x) @ y.T
    squares += xp.einsum("nd,nd->n", y, y)
    squares[x_owners[:, None] == y_owners] = np.inf
    nearest = squares.argmin(1)
    least = squares[rows, nearest] + xp.einsum("nd,nd->n", x, x)
    closest_first = xp.argsort(least, stable=True)[: int((least < np.inf).sum())]
    return as_tensor(closest_first), as_tensor(nearest[closest_first])


def likely_copies(atoms: Tensor, owners: Tensor) -> list[Tensor]:
    """Return a cautious and a generous set of pairs, each (P, 2), or none for a single client."""
    centred = atoms - atoms.mean(0)
    pairs = nearest_pairs(centred / centred.square().mean(0).sqrt().clamp(min=1e-100), owners)
    return [pairs[: (len(pairs) + 1) // 2], pairs] if len(pairs) else []


def some_rows(table: Tensor, most: int) -> Tensor:
    """Pick up to `most` rows, the same ones every time."""
    if len(table) <= most:
        return torch.arange(len(table), device=table.device)
    return torch.tensor(_sample(len(table), most), device=table.device)


@lru_cache(maxsize=16)
def _sample(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))

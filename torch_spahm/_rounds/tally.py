"""Counting labels over all the sites, as a sum, without naming any.

This is an invertible Bloom table (Goodrich and Mitzenmacher 2011). A label stands as a fingerprint,
keyed by a salt that the server lacks, so that it cannot try out guesses.
"""

import hashlib
import hmac
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_BITS = 20  # so that sums of squares stay exact in float64
SHAPE = (3, 128, 4)
"""Three tables, whose cells sum people, fingerprints, their squares, and rows. It fits 300."""


def fingerprint(label: str, salt: bytes) -> int:
    return int.from_bytes(hmac.digest(salt, label.encode(), "sha256")[:4]) % 2**_BITS


def tally(counts: Mapping[int, tuple[int, int]]) -> Tensor:
    """Return a site's summand, given the people, capped at a few, and the rows by fingerprint."""
    tables = np.zeros(SHAPE, np.int64)
    for mark, (people, rows) in counts.items():
        tables[_cells(mark)] += people, people * mark, people * mark**2, rows
    return torch.from_numpy(tables)


def read_tally(total: Tensor) -> dict[int, tuple[int, int]]:
    """Return the people and the rows by fingerprint, as far as the total can be taken apart."""
    tables = total.long().numpy(force=True).astype(object)
    found: dict[int, tuple[int, int]] = {}
    while True:
        people, marks, squares, _ = tables.transpose(2, 0, 1)
        # The fingerprints in a cell have no variance only if they are all one.
        alone = np.argwhere((people > 0) & (people * squares == marks**2))
        if not len(alone):
            return found
        cell = tables[tuple(alone[0])].copy()
        if (mark := cell[1] // cell[0]) in found:
            return found  # no sites' tables add up to this
        found[mark] = cell[0], cell[3]
        tables[_cells(mark)] -= cell


def _cells(mark: int) -> tuple[list[int], list[int]]:
    places = hashlib.sha256(str(mark).encode()).digest()[: SHAPE[0]]
    return [*range(SHAPE[0])], [place % SHAPE[1] for place in places]

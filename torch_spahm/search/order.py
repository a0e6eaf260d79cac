"""An order of clients and atoms that depends on their values alone."""

import numpy as np
from torch import Tensor

from torch_spahm.search.arrays import Indices, to_host
from torch_spahm.search.clients import Clients


def canonical_order(atoms: Tensor, clients: Clients) -> tuple[Indices, Clients, Indices]:
    """Sort each client's atoms, (N, D), and then the clients.

    Returns:
        The rows in that order, (N,), the non-empty clients in that order, and those rows' ranks,
        (N,), which are equal for equal atoms.
    """
    ranks = _ranks(atoms)
    rows = np.argsort(clients.owners * len(ranks) + ranks)
    keys, ends = ranks[rows].astype(">i8"), clients.offsets.tolist()  # whose bytes sort as they do
    occupied = np.flatnonzero(clients.sizes).tolist()
    order = np.array(sorted(occupied, key=lambda each: keys[ends[each] : ends[each + 1]].tobytes()))
    rows = rows[clients.rows_of(order)]
    return rows, Clients(clients.sizes[order]), ranks[rows]


def _ranks(atoms: Tensor) -> Indices:
    """Rank the rows lexicographically, (N,), with equal rows equal. One column usually does."""
    ranks = np.zeros(len(atoms), dtype=np.int64)
    for column in range(atoms.shape[1]):
        within = np.unique(to_host(atoms[:, column]), return_inverse=True)[1]
        ranks = (
            np.unique(ranks * len(ranks) + within, return_inverse=True)[1]
            if ranks.any()
            else within
        )
        if ranks.max() == len(ranks) - 1:
            break
    return ranks

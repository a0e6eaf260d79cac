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
    groups = np.split(rows, clients.sizes[clients.sizes > 0].cumsum()[:-1])
    groups.sort(key=lambda group: ranks[group].tolist())
    rows = np.concatenate(groups)
    return rows, Clients(np.array([len(group) for group in groups])), ranks[rows]


def _ranks(atoms: Tensor) -> Indices:
    """Rank the rows lexicographically, (N,), with equal rows equal. One column usually does."""
    ranks = np.zeros(len(atoms), dtype=np.int64)
    for column in atoms.T:
        within = np.unique(to_host(column), return_inverse=True)[1]
        ranks = (
            np.unique(ranks * len(ranks) + within, return_inverse=True)[1]
            if ranks.any()
            else within
        )
        if ranks.max() == len(ranks) - 1:
            break
    return ranks

"""An order of clients and atoms that depends on their values alone."""

import numpy as np
from torch import Tensor

from torch_spahm.search.clients import Indices, consecutive, to_host


def canonical_rows(atoms: Tensor, owners: Indices) -> tuple[Indices, Indices]:
    """Sort each client's atoms, (N, D), and then the clients.

    Returns:
        The rows in that order, (N,), and the sizes of the non-empty clients in that order.
    """
    ranks = _ranks(atoms)
    rows = np.argsort(owners * len(ranks) + ranks)
    sizes = np.bincount(owners)
    clients = np.split(rows, sizes[sizes > 0].cumsum()[:-1])
    clients.sort(key=lambda client: ranks[client].tolist())
    return np.concatenate(clients), np.array([len(client) for client in clients])


def shuffled_rows(sizes: Indices, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Shuffle consecutive clients of these sizes. Return the rows and the sizes, as above."""
    order = rng.permutation(len(sizes))
    return consecutive((sizes.cumsum() - sizes)[order], sizes[order]), sizes[order]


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

"""The best assignment of each client's atoms to distinct blocks, for a batch of clients."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from torch_spahm.search.clients import Floats, Indices, send, to_host


def assign(gains: Tensor, real: np.ndarray) -> tuple[Indices, Floats]:
    """Maximise each client's total gain, with at most one atom in a column.

    Args:
        gains: (c, n, L + 1) on any device. The last column is the gain of opening a new block,
            which any number of atoms may do.
        real: (c, n) false on padding.

    Returns:
        Each atom's column, or -1 for a new block, and its gain there: both (c, n).
    """
    joining, opening = gains[..., :-1], gains[..., -1:]
    best, columns = map(to_host, joining.max(-1))
    alone = to_host(opening)[..., 0]
    columns = np.where(real & (best > alone), columns, -1)
    values = np.maximum(best, alone)

    # Where no two atoms want the same column, each one's favourite is the optimum.
    ordered = np.sort(columns, axis=1)
    colliding = np.flatnonzero(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(1))
    if len(colliding) == 0:
        return columns, values

    # Measured from opening and clamped at zero, a column that no atom gains from can be left out.
    chosen = send(colliding, gains)
    surplus = (joining[chosen] - opening[chosen]).clamp_(min=0)
    wanted = surplus.amax(1) > 0
    pruned = to_host(surplus.transpose(1, 2)[wanted])
    owners, candidates = np.nonzero(to_host(wanted))
    bounds = np.searchsorted(owners, np.arange(len(colliding) + 1)).tolist()
    sizes = real.sum(1).tolist()
    columns[colliding], values[colliding] = -1, alone[colliding]
    for client, start, stop in zip(colliding.tolist(), bounds, bounds[1:], strict=False):
        table = pruned[start:stop, : sizes[client]]
        blocks, atoms = linear_sum_assignment(table, maximize=True)
        won = table[blocks, atoms]
        columns[client, atoms] = np.where(won > 0, candidates[start:stop][blocks], -1)
        values[client, atoms] += won
    return columns, values

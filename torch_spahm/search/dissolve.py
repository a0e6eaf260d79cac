"""Dissolve: give up a block, and rematch each of its atoms elsewhere."""

import numpy as np

from torch_spahm.search.clients import to_host
from torch_spahm.search.state import State, joining_gains, open_blocks, with_empty_block
from torch_spahm.search.transfer import transfer

# A larger block is worth giving up only for a twin, which `merge` finds for less.
_LARGEST = 12


def dissolve(state: State) -> State:
    """Try sending each small block's atoms to the best blocks that their clients have left free."""
    clients, num_blocks = state.clients, len(state.counts)
    rows = np.flatnonzero(state.counts[state.labels] <= _LARGEST)
    columns, counts = with_empty_block(state.blocks, state.counts)
    targets = np.empty_like(state.labels)
    for batch in clients.padded(rows, np.bincount(clients.owners[rows]), len(columns)):
        owners = clients.owners[batch.rows[:, 0]]
        seated = np.repeat(np.arange(len(owners)), clients.sizes[owners])
        prior_gains = np.tile(state.prior.gains[counts], (len(owners), 1))
        prior_gains[seated, state.labels[clients.rows_of(owners)]] = -np.inf
        gains = joining_gains(state.family, batch.statistics, columns, prior_gains)
        targets[batch.rows[batch.real]] = to_host(gains.max(-1).indices)[batch.real]
    targets = np.where(targets[rows] < num_blocks, targets[rows], -1)
    return transfer(state, rows, open_blocks(targets, num_blocks))

"""Dissolve: give up a block, and rematch each of its atoms elsewhere."""

import numpy as np

from torch_spahm.search.clients import to_host
from torch_spahm.search.state import State, joining_gains, open_blocks, with_empty_block
from torch_spahm.search.transfer import transfer


def dissolve(state: State) -> State:
    """Try sending each block's atoms to the best blocks that their clients have left free."""
    clients, num_blocks = state.clients, len(state.counts)
    columns, counts = with_empty_block(state.blocks, state.counts)
    targets = np.empty_like(state.labels)
    for batch in clients.batches(len(columns)):
        taken = np.tile(state.prior.gains[counts], (len(batch.rows), 1))
        np.put_along_axis(taken, state.labels[batch.rows], -np.inf, axis=1)
        gains = joining_gains(state.family, batch.statistics, columns, taken)
        targets[batch.rows[batch.real]] = to_host(gains.argmax(-1))[batch.real]
    targets = open_blocks(np.where(targets < num_blocks, targets, -1), num_blocks)
    return transfer(state, np.arange(len(targets)), targets)

"""Merge: pour a block into the one that explains its atoms best."""

import numpy as np

from torch_spahm.search.clients import Clients, send, to_host
from torch_spahm.search.state import State
from torch_spahm.search.transfer import transfer


def merge(state: State) -> State:
    """Try each block with its nearest. An atom whose client is in both stays behind."""
    num_blocks = len(state.counts)
    if num_blocks < 2:
        return state
    # The average of a block's statistics stands for its typical atom.
    typical = Clients(state.blocks / state.blocks[:, :1], np.ones(num_blocks, dtype=np.int64))
    nearest = np.empty(num_blocks, dtype=np.int64)
    for batch in typical.batches(num_blocks):
        fit = state.family.log_predictive(batch.statistics[:, 0], state.blocks)
        fit.scatter_(1, send(batch.rows, fit), -np.inf)
        nearest[batch.rows[:, 0]] = to_host(fit.argmax(1))
    targets = nearest[state.labels]
    rows = np.flatnonzero(~state.is_seated(state.clients.owners, targets))
    return transfer(state, rows, targets[rows])

"""The one test that all non-local moves pass: does the log joint rise?"""

import numpy as np

from torch_spahm._moments import sum_by_label
from torch_spahm.search.clients import Indices, send, take
from torch_spahm.search.state import MIN_GAIN, State


def transfer(state: State, rows: Indices, targets: Indices) -> State:
    """Carry out the proposals that raise the log joint. Return `state` itself if none does.

    The atoms that leave one block make one proposal. The log joint is a sum over blocks, so
    proposals that touch different blocks are judged, and made, independently.

    Args:
        rows: (K,) the atoms to move.
        targets: (K,) their new blocks, where their clients have no atom. Labels from L up are new
            blocks, each for one proposal only.
    """
    if len(rows) == 0:
        return state
    clients, num_blocks = state.clients, len(state.counts)
    sources = state.labels[rows]
    span = int(targets.max()) + 1
    keys, parcel, sizes = np.unique(
        sources * span + targets, return_inverse=True, return_counts=True
    )
    origins, destinations = np.divmod(keys, span)
    parcels = sum_by_label(take(clients.statistics, rows), parcel, len(keys))

    exists = destinations < num_blocks
    hosts = np.where(exists, destinations, 0)
    grown = take(state.blocks, hosts) * send(exists, parcels).unsqueeze(1) + parcels
    arriving = state.score(grown, state.counts[hosts] * exists + sizes)
    arriving -= np.where(exists, state.scores[hosts], 0)

    staying = state.counts - np.bincount(sources, minlength=num_blocks)
    shrunk = state.blocks - sum_by_label(parcels, origins, num_blocks)
    leaving = state.score(shrunk * send(staying > 0, shrunk).unsqueeze(1), staying) - state.scores
    rises = leaving + np.bincount(origins, arriving, minlength=num_blocks)

    accepted = _disjoint(rises, origins, destinations)[sources]
    if not accepted.any():
        return state
    labels = state.labels.copy()
    labels[rows[accepted]] = targets[accepted]
    moved = state.relabel(labels)
    return moved if moved.log_joint > state.log_joint + MIN_GAIN else state


def _disjoint(rises: np.ndarray, origins: Indices, destinations: Indices) -> np.ndarray:
    """Flag, best first, the rising proposals that share no block with a better one: (L,)."""
    accepted = np.zeros(len(rises), dtype=bool)
    bounds = np.searchsorted(origins, np.arange(len(rises) + 1))
    used: set[int] = set()
    for source in np.argsort(-rises, kind="stable")[: np.count_nonzero(rises > MIN_GAIN)].tolist():
        touched = {source, *destinations[bounds[source] : bounds[source + 1]].tolist()}
        if used.isdisjoint(touched):
            used |= touched
            accepted[source] = True
    return accepted

"""Combine: take from each of two partitions the parts that it got right."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from torch_spahm.search.clients import send
from torch_spahm.search.state import MIN_GAIN, State


def combine(state: State, other: State) -> State:
    """Adopt the blocks of `other`, which has the same likelihood, wherever they score higher.

    Blocks that share atoms link up into regions, which both partitions cover exactly. The log
    joint is a sum over blocks, so each region is settled on its own. Returns `state` if none is.
    """
    ours, size = len(state.counts), len(state.counts) + len(other.counts)
    links = (state.labels, ours + other.labels)
    graph = coo_array((np.ones(len(state.labels)), links), shape=(size, size))
    _, regions = connected_components(graph, directed=False)
    scores = np.append(-state.scores, state.score(other.blocks, other.counts))
    adopted = (np.bincount(regions, scores) > MIN_GAIN)[regions[state.labels]]
    if not adopted.any():
        return state
    statistics = other.statistics.where(send(adopted[:, None], state.blocks), state.statistics)
    return state.relabel(np.where(adopted, links[1], links[0]), statistics)

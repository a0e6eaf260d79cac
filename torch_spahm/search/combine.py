"""Combine: take from each of two partitions the parts that it got right."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from torch_spahm.search.arrays import fetch, library, send
from torch_spahm.search.state import MIN_GAIN, State


def combine(state: State, other: State) -> State:
    """Adopt the blocks of `other`, which has the same likelihood, wherever they score higher.

    Blocks that share atoms link up into regions, which both partitions cover exactly. The log
    joint is a sum over blocks, so each region is settled on its own. Returns `state` if none is.
    """
    ours, size = len(state.counts), len(state.counts) + len(other.counts)
    terms = -state.scores, state.score(other.blocks, other.counts)
    own, theirs, *scores = fetch(state.labels, ours + other.labels, *terms)
    graph = coo_array((np.ones(len(own)), (own, theirs)), shape=(size, size))
    _, regions = connected_components(graph, directed=False)
    adopted = (np.bincount(regions, np.concatenate(scores)) > MIN_GAIN)[regions[own]]
    if not adopted.any():
        return state
    where, flags = library(state.labels).where, send(adopted, state.labels)
    statistics = where(flags[:, None], other.statistics, state.statistics)
    return state.relabel(where(flags, ours + other.labels, state.labels), statistics, size)

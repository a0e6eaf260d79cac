"""The few blocks that each atom is likeliest to join."""

import torch
from scipy.spatial import KDTree

from torch_spahm.search.arrays import (
    Array,
    arange,
    chunk_rows,
    full,
    in_threads,
    library,
    on_host,
    slices,
)
from torch_spahm.search.largest import largest
from torch_spahm.search.likelihoods.base import Likelihood

# A k-d tree beats the matrix product on a CPU when the blocks outnumber its cells, 2ᵈ, this well.
_BLOCKS_PER_CELL = 8
_LEAST_FOR_TREE = 2048
_LEAST_ROWS = 256  # for the matrix product and the selection to run at speed
_MOST_SCORES = 2**23


def nearest_blocks(
    likelihood: Likelihood,
    rows: Array,
    blocks: Array,
    prior_gains: Array,
    count: int,
    exhaustive: bool = False,
) -> Array:
    """Return up to `count` of the blocks, (L, S), for each of n atoms: (n, k).

    Unless that is all of them, they come best first.

    Args:
        prior_gains: (L,) the prior's part of the gain at each block.
        exhaustive: Whether to score every pair even where a spatial index would be faster.
    """
    if count >= len(blocks):
        return library(rows).tile(arange(len(blocks), rows), (len(rows), 1))
    if not exhaustive and is_indexed(likelihood, blocks):
        points, centres = likelihood.positions(rows, blocks)
        tree = KDTree(centres, balanced_tree=False)
        return tree.query(points, count, workers=torch.get_num_threads())[1].reshape(-1, count)
    rank = likelihood.ranking(blocks, prior_gains)
    size = max(chunk_rows(blocks, len(blocks)), min(_LEAST_ROWS, _MOST_SCORES // len(blocks)))
    found = full((len(rows), count), 0, rows)

    def fill(share: slice) -> None:
        for own in slices(share.stop, size, share.start):
            found[own] = largest(rank(rows[own]), count)

    if likelihood.is_thread_safe and on_host(rows):
        # A score costs a few columns' worth to rank, and a matrix product little for each column.
        in_threads(fill, len(rows), len(blocks) * (2 + blocks.shape[1] // 16))
    else:
        fill(slice(0, len(rows)))
    return found


def is_indexed(likelihood: Likelihood, blocks: Array) -> bool:
    """Whether a spatial index finds these blocks' atoms, which may miss a few."""
    if likelihood.num_dimensions is None:
        return False
    return len(blocks) >= max(_LEAST_FOR_TREE, _BLOCKS_PER_CELL * 2**likelihood.num_dimensions)

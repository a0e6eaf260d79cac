"""The few blocks that each atom is likeliest to join."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from torch_spahm._compiled import compiled
from torch_spahm.families._likelihood import Likelihood, chunk_rows
from torch_spahm.search.clients import Floats, Indices, to_host

# A k-d tree beats the matrix product on a CPU when the blocks outnumber its cells, 2ᵈ, this well.
_BLOCKS_PER_CELL = 8
_LEAST_FOR_TREE = 2048
_LEAST_ROWS = 64  # for the matrix product to run at speed


def nearest_blocks(
    likelihood: Likelihood,
    rows: Indices,
    blocks: Tensor,
    prior_gains: Floats,
    count: int,
    exhaustive: bool = False,
) -> Indices:
    """Return up to `count` of the blocks, (L, S), for each of n atoms: (n, k).

    Unless that is all of them, they come best first.

    Args:
        prior_gains: (L,) the prior's part of the gain at each block.
        exhaustive: Whether to score every pair even where a spatial index would be faster.
    """
    if count >= len(blocks):
        return np.tile(np.arange(len(blocks)), (len(rows), 1))
    if not exhaustive and is_indexed(likelihood, blocks):
        points, centres = likelihood.positions(rows, blocks)
        tree = KDTree(centres, balanced_tree=False)
        return tree.query(points, count, workers=torch.get_num_threads())[1].reshape(-1, count)
    rank = likelihood.ranking(blocks, prior_gains)
    size = max(chunk_rows(likelihood.working_device, len(blocks)), _LEAST_ROWS)
    chunks = [rows[start : start + size] for start in range(0, len(rows), size)]
    if likelihood.working_device.type == "cuda":
        found = torch.cat([rank(own).topk(count).indices.int() for own in chunks])
        return to_host(found).astype(np.int64)
    return np.concatenate([_largest(rank(own).detach().numpy(), count) for own in chunks])


def is_indexed(likelihood: Likelihood, blocks: Tensor) -> bool:
    """Whether a spatial index finds these blocks' atoms, which may miss a few."""
    if likelihood.num_dimensions is None:
        return False
    return len(blocks) >= max(_LEAST_FOR_TREE, _BLOCKS_PER_CELL * 2**likelihood.num_dimensions)


@compiled()
def _largest(scores: Floats, count: int) -> Indices:
    """Do as `torch.topk` along the rows, (n, L) to (n, count), in a tenth of its time on a CPU."""
    found, values = np.empty((len(scores), count), np.int64), np.empty(count)
    for row in range(len(scores)):
        own, columns, least = scores[row], found[row], -np.inf
        for place in range(count):
            values[place], columns[place] = -np.inf, place
        for column in range(len(own)):
            if own[column] > least or column < count:
                place = min(column, count - 1)
                while place > 0 and values[place - 1] < own[column]:
                    values[place], columns[place] = values[place - 1], columns[place - 1]
                    place -= 1
                values[place], columns[place] = own[column], column
                least = values[count - 1]
    return found

"""Which atom a client has in a block. Throughout, `owners` and `labels` are (N,), as in `State`."""

import numpy as np
import torch
from torch import Tensor

from torch_spahm._compiled import compiled
from torch_spahm.search.arrays import Indices, twin


@compiled()
def _find_holders(owners: Indices, labels: Indices, blocks: Indices, count: int) -> Indices:
    found, holders, start = np.empty_like(blocks), np.full(count, -1), 0
    while start < len(owners):
        end = start
        while end < len(owners) and owners[end] == owners[start]:
            holders[labels[end]] = end
            end += 1
        for row in range(start, end):
            for choice in range(blocks.shape[1]):
                found[row, choice] = holders[np.uintp(blocks[row, choice])]
        for row in range(start, end):
            holders[labels[row]] = -1
        start = end
    return found


@twin(_find_holders)
def find_holders(owners: Tensor, labels: Tensor, blocks: Tensor, count: int) -> Tensor:
    """Return the atom that each atom's own client has in each of its `blocks`, or -1: (N, k).

    There are `count` blocks in all.
    """
    held, rows = (owners * count + labels).sort()
    wanted = owners[:, None] * count + blocks
    places = torch.searchsorted(held, wanted).clamp_(max=len(held) - 1)
    return rows[places].where(held[places] == wanted, -1)

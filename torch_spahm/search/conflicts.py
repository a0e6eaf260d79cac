"""The blocks that groups of proposals touch, and which groups can go ahead side by side."""

import numpy as np
import torch
from torch import Tensor

from torch_spahm._compiled import compiled
from torch_spahm.search.arrays import Flags, Indices, arange, twin

_ROUNDS = 3


@compiled()
def _list_entries(
    groups: Indices, sources: Indices, targets: Indices, num_groups: int, span: int
) -> tuple[Indices, Indices, Indices, Indices]:
    heads, links = np.full(num_groups, -1), np.empty(len(groups), np.int64)
    for move in range(len(groups)):
        links[move], heads[groups[move]] = heads[groups[move]], move
    owners, touched = np.empty(2 * len(groups), np.int64), np.empty(2 * len(groups), np.int64)
    entries, latest, end = np.empty((2, len(groups)), np.int64), np.full(span, -1), 0
    for group in range(num_groups):
        move, start = heads[group], end
        while move >= 0:
            for side in range(2):
                block = targets[move] if side else sources[move]
                if latest[block] < start:
                    latest[block], owners[end], touched[end] = end, group, block
                    end += 1
                entries[side, move] = latest[block]
            move = links[move]
    return owners[:end], touched[:end], entries[0], entries[1]


@twin(_list_entries)
def list_entries(
    groups: Tensor, sources: Tensor, targets: Tensor, num_groups: int, span: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """List each block, below `span`, that each group touches with its moves, (K,), by group.

    Returns:
        The entries' groups and blocks, both (E,), and the entries that each move leaves and
        joins, both (K,). On a device E is 2K, and spare entries are of the empty block `span`.
    """
    keys, order = torch.cat([groups * span + sources, groups * span + targets]).sort()
    numbers = (keys.diff(prepend=keys[:1]) > 0).cumsum(0)
    owners = torch.zeros_like(keys).scatter_(0, numbers, keys // span)
    touched = torch.full_like(keys, span).scatter_(0, numbers, keys % span)
    left, joined = numbers.scatter(0, order, numbers).chunk(2)
    return owners, touched, left, joined


@compiled()
def _compatible(
    order: Indices,
    wanted: Flags,
    owners: Indices,
    blocks: Indices,
    leavers: Indices,
    counts: Indices,
    sharing: bool,
) -> Flags:
    accepted, bounds = np.zeros(len(wanted), np.bool_), np.zeros(len(wanted) + 1, np.int64)
    for group in owners:
        bounds[group + 1] += 1
    for group in range(len(wanted)):
        bounds[group + 1] += bounds[group]
    is_used, left = np.zeros(len(counts), np.bool_), np.zeros(len(counts), np.int64)
    for group in order:
        entries, fits = range(bounds[group], bounds[group + 1]), wanted[group]
        for entry in entries:
            block = blocks[entry]
            if fits and block >= 0 and is_used[block]:
                fits = sharing and 2 * (left[block] + leavers[entry]) < counts[block]
        accepted[group] = fits
        for entry in entries:
            block = blocks[entry]
            if fits and block >= 0:
                is_used[block] = True
                left[block] += leavers[entry]
    return accepted


@twin(_compatible)
def compatible(
    order: Tensor,
    wanted: Tensor,
    owners: Tensor,
    blocks: Tensor,
    leavers: Tensor,
    counts: Tensor,
    sharing: bool,
) -> Tensor:
    """Flag the `wanted` groups, (P,), that may go ahead beside those before them in `order`.

    With `sharing`, a block may serve many groups as long as most of its atoms stay put. A device
    settles many groups in each of a few rounds, and leaves out any that are then still in doubt.

    Args:
        order: All the groups on a device, and at least the wanted ones on the host.
        owners: (E,) each entry's group.
        blocks: (E,) its block, or -1 for a new one, which no other group touches.
        leavers: (E,) how many atoms the group takes out of it.
        counts: (L,) the blocks' sizes.
    """
    ranks = order.scatter(0, order, arange(len(order), order))
    queue = (blocks * len(order) + ranks[owners]).argsort()
    owners, blocks, leavers = owners[queue], blocks[queue], leavers[queue]
    starts, room = torch.searchsorted(blocks, blocks), (counts[blocks] - 2 * leavers) * sharing
    loads, is_old = torch.stack([torch.ones_like(leavers), 2 * leavers]), blocks >= 0

    def clear_of(rivals: Tensor) -> Tensor:
        """Flag the wanted groups that fit beside all the earlier of the `rivals`."""
        own = loads * rivals[owners]
        ahead = own.cumsum(1) - own
        users, gone = ahead - ahead[:, starts]
        blocked = is_old & (users > 0) & (gone >= room)
        return wanted & (torch.zeros_like(order).index_add_(0, owners, blocked.long()) == 0)

    # Those that fit beside all that may yet go ahead are sure to, and they rule others out.
    accepted = clear_of(wanted)
    for _ in range(_ROUNDS - 1):
        accepted = clear_of(clear_of(accepted))
    return accepted

"""The one test that all moves pass: does the log joint rise?"""

from dataclasses import dataclass

import numpy as np
import torch

from torch_spahm._compiled import compiled
from torch_spahm._moments import sum_by_label
from torch_spahm.search.clients import Flags, Indices, send, take
from torch_spahm.search.state import MIN_GAIN, State, with_empty_block


@dataclass(frozen=True)
class Proposals:
    """Moves of K atoms, in groups that stand or fall together. Each field is (K,).

    Attributes:
        rows: The atoms. One may be in several groups only if they all leave its block.
        targets: Their new blocks. Labels from L up are new blocks, each for one group only.
        groups: Any numbers that are equal within a group.
        displaced: The atom of the same client, and the same group, that leaves the target, or -1.
    """

    rows: Indices
    targets: Indices
    groups: Indices
    displaced: Indices

    @classmethod
    def by_block(cls, state: State, rows: Indices, targets: Indices) -> "Proposals":
        """Group the atoms that leave one block, for blocks where their clients have no atom."""
        return cls(rows, targets, state.labels[rows], np.full(len(rows), -1))


class Appraisal:
    """What each of P groups of proposals would do to a state, if it alone were carried out.

    Attributes:
        rises: (P,) the rise in the log joint.
        growths: (P,) the rise in the number of blocks.
    """

    def __init__(self, state: State, proposals: Proposals) -> None:
        self._state, self._proposals = state, proposals
        rows, targets, num_blocks = proposals.rows, proposals.targets, len(state.counts)
        self._groups = groups = np.unique(proposals.groups, return_inverse=True)[1]
        blocks = with_empty_block(state.blocks)
        hosts, swaps = take(blocks, targets.clip(max=num_blocks)), proposals.displaced >= 0
        if swaps.any():
            leaving = take(state.statistics, proposals.displaced.clip(min=0))
            hosts -= leaving * send(swaps[:, None], hosts)
        self._arriving = state.likelihood.joining(rows, hosts)

        # One entry for each block that a group touches, in the order of the groups.
        span = max(num_blocks, int(targets.max()) + 1)
        keys = np.append(groups * span + state.labels[rows], groups * span + targets)
        keys, entries = np.unique(keys, return_inverse=True)
        owners, self._touched = np.divmod(keys, span)
        self._bounds = np.searchsorted(owners, np.arange(owners[-1] + 2))
        self._leavers, joiners = (
            np.bincount(half, minlength=len(keys)) for half in entries.reshape(2, -1)
        )
        self._sizes = np.pad(state.counts, (0, span - num_blocks))

        existing, before = self._touched.clip(max=num_blocks), self._sizes[self._touched]
        after = before + joiners - self._leavers
        changes = torch.cat([-take(state.statistics, rows), self._arriving])
        changed = take(blocks, existing) + sum_by_label(changes, entries, len(keys))
        changed *= send(after[:, None] > 0, changed)
        rises = state.score(changed, after) - np.append(state.scores, 0)[existing]
        self.rises = np.bincount(owners, rises)
        self.growths = np.bincount(owners, np.sign(after) - np.sign(before)).astype(np.int64)

    def best(self, wanted: Flags, sharing: bool) -> Indices:
        """Return, best first, the `wanted` groups, (P,), that no better one is in the way of.

        Without `sharing`, they touch different blocks, so their rises add up exactly.
        """
        order = np.flatnonzero(wanted)
        order = order[np.argsort(-self.rises[order], kind="stable")]
        entries = self._bounds, self._touched, self._leavers
        return order[_compatible(order, *entries, self._sizes, sharing)]

    def carry_out(self, chosen: Indices) -> State:
        state, proposals = self._state, self._proposals
        moving = np.flatnonzero(np.isin(self._groups, chosen, kind="table"))
        labels, rows = state.labels.copy(), proposals.rows[moving]
        labels[rows] = proposals.targets[moving]
        arriving = take(self._arriving, moving)
        return state.relabel(labels, state.statistics.index_copy(0, send(rows, arriving), arriving))


def transfer(state: State, proposals: Proposals, sharing: bool, keep_count: bool) -> State:
    """Carry out the groups that raise the log joint. Return `state` itself if none does.

    Args:
        sharing: Whether to try first with groups that touch the same blocks, which needs groups
            that each move one client's atoms.
        keep_count: Whether the number of blocks has to stay.
    """
    if len(proposals.rows) == 0:
        return state
    appraisal = Appraisal(state, proposals)
    wanted = appraisal.rises > MIN_GAIN
    if keep_count:
        wanted &= appraisal.growths == 0
    for together in (True, False)[not sharing :] if wanted.any() else ():
        chosen = appraisal.best(wanted, together)
        moved = appraisal.carry_out(chosen)
        if moved.log_joint > state.log_joint + appraisal.rises[chosen[0]] / 2:
            return moved
    return state


@compiled()
def _compatible(
    order: Indices,
    bounds: Indices,
    touched: Indices,
    leavers: Indices,
    sizes: Indices,
    sharing: bool,
) -> Flags:
    """Flag the groups, taken in `order`, that may go ahead beside the earlier ones that do.

    With `sharing`, a block may serve many groups as long as most of its atoms stay put.
    """
    accepted, left = np.zeros(len(order), np.bool_), np.zeros(len(sizes), np.int64)
    is_used = np.zeros(len(sizes), np.bool_)
    for index, group in enumerate(order):
        entries = range(bounds[group], bounds[group + 1])
        for entry in entries:
            block = touched[entry]
            if is_used[block] and not (
                sharing and 2 * (left[block] + leavers[entry]) < sizes[block]
            ):
                break
        else:
            accepted[index] = True
            for entry in entries:
                is_used[touched[entry]] = True
                left[touched[entry]] += leavers[entry]
    return accepted

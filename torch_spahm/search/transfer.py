"""The one test that all moves pass: does the log joint rise?"""

from typing import NamedTuple, Self

from torch_spahm.search.arrays import (
    Array,
    arange,
    at_least,
    count_labels,
    fetch,
    flagged,
    full,
    library,
    take,
    total_by_label,
)
from torch_spahm.search.conflicts import compatible, list_entries
from torch_spahm.search.likelihoods.base import Pairs
from torch_spahm.search.state import MIN_GAIN, State
from torch_spahm.search.sums import add_rows, replace_rows


class Proposals(NamedTuple):
    """Moves of K atoms, in groups that stand or fall together. Each array is (K,).

    Attributes:
        rows: The atoms. One may be in several groups only if they all leave its block.
        targets: Their new blocks. Labels from L to below 2L + N are new, each for one group only.
        groups: Numbers from 0 to below `num_groups`, which need not all be in use.
        displaced: The atom of the same client, and the same group, that leaves the target, or -1.
    """

    rows: Array
    targets: Array
    groups: Array
    displaced: Array
    num_groups: int

    @classmethod
    def by_block(cls, state: State, *rivals: Array) -> Self:
        """Group the atoms that leave one block, in each of several moves to be judged together.

        A move gives each atom's target, (N,), where its client has no atom, or -1 if it stays.
        """
        size, count = len(state.labels), len(state.counts)
        targets = library(state.labels).concatenate(rivals)
        places = flagged(targets >= 0)
        moves = places // size
        rows = places - moves * size
        groups, nobody = take(state.labels, rows) + moves * count, full(len(rows), -1, rows)
        return cls(rows, take(targets, places), groups, nobody, len(rivals) * count)


class Appraisal:
    """What each of P groups of proposals would do to a state, if it alone were carried out.

    Attributes:
        rises: (P,) the rise in the log joint.
        growths: (P,) the rise in the number of blocks.
        in_use: (P,) whether the group moves any atom.
    """

    def __init__(self, state: State, proposals: Proposals) -> None:
        self._state, self._proposals = state, proposals
        rows, targets, groups, displaced, num_groups = proposals
        xp, count = library(rows), len(state.counts)
        self._span = 2 * count + len(state.labels)
        hosts = xp.where(targets < count, targets, -1)
        pairs = Pairs(rows, hosts, displaced, state.blocks, state.statistics)
        self._arriving = state.likelihood.joining(pairs)

        # One entry for each block that a group touches.
        sources = take(state.labels, rows)
        owners, touched, left, joined = list_entries(
            groups, sources, targets, num_groups, self._span
        )
        existing = xp.where(touched < count, touched, -1)
        is_old, leavers = existing >= 0, count_labels(left, len(owners))
        before = state.counts[existing] * is_old
        after = before - leavers + count_labels(joined, len(owners))
        # A block that is emptied is left at zeros, where rounding would leave less than nothing.
        stays, changed = after > 0, full((len(owners), state.blocks.shape[1]), 0, state.blocks)
        add_rows(
            changed, arange(len(owners), rows), state.blocks, xp.where(stays, existing, -1), 1.0
        )
        add_rows(changed, left, state.statistics, xp.where(take(stays, left), rows, -1), -1.0)
        add_rows(changed, joined, self._arriving, arange(len(rows), rows), 1.0)
        rises = state.score(changed, after) - state.scores[existing] * is_old
        self.rises = total_by_label(rises, owners, num_groups)
        self.growths = total_by_label(xp.sign(after) - xp.sign(before), owners, num_groups)
        self._entries = owners, existing, leavers, state.counts

    @property
    def in_use(self) -> Array:
        return count_labels(self._proposals.groups, len(self.rises)) > 0

    def best(self, wanted: Array, sharing: bool) -> Array:
        """Flag, (P,), the `wanted` groups that no better one is in the way of.

        Without `sharing`, they touch different blocks, so their rises add up exactly.
        """
        order = at_least(wanted)
        order = order[library(order).argsort(-self.rises[order], stable=True)]
        return compatible(order, wanted, *self._entries, sharing)

    def carry_out(self, chosen: Array, growth: int | None = None) -> State:
        """Carry out the flagged groups, (P,). Telling their total `growth` spares a wait."""
        state, (rows, targets, groups, *_) = self._state, self._proposals
        moving = take(chosen, groups)
        labels = replace_rows(state.labels, rows, targets, moving)
        statistics = replace_rows(state.statistics, rows, self._arriving, moving)
        count = None if growth is None else len(state.counts) + growth
        return state.relabel(labels, statistics, self._span, count)


def transfer(
    state: State, proposals: Proposals, sharing: bool, keep_count: bool
) -> tuple[State, int]:
    """Carry out the groups that raise the log joint.

    Args:
        sharing: Whether to try first with groups that touch the same blocks, which needs groups
            that each move one client's atoms.
        keep_count: Whether the number of blocks has to stay.

    Returns:
        The new state, or `state` itself if no group helps, and the number of atoms that moved.
    """
    if len(proposals.rows) == 0:
        return state, 0
    appraisal = Appraisal(state, proposals)
    wanted = appraisal.rises > MIN_GAIN
    if keep_count:
        wanted &= appraisal.growths == 0
    for together in (True, False)[not sharing :]:
        chosen = appraisal.best(wanted, together)
        rises = appraisal.rises * chosen
        growths, moving = appraisal.growths * chosen, take(chosen, proposals.groups)
        largest, growth, count = fetch(rises.max(), growths.sum(), moving.sum())
        if not largest > 0:
            break
        moved = appraisal.carry_out(chosen, int(growth))
        if moved.log_joint > state.log_joint + largest / 2:
            return moved, int(count)
    return state, 0

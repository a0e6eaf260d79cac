"""Each atom's few best blocks, with the gains there kept up to date as the partition changes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_spahm._compiled import compiled
from torch_spahm.search.arrays import (
    Array,
    Flags,
    Floats,
    Indices,
    arange,
    copy,
    fetch,
    full,
    take,
    twin,
)
from torch_spahm.search.holders import find_holders
from torch_spahm.search.likelihoods.base import Pairs
from torch_spahm.search.nearest import nearest_blocks
from torch_spahm.search.state import State

USUAL_WIDTH = 8
_MOST_CANDIDATES = 2**23
_STRONG_GAIN = 5.0
_ALIKE = 2 * _STRONG_GAIN


@dataclass(frozen=True)
class Options:
    """What each atom would gain at k blocks, over opening one, with its client's atoms taken out.

    Attributes:
        blocks: (N, k) the first of them is the block that the atom is in.
        holders: (N, k) the atom that its client has in each, or -1.
        gains: (N, k) -inf for a repeat, and for a block that would be empty.
        opening: (N,) the term that a block of its own would add to the log joint.
    """

    blocks: Array
    holders: Array
    gains: Array
    opening: Array

    @cached_property
    def best_free(self) -> tuple[Array, Array]:
        """Each atom's best block that holds no atom of its client, and the gain there: (N,)."""
        return _best_free(self.blocks, self.holders, self.gains)


class Candidates:
    """Finds `width` blocks for each atom, and then serves `Options` while the likelihood stays.

    A candidate is remembered by one of its atoms, so it outlives any renumbering of the blocks.
    """

    def __init__(self, state: State, width: int, exhaustive: bool = False) -> None:
        labels, likelihood, prior = state.labels, state.likelihood, state.prior
        rows, bonus = (
            arange(len(labels), labels),
            prior.gains[state.counts.clip(max=len(state.clients) - 1)],
        )
        found = nearest_blocks(likelihood, rows, state.blocks, bonus, width, exhaustive)
        self._members = _own_first(found, labels, state.leaders)
        alone = Pairs.of(rows, full(len(rows), -1, rows), state.blocks)
        self._opening = likelihood.gains(alone) + prior.gains[0]
        self._bonus = copy(prior.gains)
        self._bonus[:1] = -np.inf
        self._state = state
        self._options = self._evaluate(state, full(tuple(found.shape), 0, bonus), rows >= 0)

    def at(self, state: State) -> Options:
        """Return the options in a later state."""
        if state is not self._state:
            before, self._state = self._state, state
            changed = take(state.scores, state.labels) != take(before.scores, before.labels)
            self._options = self._evaluate(state, self._options.gains, changed)
        return self._options

    def _evaluate(self, state: State, earlier: Array, changed: Array) -> Options:
        """Bring `earlier` gains, (N, k), up to date, given which atoms' blocks have `changed`."""
        blocks = take(state.labels, self._members.reshape(-1)).reshape(self._members.shape)
        holders = find_holders(state.owners, state.labels, blocks, len(state.counts))
        places, rows, hosts, without, sizes = _stale(
            blocks, holders, self._members, changed, state.counts
        )
        found = state.likelihood.gains(Pairs(rows, hosts, without, state.blocks, state.statistics))
        gains = copy(earlier)
        gains.reshape(-1)[places] = found + take(self._bonus, sizes) - take(self._opening, rows)
        return Options(blocks, holders, gains, self._opening)


def next_width(gains: Array, unmatched: Array, width: int) -> int:
    """Return how many candidates to find next, given the gains, (N, k), at `width` of them.

    One more than any atom has use for is enough, and `USUAL_WIDTH` is plenty. But atoms that are
    `unmatched`, (N,), though all their candidates fit well are in a crowd, such as dead units form.
    A single one turns up by chance wherever blocks overlap, so it must also fit them all alike.
    """
    most_useful, most_strong, crowded = map(int, fetch(*_most_used(gains, unmatched, width)))
    if width >= USUAL_WIDTH and crowded > 1:
        return max(width, min(4 * width, _MOST_CANDIDATES // len(gains)))
    if width > USUAL_WIDTH and most_strong >= USUAL_WIDTH:
        return min(most_strong + 2, width)
    return min(max(most_useful + 1, 2), USUAL_WIDTH)


@compiled()
def _most_used_loop(gains: Floats, unmatched: Flags, width: int) -> tuple[int, int, int]:
    most_useful = most_strong = crowded = 0
    for row in range(len(gains)):
        useful = strong = 0
        best, worst = 0.0, np.inf
        for gain in gains[row]:
            useful += gain > 0
            strong += gain > _STRONG_GAIN
            best, worst = max(best, gain), min(worst, gain if gain > _STRONG_GAIN else np.inf)
        most_useful, most_strong = max(most_useful, useful), max(most_strong, strong)
        crowded += (unmatched[row] & (strong >= width - 1)) * (1 + (best - worst < _ALIKE))
    return most_useful, most_strong, crowded


@twin(_most_used_loop)
def _most_used(gains: Tensor, unmatched: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the most useful and the most strong gains of any atom, and the signs of a crowd."""
    strong = (gains > _STRONG_GAIN).sum(1)
    is_alike = gains.amax(1) - gains.where(gains > _STRONG_GAIN, np.inf).amin(1) < _ALIKE
    crowded = (unmatched & (strong >= width - 1)) * (1 + is_alike.long())
    return (gains > 0).sum(1).max(), strong.max(), crowded.sum()


@compiled()
def _own_first_loop(found: Indices, labels: Indices, leaders: Indices) -> Indices:
    members = np.empty_like(found)
    for row in range(len(found)):
        members[row, 0] = row
        for choice in range(found.shape[1] - 1):
            block = found[row, choice]
            members[row, choice + 1] = leaders[found[row, -1] if block == labels[row] else block]
    return members


@twin(_own_first_loop)
def _own_first(found: Tensor, labels: Tensor, leaders: Tensor) -> Tensor:
    """Name each atom itself, and then the blocks `found`, (N, k), but for its own or the last."""
    others = found.where(found != labels[:, None], found[:, -1:])[:, :-1]
    return torch.column_stack([arange(len(labels), labels), leaders[others]])


@compiled()
def _stale_loop(
    blocks: Indices, holders: Indices, members: Indices, changed: Flags, counts: Indices
) -> Indices:
    pairs, last_row = np.empty((5, blocks.size), np.int64), np.full(len(counts), -1)
    end, at = 0, np.uintp
    for row in range(len(blocks)):
        for choice in range(blocks.shape[1]):
            block, holder = blocks[row, choice], holders[row, choice]
            size = (counts[at(block)] - (holder >= 0)) * (last_row[at(block)] != row)
            last_row[at(block)] = row
            # Every pair is written, and the next overwrites it if need be: a branch costs more.
            pairs[0, at(end)], pairs[1, at(end)] = row * blocks.shape[1] + choice, row
            pairs[2, at(end)], pairs[3, at(end)], pairs[4, at(end)] = block, holder, size
            end += changed[at(members[row, choice])]
    return pairs[:, :end]


@twin(_stale_loop)
def _stale(
    blocks: Tensor, holders: Tensor, members: Tensor, changed: Tensor, counts: Tensor
) -> Tensor:
    """List the options to score again: those whose `members` have `changed`, or on a device all.

    Returns:
        (5, P) their places in the flattened gains, the first three fields of their `Pairs`, and
        the hosts' sizes, with 0 for a repeat.
    """
    ordered, order = blocks.sort(stable=True)
    is_first = ordered.diff(prepend=ordered[:, :1] - 1) > 0
    sizes = (counts[blocks] - (holders >= 0).long()) * is_first.scatter(1, order, is_first)
    places = arange(blocks.numel(), blocks).view(blocks.shape)
    return torch.stack([places, places // blocks.shape[1], blocks, holders, sizes]).flatten(1)


@compiled()
def _best_free_loop(blocks: Indices, holders: Indices, gains: Floats) -> tuple[Indices, Floats]:
    favourites, found = np.empty(len(gains), np.int64), np.empty(len(gains))
    for row in range(len(gains)):
        favourite, best = blocks[row, 0], -np.inf
        for choice in range(gains.shape[1]):
            is_better = (holders[row, choice] < 0) & (gains[row, choice] > best)
            favourite = blocks[row, choice] if is_better else favourite
            best = gains[row, choice] if is_better else best
        favourites[row], found[row] = favourite, best
    return favourites, found


@twin(_best_free_loop)
def _best_free(blocks: Tensor, holders: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    best, choices = gains.where(holders < 0, -np.inf).max(1)
    return blocks.gather(1, choices[:, None])[:, 0], best

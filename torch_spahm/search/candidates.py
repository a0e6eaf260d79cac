"""Each atom's few best blocks, with the gains there kept up to date as the partition changes."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torch_spahm._compiled import compiled
from torch_spahm.families._likelihood import Likelihood
from torch_spahm.prior import BlockPrior
from torch_spahm.search.assignment import find_holders
from torch_spahm.search.clients import Flags, Floats, Indices
from torch_spahm.search.nearest import nearest_blocks
from torch_spahm.search.state import State, with_empty_block

USUAL_WIDTH = 8
_MOST_CANDIDATES = 2**23
_STRONG_GAIN = 5.0


@dataclass(frozen=True)
class Options:
    """What each atom would gain at k blocks, over opening one, with its client's atoms taken out.

    Attributes:
        blocks: (N, k) the first of them is the block that the atom is in.
        holders: (N, k) the atom that its client has in each, or -1.
        gains: (N, k) -inf for a repeat, and for a block that would be empty.
    """

    blocks: Indices
    holders: Indices
    gains: Floats


class Candidates:
    """Finds `width` blocks for each atom, and then serves `Options` while the likelihood stays.

    A candidate is remembered by one of its atoms, so it outlives any renumbering of the blocks.
    """

    def __init__(self, state: State, width: int, exhaustive: bool = False) -> None:
        rows = np.arange(len(state.labels))
        prior_gains = state.prior.gains[state.counts.clip(max=len(state.clients) - 1)]
        found = nearest_blocks(state.likelihood, rows, state.blocks, prior_gains, width, exhaustive)
        self._members = _own_first(state.leaders[found], state.leaders[state.labels])
        self._state = state
        self._options = self._evaluate(state, np.empty(self._members.shape), rows)

    def at(self, state: State) -> Options:
        """Return the options in a later state. Only those at changed blocks are scored again."""
        if state is not self._state:
            before, self._state = self._state, state
            changed = state.scores[state.labels] != before.scores[before.labels]
            stale = np.flatnonzero(changed[self._members].any(1))
            self._options = self._evaluate(state, self._options.gains.copy(), stale)
        return self._options

    def _evaluate(self, state: State, gains: Floats, rows: Indices) -> Options:
        blocks = state.labels[self._members]
        holders = find_holders(state.clients.offsets, state.labels, blocks)
        if len(rows):
            pairs = blocks[rows]
            found = surplus(
                state.likelihood,
                rows,
                state.blocks,
                state.counts,
                state.prior,
                pairs,
                state.statistics,
                holders[rows],
            )
            found[_is_repeat(pairs)] = -np.inf
            gains[rows] = found
        return Options(blocks, holders, gains)


def surplus(
    likelihood: Likelihood,
    rows: Indices,
    blocks: Tensor,
    counts: Indices,
    prior: BlockPrior,
    pairs: Indices,
    statistics: Tensor,
    without: Indices,
) -> Floats:
    """Return `Likelihood.gains` over those of opening a block, with the prior's part: (n, k).

    The blocks have the sizes `counts`, (L,). One that is left empty gains -inf.
    """
    hosts = np.column_stack([pairs, np.full(len(pairs), len(blocks))])
    leavers = np.column_stack([without, np.full(len(pairs), -1)])
    gains = likelihood.gains(rows, with_empty_block(blocks), hosts, statistics, leavers)
    sizes = counts[pairs] - (without >= 0)
    found = gains[:, :-1] - gains[:, -1:] + (prior.gains - prior.gains[0])[sizes]
    return np.where(sizes > 0, found, -np.inf)


def next_width(gains: Floats, unmatched: Flags, width: int) -> int:
    """Return how many candidates to find next, given the gains, (N, k), at `width` of them.

    One more than any atom has use for is enough, and `USUAL_WIDTH` is plenty. But an atom that is
    left unmatched though all its candidates fit well is in a crowd, such as a layer's dead units.
    """
    strong = (gains > _STRONG_GAIN).sum(1)
    if width >= USUAL_WIDTH and (strong[unmatched] >= width - 1).any():
        return max(width, min(4 * width, _MOST_CANDIDATES // len(gains)))
    if width > USUAL_WIDTH and strong.max() >= USUAL_WIDTH:
        return min(int(strong.max()) + 2, width)
    return int(np.clip((gains > 0).sum(1).max() + 1, 2, USUAL_WIDTH))


def _own_first(members: Indices, own: Indices) -> Indices:
    """Put each atom itself before its candidates, (N, k), in place of its own block or the last."""
    is_own = members == own[:, None]
    members = np.where(is_own, members[:, -1:], members)
    return np.column_stack([np.arange(len(own)), members[:, :-1]])


@compiled()
def _is_repeat(blocks: Indices) -> Flags:
    repeats, last_row = np.empty(blocks.shape, np.bool_), np.full(blocks.max() + 1, -1)
    for row in range(len(blocks)):
        for choice, block in enumerate(blocks[row]):
            repeats[row, choice], last_row[block] = last_row[block] == row, row
    return repeats

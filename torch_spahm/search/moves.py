"""The four kinds of move. Each only proposes: `transfer` decides."""

import numpy as np
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.search.assignment import assign, find_chains, find_holders
from torch_spahm.search.candidates import Options
from torch_spahm.search.clients import Floats, Indices, take
from torch_spahm.search.state import State, open_blocks
from torch_spahm.search.transfer import Proposals

_SLACK = 10.0  # the nats that a first estimate may be short by, as noise scales and means adapt
_FORCE = 1e9  # outweighs any gain, and leaves its differences a few digits


def rematch(state: State, options: Options, keep_count: bool = False) -> Proposals:
    """Take each client's atoms out, and put them back by one linear assignment.

    The change falls into chains, along which each atom takes the place of the next.
    """
    gains, is_alone = options.gains, state.counts[state.labels] == 1
    if keep_count:
        gains = np.where(is_alone[:, None], -np.inf, gains + _FORCE)
    choices = assign(state.clients.offsets, options.blocks, gains)
    rows = np.flatnonzero(choices != np.where(is_alone, -1, 0))
    picked, displaced = (rows, choices[rows]), np.full(len(choices), -1)
    opens = choices[rows] < 0
    displaced[rows] = np.where(opens, -1, options.holders[picked])
    targets = open_blocks(np.where(opens, -1, options.blocks[picked]), len(state.counts))
    return Proposals(rows, targets, find_chains(displaced)[rows], displaced[rows])


def merge(state: State, options: Options) -> Proposals:
    """Pour each block into the free block that any of its atoms likes best.

    An atom whose client is in both stays behind. A target that even the keenest atom plainly
    shuns is left out, since the whole block is surer of where it lies than any one atom.
    """
    favourites, gains = _best_free(options)
    keenest = _argmax_by_label(gains, state.labels, len(state.counts))[state.labels]
    targets = favourites[keenest]
    holders = find_holders(state.clients.offsets, state.labels, targets[:, None].copy())
    rows = np.flatnonzero((holders[:, 0] < 0) & (gains[keenest] > -_SLACK))
    return Proposals.by_block(state, rows, targets[rows])


def dissolve(state: State, options: Options, largest: int) -> Proposals:
    """Send each atom of a block of up to `largest` to the best block free of its client."""
    favourites, gains = _best_free(options)
    rows = np.flatnonzero(state.counts[state.labels] <= largest)
    targets = np.where(gains[rows] > 0, favourites[rows], -1)
    return Proposals.by_block(state, rows, open_blocks(targets, len(state.counts)))


def pour(state: State, options: Options) -> Proposals:
    """Like `dissolve`, for every block whose atoms all have somewhere to go, whatever it costs."""
    favourites, gains = _best_free(options)
    stuck = np.bincount(state.labels, gains == -np.inf) > 0
    rows = np.flatnonzero(~stuck[state.labels])
    return Proposals.by_block(state, rows, favourites[rows])


def split(state: State, options: Options, every: bool = False) -> Proposals:
    """Cut blocks in two. The sides grow from the strangest atom and the one least like that.

    Unless `every` block is wanted, those whose sides are plainly worse than the whole are left out.
    """
    rows = np.flatnonzero(state.counts[state.labels] > 1)
    if len(rows) == 0:
        return Proposals.by_block(state, rows, rows)
    labels, count = state.labels[rows], len(state.counts)

    def gains(sides: Tensor, pairs: Indices) -> Floats:
        return state.likelihood.gains(rows, sides, pairs, sides, np.full_like(pairs, -1))

    first = _argmax_by_label(-options.gains[rows, 0], labels, count)
    unlikeness = -gains(take(state.statistics, rows[first]), labels[:, None])[:, 0]
    unlikeness[first[labels]] = -np.inf
    second = _argmax_by_label(unlikeness, labels, count)
    leaves = -unlikeness > gains(take(state.statistics, rows[second]), labels[:, None])[:, 0]
    # One step of two-means, with the seeds held so that neither side empties.
    leaves[first[labels]], leaves[second[labels]] = True, False
    halves, seeds = 2 * state.labels, rows[np.append(first[labels], second[labels])]
    halves[rows] += leaves
    sides = sum_by_label(state.statistics, halves, 2 * count)
    if not every:
        scores = state.score(sides, np.bincount(halves, minlength=2 * count)).reshape(-1, 2).sum(1)
        hopeful = (scores > state.scores - _SLACK)[labels]
        rows, labels = rows[hopeful], labels[hopeful]
    fit = gains(sides, np.column_stack([2 * labels, 2 * labels + 1]))
    rows = rows[
        np.where(np.isin(rows, seeds, kind="table"), halves[rows] % 2, fit[:, 1] > fit[:, 0]) == 1
    ]
    return Proposals.by_block(state, rows, state.labels[rows] + count)


def either(first: Proposals, second: Proposals, num_blocks: int) -> Proposals:
    """Put two sets of proposals by block side by side, to be judged in one pass."""
    shift = first.targets.max(initial=num_blocks)
    targets = np.where(second.targets < num_blocks, second.targets, second.targets + shift)
    return Proposals(
        np.append(first.rows, second.rows),
        np.append(first.targets, targets),
        np.append(first.groups, second.groups + num_blocks),
        np.append(first.displaced, second.displaced),
    )


def _best_free(options: Options) -> tuple[Indices, Floats]:
    """Return each atom's best candidate that holds no atom of its client, and the gain there."""
    gains = np.where(options.holders < 0, options.gains, -np.inf)
    best = np.arange(len(gains)), gains.argmax(1)
    return options.blocks[best], gains[best]


def _argmax_by_label(values: Floats, labels: Indices, count: int) -> Indices:
    """Return the position of each label's largest value, (count,), or 0 for a label not in use."""
    largest, positions = np.full(count, -np.inf), np.zeros(count, dtype=np.int64)
    np.maximum.at(largest, labels, values)
    (tops,) = np.nonzero(values == largest[labels])
    np.maximum.at(positions, labels[tops], tops)
    return positions

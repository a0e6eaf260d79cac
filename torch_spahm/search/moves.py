"""The four kinds of move. Each only proposes: `transfer` decides.

All but `rematch` move atoms out of one block at a time, and return the targets that
`Proposals.by_block` takes.
"""

import numpy as np
from torch import Tensor

from torch_spahm._compiled import compiled
from torch_spahm.search.arrays import (
    Array,
    Flags,
    Floats,
    arange,
    at_least,
    count_labels,
    fetch,
    flagged,
    full,
    library,
    send,
    take,
    total_by_label,
    twin,
)
from torch_spahm.search.assignment import assign, find_chains
from torch_spahm.search.candidates import Options
from torch_spahm.search.holders import find_holders
from torch_spahm.search.likelihoods.base import Pairs
from torch_spahm.search.state import State, argmax_by_label
from torch_spahm.search.sums import sum_rows
from torch_spahm.search.transfer import Proposals

_SLACK = 10.0  # the nats that a first estimate may be short by, as noise scales and means adapt
_FORCE = 1e9  # outweighs any gain, and leaves its differences a few digits


def rematch(state: State, options: Options, keep_count: bool = False) -> Proposals:
    """Take each client's atoms out, and put them back by one linear assignment.

    The change falls into chains, along which each atom takes the place of the next. The host gets
    the options of only those clients that have an atom which would rather be elsewhere.
    """
    gains, is_alone, owners = options.gains, state.block_sizes == 1, state.owners
    if keep_count:
        gains = library(gains).where(is_alone[:, None], -np.inf, gains + _FORCE)
    restless = total_by_label(_would_move(gains, is_alone), owners, len(state.clients)) > 0
    if len(rows := flagged(take(restless, owners))) == 0:
        return Proposals(rows, rows, rows, rows, 0)
    rows, blocks, gains = fetch(rows, take(options.blocks, rows), take(gains, rows))

    owners, is_alone = state.clients.owners[rows], gains[:, 0] == -np.inf
    choices = assign(np.append(0, np.bincount(owners).cumsum()), blocks, gains)
    movers = np.flatnonzero(choices + is_alone)
    opens, hosts = choices[movers] < 0, blocks[movers, choices[movers]]
    # Whoever a mover displaces is a mover too.
    ousted = find_holders(
        owners[movers], blocks[movers, 0], hosts.reshape(-1, 1), len(state.counts)
    )
    ousted, rows = np.where(opens, -1, ousted[:, 0]), rows[movers]
    displaced = np.where(ousted < 0, -1, rows[ousted])
    targets = np.where(opens, len(state.counts) + rows, hosts)
    fields = send(np.stack([rows, targets, find_chains(ousted), displaced]), state.labels)
    return Proposals._make([*fields, len(rows)])


def merge(state: State, options: Options) -> Array:
    """Pour each block into the free block that any of its atoms likes best.

    An atom whose client is in both stays behind. A target that even the keenest atom plainly
    shuns is left out, since the whole block is surer of where it lies than any one atom.
    """
    (favourites, gains), labels, count = options.best_free, state.labels, len(state.counts)
    keenest = argmax_by_label(gains, labels, count)
    targets, is_keen = take(favourites[keenest], labels), take(gains[keenest] > -_SLACK, labels)
    holders = find_holders(state.owners, labels, targets.reshape(-1, 1), count)
    return library(labels).where((holders[:, 0] < 0) & is_keen, targets, -1)


def dissolve(state: State, options: Options, largest: int) -> Array:
    """Send each atom of a block of up to `largest` to the best block free of its client.

    A block is left out if it plainly scores more than its atoms would, each going its own way.
    """
    (favourites, gains), labels, count = options.best_free, state.labels, len(state.counts)
    apart = total_by_label(options.opening + gains.clip(min=0), labels, count)
    hopeful = (state.counts <= largest) & (apart > state.scores - _SLACK)
    where = library(labels).where
    opened = where(state.block_sizes > 1, count + arange(len(labels), labels), -1)
    return where(take(hopeful, labels), where(gains > 0, favourites, opened), -1)


def pour(state: State, options: Options) -> Array:
    """Like `dissolve`, for every block whose atoms all have somewhere to go, whatever it costs."""
    favourites, gains = options.best_free
    stuck = total_by_label(gains == -np.inf, state.labels, len(state.counts)) > 0
    return library(stuck).where(stuck[state.labels], -1, favourites)


def split(state: State, options: Options, every: bool = False) -> Array:
    """Cut blocks in two. The sides grow from the strangest atom and the one least like that.

    Unless `every` block is wanted, those whose sides are plainly worse than the whole are left out.
    """
    rows, wanted, count = at_least(state.block_sizes > 1), state.counts > 1, len(state.counts)
    targets = full(len(state.labels), -1, rows)
    if len(rows) == 0:
        return targets
    xp, labels, table = library(rows), take(state.labels, rows), state.statistics

    def gains(sides: Array, hosts: Array) -> Array:
        return state.likelihood.gains(Pairs.of(rows, hosts, sides))

    first = rows[argmax_by_label(-options.gains[rows, 0], labels, count)]
    is_first, likeness = rows == take(first, labels), gains(take(table, first), labels)
    second = rows[argmax_by_label(xp.where(is_first, -np.inf, -likeness), labels, count)]
    is_second = rows == take(second, labels)
    # One step of two-means, with the seeds held so that neither side empties.
    halves = 2 * state.labels
    halves[rows] += is_first | (~is_second & (likeness > gains(take(table, second), labels)))
    sides = sum_rows(table, halves, 2 * count)
    if not every:
        scores = state.score(sides, count_labels(halves, 2 * count))
        wanted &= scores[::2] + scores[1::2] > state.scores - _SLACK
    hopeful = at_least(take(wanted, labels))
    rows, labels, is_first, is_second = (
        each[hopeful] for each in (rows, labels, is_first, is_second)
    )
    leaves = is_first | (~is_second & (gains(sides, 2 * labels + 1) > gains(sides, 2 * labels)))
    targets[rows] = xp.where(leaves & take(wanted, labels), count + len(targets) + labels, -1)
    return targets


@compiled()
def _would_move_loop(gains: Floats, is_alone: Flags) -> Flags:
    found = np.empty(len(gains), np.bool_)
    for row in range(len(gains)):
        best = 0.0
        for choice in range(1, gains.shape[1]):
            best = max(best, gains[row, choice])
        found[row] = best > (0.0 if is_alone[row] else gains[row, 0])
    return found


@twin(_would_move_loop)
def _would_move(gains: Tensor, is_alone: Tensor) -> Tensor:
    """Flag the atoms, (N,), whose `Options` hold something better than they have."""
    return gains.amax(1).clamp_(min=0) > gains[:, 0].where(~is_alone, 0)

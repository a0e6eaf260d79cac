"""Each client's assignment of its atoms to distinct blocks, over a few candidates for each atom.

Throughout, `offsets`, (J + 1,), cuts N rows into clients. `blocks`, (N, k), lists each atom's
candidates, and `gains`, (N, k), what it gains by joining one over opening a block of its own.
SciPy's solvers take one client a call and all of its pairs, which costs several times as much.
Each step depends on the last, so this runs on the host whatever the device.
"""

import numpy as np

from torch_spahm._compiled import compiled
from torch_spahm.search.arrays import Floats, Indices


@compiled()
def assign(offsets: Indices, blocks: Indices, gains: Floats) -> Indices:
    """Maximise each client's total gain. Return the atoms' choices among their k, or -1: (N,).

    This is the Hungarian method by shortest augmenting paths, on a sparse graph.
    """
    size = blocks.max() + 1
    choices, profits = np.full(len(blocks), -1), np.zeros(len(blocks))
    holders, prices, distances = np.full(size, -1), np.zeros(size), np.full(size, np.inf)
    from_row, from_choice = np.empty(size, np.int64), np.empty(size, np.int64)
    reached = np.empty(size, np.int64)  # the settled blocks, and then the frontier
    for client in range(len(offsets) - 1):
        for source in range(offsets[client], offsets[client + 1]):
            # Most atoms like a free block best, and need no search.
            favourite, best = -1, 0.0
            for choice in range(blocks.shape[1]):
                profit = gains[source, choice] - prices[np.uintp(blocks[source, choice])]
                favourite, best = choice if profit > best else favourite, max(best, profit)
            if favourite < 0:
                continue
            if holders[blocks[source, favourite]] < 0:
                holders[blocks[source, favourite]] = source
                choices[source], profits[source] = favourite, best
                continue
            # Dijkstra's search ends at a free block, or at an atom that gives way and opens one.
            row, length, num_settled, num_reached = source, 0.0, 0, 0
            shortest, last_row, last_block = 0.0, source, -1
            while True:
                if length + profits[row] < shortest:
                    shortest, last_row = length + profits[row], row
                for choice in range(blocks.shape[1]):
                    block = blocks[row, choice]
                    if gains[row, choice] > 0:
                        step = length + profits[row] + prices[block] - gains[row, choice]
                        step = step if row == source else max(step, length)  # against rounding
                        if step < distances[block]:
                            if distances[block] == np.inf:
                                reached[num_reached] = block
                                num_reached += 1
                            distances[block] = step
                            from_row[block], from_choice[block] = row, choice
                if num_settled == num_reached:
                    break
                nearest = num_settled
                for index in range(num_settled + 1, num_reached):
                    if distances[reached[index]] < distances[reached[nearest]]:
                        nearest = index
                block = reached[nearest]
                if distances[block] >= shortest:
                    break
                if holders[block] < 0:
                    shortest, last_block = distances[block], block
                    break
                reached[nearest], reached[num_settled] = reached[num_settled], block
                num_settled += 1
                row, length = holders[block], distances[block]

            profits[source] = -shortest
            for index in range(num_reached):
                block = reached[index]
                if index < num_settled:
                    prices[block] += shortest - distances[block]
                    profits[holders[block]] -= shortest - distances[block]
                distances[block] = np.inf
            if last_block < 0 and last_row != source:
                last_block, choices[last_row] = blocks[last_row, choices[last_row]], -1
            while last_block >= 0:
                row, block = from_row[last_block], last_block
                last_block = -1 if row == source else blocks[row, choices[row]]
                holders[block], choices[row] = row, from_choice[block]

        for row in range(offsets[client], offsets[client + 1]):
            for block in blocks[row]:
                holders[block], prices[block] = -1, 0.0
    return choices


@compiled()
def find_chains(displaced: Indices) -> Indices:
    """Number the paths and cycles along which atoms displace one another, or -1: (N,)."""
    chains, is_displaced = np.full(len(displaced), -1), np.zeros(len(displaced), np.bool_)
    for row in displaced:
        if row >= 0:
            is_displaced[row] = True
    for heads_only in (True, False):
        for head in range(len(displaced)):
            row = -1 if heads_only and is_displaced[head] else head
            while row >= 0 and chains[row] < 0:
                chains[row], row = head, displaced[row]
    return chains

"""Placing clients that are not yet in the partition."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families.base import Family
from torch_spahm.prior import BlockPrior
from torch_spahm.search.assignment import assign
from torch_spahm.search.clients import Clients, Indices, take
from torch_spahm.search.state import (
    State,
    joining_gains,
    open_blocks,
    sum_by_label,
    with_empty_block,
)


def match(
    newcomers: Clients, blocks: Tensor, counts: Indices, family: Family, prior: BlockPrior
) -> Indices:
    """Return each new atom's best block, or -1, with each newcomer matched as if it came alone."""
    labels = np.full(len(newcomers.statistics), -1)
    columns, counts = with_empty_block(blocks, counts)
    for batch in newcomers.batches(len(columns)):
        gains = joining_gains(family, batch.statistics, columns, prior.gains[counts])
        labels[batch.rows[batch.real]] = assign(gains, batch.real)[0][batch.real]
    return labels


def place(clients: Clients, family: Family, prior: BlockPrior, order: Indices) -> State:
    """Build a partition from nothing, taking the clients in `order`."""
    rows = clients.rows_of(order)
    arriving = Clients(take(clients.statistics, rows), clients.sizes[order])
    first = arriving.between(0, 1)
    nothing_shared = State.of(first, np.arange(first.sizes[0]), family, prior)
    state = extend(nothing_shared, arriving, growth=0.5)
    labels = np.empty_like(rows)
    labels[rows] = state.labels
    return replace(state, clients=clients, labels=labels)


def extend(state: State, clients: Clients, growth: float) -> State:
    """Grow a state of the first few `clients` into one of them all.

    Clients arrive in waves of `growth` times the number already placed. Those of one wave do not
    see each other, so an atom that is new to several of them is opened more than once.
    """
    labels, counts, blocks = state.labels, state.counts, state.blocks
    alpha, gamma = state.prior.concentration, state.prior.mass
    placed = len(state.clients)
    while placed < len(clients):
        wave = clients.between(placed, min(len(clients), placed + max(1, int(growth * placed))))
        prior = BlockPrior.tabulate(alpha, gamma, placed + 1)
        arrivals = open_blocks(match(wave, blocks, counts, state.family, prior), len(counts))
        labels = np.append(labels, arrivals)
        counts = np.bincount(labels)
        grown = torch.nn.functional.pad(blocks, (0, 0, 0, len(counts) - len(blocks)))
        blocks = grown + sum_by_label(wave.statistics, arrivals, len(counts))
        placed += len(wave)
    prior = BlockPrior.tabulate(alpha, gamma, placed)
    return State(clients, labels, counts, blocks, state.family, prior)

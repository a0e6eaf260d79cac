"""Placing clients that are not yet in the partition."""

from typing import NamedTuple

import numpy as np

from torch_spahm.prior import BlockPrior
from torch_spahm.search.arrays import (
    Array,
    Floats,
    Indices,
    arange,
    copy,
    fetch,
    full,
    library,
    send,
    take,
)
from torch_spahm.search.assignment import assign
from torch_spahm.search.candidates import USUAL_WIDTH, next_width
from torch_spahm.search.clients import Clients
from torch_spahm.search.likelihoods.base import Likelihood, Pairs
from torch_spahm.search.nearest import nearest_blocks
from torch_spahm.search.state import State, open_blocks
from torch_spahm.search.sums import add_rows


class Match(NamedTuple):
    """New atoms' candidate blocks and gains there, (n, k), and their choices among them, (n,)."""

    candidates: Indices
    gains: Floats
    choices: Indices

    @property
    def labels(self) -> Indices:
        """(n,) the blocks chosen, or -1 for a new one."""
        chosen = self.candidates[np.arange(len(self.choices)), self.choices]
        return np.where(self.choices < 0, -1, chosen)


def match(
    likelihood: Likelihood,
    newcomers: Clients,
    rows: Array,
    blocks: Array,
    counts: Indices,
    prior: BlockPrior,
    width: int = USUAL_WIDTH,
) -> Match:
    """Match each newcomer to the blocks, (L, S), as if it came alone.

    The newcomers' atoms are these `rows`, (n,), of the likelihood. Each gets `width` candidates.
    """
    bonus = send(prior.gains[counts] - prior.gains[0], blocks)
    candidates = nearest_blocks(likelihood, rows, blocks, bonus, width)
    hosts = library(rows).column_stack([candidates, full(len(rows), -1, rows)])
    pairs = Pairs.of((rows[:, None] + 0 * hosts).reshape(-1), hosts.reshape(-1), blocks)
    gains = likelihood.gains(pairs).reshape(hosts.shape)
    candidates, gains = fetch(candidates, gains[:, :-1] - gains[:, -1:] + bonus[candidates])
    choices = assign(newcomers.offsets, candidates, gains)
    wider = next_width(gains, choices < 0, width)
    if width < min(wider, len(blocks)) and (gains[choices < 0] > 0).all(1).any():
        return match(likelihood, newcomers, rows, blocks, counts, prior, wider)
    return Match(candidates, gains, choices)


def place(
    clients: Clients,
    likelihood: Likelihood,
    prior: BlockPrior,
    order: Indices,
    placed: State | None = None,
    width: int = USUAL_WIDTH,
) -> tuple[State, int]:
    """Build a partition by taking the non-empty clients in `order`, after those of `placed`.

    Clients arrive in waves. Those of one wave do not see each other, so an atom that is new to
    several of them is opened more than once. The fewer candidates the atoms need, the plainer the
    problem and the larger the waves. That number starts at `width`, and is returned too.
    """
    labels = np.full(clients.num_atoms, -1)
    if placed is None:
        statistics = copy(likelihood.statistics())
        rows, count, order = clients.rows_of(order[:1]), 1, order[1:]
        labels[rows], blocks = np.arange(len(rows)), take(statistics, rows)
    else:
        rows, count, blocks = np.arange(len(placed.labels)), len(placed.clients), placed.blocks
        statistics = full((clients.num_atoms, blocks.shape[1]), 0, blocks)
        labels[rows], statistics[: len(rows)] = fetch(placed.labels)[0], placed.statistics
    counts = np.bincount(labels[rows])
    while len(order):
        size = max(1, 2 * count // min(width, USUAL_WIDTH))
        wave, order = order[:size], order[size:]
        rows, newcomers = clients.rows_of(wave), Clients(clients.sizes[wave])
        so_far, there = (
            BlockPrior.tabulate(prior.concentration, prior.mass, count + 1),
            send(rows, blocks),
        )
        matched = match(likelihood, newcomers, there, blocks, counts, so_far, width)
        found, width = matched.labels, max(width, matched.gains.shape[1])
        if placed is None:  # or else the tails that newcomers are allowed would inflate it
            width = next_width(matched.gains, matched.choices < 0, width)
        statistics[there] = arriving = likelihood.joining(
            Pairs.of(there, send(found, there), blocks)
        )
        labels[rows] = found = open_blocks(found, len(counts))
        before, counts = counts, np.bincount(found, minlength=len(counts))
        counts[: len(before)] += before
        opened = full((len(counts) - len(blocks), blocks.shape[1]), 0, blocks)
        blocks, count = library(blocks).vstack([blocks, opened]), count + len(wave)
        add_rows(blocks, send(found, there), arriving, arange(len(rows), there), 1.0)
    prior = BlockPrior.tabulate(prior.concentration, prior.mass, len(clients))
    return State.of(clients, likelihood, prior, labels, statistics), width

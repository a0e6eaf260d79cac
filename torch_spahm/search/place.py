"""Placing clients that are not yet in the partition."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.families._likelihood import Likelihood
from torch_spahm.prior import BlockPrior
from torch_spahm.search.assignment import assign
from torch_spahm.search.candidates import USUAL_WIDTH, next_width, surplus
from torch_spahm.search.clients import Clients, Floats, Indices, send, take
from torch_spahm.search.nearest import nearest_blocks
from torch_spahm.search.state import State, open_blocks, with_empty_block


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
    rows: Indices,
    blocks: Tensor,
    counts: Indices,
    prior: BlockPrior,
    width: int = USUAL_WIDTH,
) -> Match:
    """Match each newcomer to the blocks, (L, S), as if it came alone.

    The newcomers' atoms are these `rows`, (n,), of the likelihood. Each gets `width` candidates.
    """
    candidates = nearest_blocks(likelihood, rows, blocks, prior.gains[counts], width)
    gains = surplus(
        likelihood, rows, blocks, counts, prior, candidates, blocks, np.full_like(candidates, -1)
    )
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
    statistics, labels = likelihood.statistics().clone(), np.full(clients.num_atoms, -1)
    if placed is None:
        rows, count, order = clients.rows_of(order[:1]), 1, order[1:]
        labels[rows], blocks = np.arange(len(rows)), take(statistics, rows)
    else:
        rows, count, blocks = np.arange(len(placed.labels)), len(placed.clients), placed.blocks
        labels[rows], statistics[: len(rows)] = placed.labels, placed.statistics
    counts = np.bincount(labels[rows])
    while len(order):
        wave, order = np.split(order, [max(1, 2 * count // min(width, USUAL_WIDTH))])
        rows, newcomers = clients.rows_of(wave), Clients(clients.sizes[wave])
        so_far = BlockPrior.tabulate(prior.concentration, prior.mass, count + 1)
        matched = match(likelihood, newcomers, rows, blocks, counts, so_far, width)
        found, width = matched.labels, max(width, matched.gains.shape[1])
        if placed is None:  # or else the tails that newcomers are allowed would inflate it
            width = next_width(matched.gains, matched.choices < 0, width)
        hosts = take(with_empty_block(blocks), found % (len(blocks) + 1))
        statistics.index_copy_(0, send(rows, blocks), arriving := likelihood.joining(rows, hosts))
        labels[rows] = found = open_blocks(found, len(counts))
        counts = np.bincount(labels[labels >= 0])
        blocks = torch.nn.functional.pad(blocks, (0, 0, 0, len(counts) - len(blocks)))
        blocks, count = blocks + sum_by_label(arriving, found, len(counts)), count + len(wave)
    prior = BlockPrior.tabulate(prior.concentration, prior.mass, len(clients))
    return State(clients, likelihood, prior, statistics, labels, counts), width

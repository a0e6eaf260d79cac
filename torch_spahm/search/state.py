"""A partition of the local atoms into blocks, with its log joint."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.families._likelihood import Likelihood
from torch_spahm.prior import BetaBernoulli, BlockPrior
from torch_spahm.search.clients import Clients, Floats, Indices

MIN_GAIN = 1e-6
"""A rise of the log joint below this is taken for rounding."""

_NUM_SAMPLES = 1024


@dataclass(frozen=True)
class State:
    """A partition with at most one atom of each client in a block, and the hyperparameters.

    Attributes:
        statistics: (N, S) each atom's statistics, in the block that it is in.
        labels: (N,) each atom's block, from 0 to L - 1.
        counts: (L,) the blocks' sizes, all positive.
    """

    clients: Clients
    likelihood: Likelihood
    prior: BlockPrior
    statistics: Tensor
    labels: Indices
    counts: Indices

    @classmethod
    def of(
        cls, clients: Clients, likelihood: Likelihood, prior: BlockPrior, labels: Indices
    ) -> "State":
        """Build the state for labels that may have gaps. A negative label means alone."""
        return cls(clients, likelihood, prior, likelihood.statistics(), *without_gaps(labels))

    def relabel(self, labels: Indices, statistics: Tensor) -> "State":
        return State(self.clients, self.likelihood, self.prior, statistics, *without_gaps(labels))

    def fitted(self, given: BetaBernoulli) -> "State":
        """Fit the hyperparameters that the user left free, and the atoms' latent variables."""
        likelihood, statistics = self.likelihood.refit(self.statistics, self.labels, self.blocks)
        prior = BlockPrior.fit(given, self.counts, len(self.clients))
        return State(self.clients, likelihood, prior, statistics, self.labels, self.counts)

    def refit(self, given: BetaBernoulli) -> "State":
        """Return `fitted`, unless that lowers the log joint."""
        fitted = self.fitted(given)
        return fitted if fitted.log_joint >= self.log_joint else self

    def typical_fit(self) -> float:
        """Return the median log ratio of an atom's likelihood in its block to that alone."""
        rows = np.arange(0, len(self.labels), -(-len(self.labels) // _NUM_SAMPLES))
        pairs = np.column_stack([self.labels[rows], np.full(len(rows), len(self.counts))])
        without = np.column_stack([rows, np.full(len(rows), -1)])
        blocks = with_empty_block(self.blocks)
        gains = self.likelihood.gains(rows, blocks, pairs, self.statistics, without)
        return float(np.median(gains[:, 0] - gains[:, 1]))

    def has_partition_of(self, other: "State") -> bool:
        return np.array_equal(self.leaders[self.labels], other.leaders[other.labels])

    def score(self, blocks: Tensor, counts: Indices) -> Floats:
        """Return the terms, (K,), that blocks (K, S) of these sizes would add to the log joint."""
        terms = self.likelihood.log_marginal(blocks) + self.prior.scores[counts]
        return np.where(counts > 0, terms, 0)

    @cached_property
    def blocks(self) -> Tensor:
        """(L, S) the blocks' summed statistics."""
        return sum_by_label(self.statistics, self.labels, len(self.counts))

    @cached_property
    def scores(self) -> Floats:
        """(L,) each block's term in the log joint."""
        return self.score(self.blocks, self.counts)

    @cached_property
    def log_joint(self) -> float:
        constant = self.likelihood.log_constant + self.prior.constant - self.clients.log_orderings
        return float(self.scores.sum()) + constant

    @cached_property
    def leaders(self) -> Indices:
        """(L,) the last atom of each block, which names it in a way that compares across states."""
        last = np.zeros(len(self.counts), dtype=np.int64)
        np.maximum.at(last, self.labels, np.arange(len(self.labels)))
        return last


def open_blocks(labels: Indices, first: int) -> Indices:
    """Give each atom with a negative label a block of its own, numbered from `first`."""
    alone = labels < 0
    return np.where(alone, first - 1 + alone.cumsum(), labels)


def without_gaps(labels: Indices) -> tuple[Indices, Indices]:
    """Renumber the blocks from 0, opening one for each negative label. Also return their sizes."""
    labels = open_blocks(labels, labels.max() + 1)
    counts = np.bincount(labels)
    return ((counts > 0).cumsum() - 1)[labels], counts[counts > 0]


def with_empty_block(blocks: Tensor) -> Tensor:
    """Append an empty block. To join it is to open a new one."""
    return torch.cat([blocks, blocks.new_zeros(1, blocks.shape[1])])

"""A partition of the local atoms into blocks, with its log joint."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from torch_spahm._compiled import compiled
from torch_spahm.prior import BetaBernoulli, BlockPrior
from torch_spahm.search.arrays import (
    Array,
    Floats,
    Indices,
    arange,
    copy,
    count_labels,
    full,
    library,
    send,
    take,
    to_host,
    twin,
)
from torch_spahm.search.clients import Clients
from torch_spahm.search.likelihoods.base import Likelihood, Pairs
from torch_spahm.search.sums import sum_rows

MIN_GAIN = 1e-6
"""A rise of the log joint below this is taken for rounding."""

_NUM_SAMPLES = 1024


@dataclass(frozen=True)
class State:
    """A partition with at most one atom of each client in a block, and the hyperparameters.

    Attributes:
        prior: With its tables `beside` the other arrays.
        statistics: (N, S) each atom's statistics, in the block that it is in.
        labels: (N,) each atom's block, from 0 to L - 1.
        counts: (L,) the blocks' sizes, all positive.
    """

    clients: Clients
    likelihood: Likelihood
    prior: BlockPrior
    statistics: Array
    labels: Array
    counts: Array

    @classmethod
    def of(
        cls,
        clients: Clients,
        likelihood: Likelihood,
        prior: BlockPrior,
        labels: Indices,
        statistics: Array | None = None,
    ) -> "State":
        """Build the state for labels on the host that may have gaps. A negative one means alone."""
        table = likelihood.statistics() if statistics is None else statistics
        labels = open_blocks(labels, labels.max() + 1)
        labels, counts = (send(each, table) for each in _without_gaps(labels, labels.max() + 1))
        return cls(clients, likelihood, beside(prior, table), table, labels, counts)

    def relabel(
        self, labels: Array, statistics: Array, span: int, count: int | None = None
    ) -> "State":
        """Move to labels below `span`. Telling the `count` of those in use spares a wait."""
        renumbered = _without_gaps(labels, span, count)
        return State(self.clients, self.likelihood, self.prior, statistics, *renumbered)

    def fitted(self, given: BetaBernoulli) -> "State":
        """Fit the hyperparameters that the user left free, and the atoms' latent variables."""
        likelihood, statistics = self.likelihood.refit(self.statistics, self.labels, self.blocks)
        prior = beside(BlockPrior.fit(given, to_host(self.counts), len(self.clients)), statistics)
        return State(self.clients, likelihood, prior, statistics, self.labels, self.counts)

    def refit(self, given: BetaBernoulli) -> "State":
        """Return `fitted`, unless that lowers the log joint."""
        fitted = self.fitted(given)
        return fitted if fitted.log_joint >= self.log_joint else self

    def typical_fit(self) -> float:
        """Return the median log ratio of an atom's likelihood in its block to that alone."""
        rows = copy(arange(len(self.labels), self.labels)[:: -(-len(self.labels) // _NUM_SAMPLES)])
        within = Pairs(rows, take(self.labels, rows), rows, self.blocks, self.statistics)
        alone = Pairs.of(rows, full(len(rows), -1, rows), self.blocks)
        ratios = self.likelihood.gains(within) - self.likelihood.gains(alone)
        return float(np.median(to_host(ratios)))

    def has_partition_of(self, other: "State") -> bool:
        return bool((self.leaders[self.labels] == other.leaders[other.labels]).all())

    def score(self, blocks: Array, counts: Array) -> Array:
        """Return the terms, (K,), that blocks (K, S) of these sizes would add to the log joint."""
        terms = self.likelihood.log_marginal(blocks) + take(self.prior.scores, counts)
        return library(terms).where(counts > 0, terms, 0)

    @property
    def owners(self) -> Array:
        """(N,) each atom's client."""
        return self.clients.owners_beside(self.labels)

    @cached_property
    def block_sizes(self) -> Array:
        """(N,) the size of each atom's block."""
        return take(self.counts, self.labels)

    @cached_property
    def blocks(self) -> Array:
        """(L, S) the blocks' summed statistics."""
        return sum_rows(self.statistics, self.labels, len(self.counts))

    @cached_property
    def scores(self) -> Array:
        """(L,) each block's term in the log joint."""
        return self.likelihood.log_marginal(self.blocks) + take(self.prior.scores, self.counts)

    @cached_property
    def log_joint(self) -> float:
        constant = self.likelihood.log_constant + self.prior.constant - self.clients.log_orderings
        return float(self.scores.sum()) + constant

    @cached_property
    def leaders(self) -> Array:
        """(L,) the last atom of each block, which names it in a way that compares across states."""
        ties = full(len(self.labels), 0, self.statistics)
        return argmax_by_label(ties, self.labels, len(self.counts))


def beside(prior: BlockPrior, like: Array) -> BlockPrior:
    """Put the prior's tables where `like` is."""
    scores, gains = send(np.stack([prior.scores, prior.gains]), like)
    return replace(prior, scores=scores, gains=gains)


def open_blocks(labels: Array, first: int) -> Array:
    """Give each atom with a negative label a block of its own, numbered from `first`."""
    alone = labels < 0
    return library(labels).where(alone, first - 1 + alone.cumsum(0), labels)


def _without_gaps(labels: Array, span: int, count: int | None = None) -> tuple[Array, Array]:
    """Renumber the `count` labels that are in use from 0. Also return the blocks' sizes."""
    numbers = (count_labels(labels, span) > 0).cumsum(0) - 1
    labels = take(numbers, labels)
    return labels, count_labels(labels, int(numbers[-1]) + 1 if count is None else count)


@compiled()
def _argmax_by_label(values: Floats, labels: Indices, count: int) -> Indices:
    largest, positions = np.full(count, -np.inf), np.zeros(count, np.int64)
    for index in range(len(labels)):
        if values[index] >= largest[labels[index]]:
            largest[labels[index]], positions[labels[index]] = values[index], index
    return positions


@twin(_argmax_by_label)
def argmax_by_label(values: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return where each label's largest value last occurs, (count,), or 0 for one not in use."""
    largest = values.new_full((count,), -np.inf).scatter_reduce_(0, labels, values, "amax")
    tops = arange(len(labels), labels) * (values == largest[labels])
    return labels.new_zeros(count).scatter_reduce_(0, labels, tops, "amax")

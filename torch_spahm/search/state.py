"""A partition of the local atoms into blocks, with its exact log joint."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.families.base import Family, Learner
from torch_spahm.prior import BetaBernoulli, BlockPrior
from torch_spahm.search.clients import Clients, Floats, Indices, send, to_host

MIN_GAIN = 1e-6
"""A rise of the log joint below this is taken for rounding."""

_PAIRS_PER_ATOM = 64  # up to here, a table of all (client, block) pairs is small, and beats sorting


@dataclass(frozen=True)
class State:
    """A partition with at most one atom of each client in a block, and the hyperparameters.

    Attributes:
        labels: (N,) each atom's block, from 0 to L - 1.
        counts: (L,) the blocks' sizes, all positive.
        blocks: (L, S) the blocks' summed statistics.
    """

    clients: Clients
    labels: Indices
    counts: Indices
    blocks: Tensor
    family: Family
    prior: BlockPrior

    @classmethod
    def of(cls, clients: Clients, labels: Indices, family: Family, prior: BlockPrior) -> "State":
        """Build the state for labels that may have gaps. A negative label means alone."""
        labels = open_blocks(labels, labels.max() + 1)
        counts = np.bincount(labels)
        labels, counts = ((counts > 0).cumsum() - 1)[labels], counts[counts > 0]
        blocks = sum_by_label(clients.statistics, labels, len(counts))
        return cls(clients, labels, counts, blocks, family, prior)

    def relabel(self, labels: Indices) -> "State":
        return State.of(self.clients, labels, self.family, self.prior)

    def refit(self, learner: Learner, given: BetaBernoulli) -> "State":
        """Raise the log joint over the hyperparameters that the user left free."""
        family = learner.fit(self.family, self.blocks)
        prior = BlockPrior.fit(given, self.counts, len(self.clients))
        fitted = replace(self, family=family, prior=prior)
        return fitted if fitted.log_joint >= self.log_joint else self

    def score(self, blocks: Tensor, counts: Indices) -> Floats:
        """Return the terms, (K,), that blocks (K, S) of these sizes would add to the log joint."""
        return to_host(self.family.log_marginal(blocks)) + self.prior.scores[counts]

    @cached_property
    def scores(self) -> Floats:
        """(L,) each block's term in the log joint."""
        return self.score(self.blocks, self.counts)

    @cached_property
    def log_joint(self) -> float:
        return float(self.scores.sum()) + self.prior.constant - self.clients.log_orderings

    @cached_property
    def leaders(self) -> Indices:
        """(N,) the last atom of each atom's block: labels that compare across states."""
        last = np.zeros(len(self.counts), dtype=np.int64)
        np.maximum.at(last, self.labels, np.arange(len(self.labels)))
        return last[self.labels]

    @cached_property
    def seats(self) -> Indices:
        """(N,) the keys of the (client, block) pairs that hold an atom."""
        return self.clients.owners * len(self.counts) + self.labels

    def is_seated(self, owners: Indices, blocks: Indices) -> np.ndarray:
        """Say, pair by pair, whether a client has an atom in a block."""
        keys = owners * len(self.counts) + blocks
        small = len(self.clients) * len(self.counts) <= _PAIRS_PER_ATOM * len(self.labels)
        return np.isin(keys, self.seats, kind="table" if small else "sort")


def open_blocks(labels: Indices, first: int) -> Indices:
    """Give each atom with a negative label a block of its own, numbered from `first`."""
    alone = labels < 0
    return np.where(alone, first - 1 + alone.cumsum(), labels)


def joining_gains(family: Family, atoms: Tensor, blocks: Tensor, prior_gains: Floats) -> Tensor:
    """Return the rise in the log joint when an atom joins a block.

    Shapes: atoms (..., n, S), blocks (..., L, S) and prior_gains (..., L) give (..., n, L).
    """
    prior = send(prior_gains, atoms).unsqueeze(-2)
    return family.log_predictive(atoms, blocks).add_(prior)


def with_empty_block(blocks: Tensor, counts: Indices) -> tuple[Tensor, Indices]:
    """Append an empty block. To join it is to open a new one."""
    return torch.nn.functional.pad(blocks, (0, 0, 0, 1)), np.append(counts, 0)

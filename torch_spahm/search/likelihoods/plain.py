"""The likelihood and the learner that serve any family, through its public methods alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families import Family
from torch_spahm.search.arrays import (
    Array,
    Indices,
    as_tensor,
    chunk_rows,
    on_host,
    slices,
    take,
    working,
)
from torch_spahm.search.likelihoods.base import Likelihood, Pairs
from torch_spahm.search.sums import rows_or_zeros


class Learner:
    """Learns a family's hyperparameters on one data set. This base class keeps them as given.

    Attributes:
        starts: Complete families to search from. All have the same statistics.
        num_noise_parameters: How many learned values say how far copies may scatter. They can
            make chance neighbours look like copies, so sharing has to pay for each.
        num_prior_parameters: How many are known to be learned from the global atoms alone.
    """

    num_prior_parameters = 0

    def __init__(self, starts: Sequence[Family], num_noise_parameters: int = 0) -> None:
        self.starts = starts
        self.num_noise_parameters = num_noise_parameters

    def fit(self, family: Family, blocks: Tensor) -> Family:
        """Fit the blocks, (L, S), from `family`. The search keeps the better of the two."""
        return family

    def likelihood(self, start: Family, atoms: Tensor, sizes: Indices) -> Likelihood:
        """Apply one of `starts` to the atoms, (N, D), of consecutive clients, (J,), to learn on."""
        return PlainLikelihood(start, self, working(start.statistics(atoms)), len(atoms))

    def finish(self, family: Family, blocks: Tensor) -> Family:
        """Return the family to report for the final blocks, (L, S)."""
        return family


@dataclass(frozen=True, eq=False)
class PlainLikelihood(Likelihood):
    """A likelihood with the fixed statistics `table`, and no latent variables."""

    family: Family
    learner: Learner
    table: Array
    num_atoms: int

    def statistics(self) -> Array:
        return self.table[: self.num_atoms]

    def joining(self, pairs: Pairs) -> Array:
        return take(self.table, pairs.rows)

    def gains(self, pairs: Pairs) -> Array:
        rows, hosts, without, blocks, statistics = pairs
        if len(rows) == 0:
            return blocks[:0, 0]
        size, parts = chunk_rows(blocks, blocks.shape[1]), []

        def sums(which: Array) -> Array:
            return rows_or_zeros(blocks, hosts[which]) - rows_or_zeros(statistics, without[which])

        for own in slices(len(rows), size):
            parts.append(self.log_marginal(sums(own) + take(self.table, rows[own])))
        if not on_host(rows):
            before = [self.log_marginal(sums(own)) for own in slices(len(rows), size)]
            return torch.cat(parts) - torch.cat(before)
        # Many pairs have one host. To find which, a device would have to be waited for.
        keys = hosts * (len(statistics) + 1) + without
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        before = [self.log_marginal(sums(firsts[own])) for own in slices(len(firsts), size)]
        return np.concatenate(parts) - np.concatenate(before)[which]

    def log_marginal(self, blocks: Array) -> Array:
        return working(self.family.log_marginal(as_tensor(blocks)))

    def ranking(self, blocks: Array, bonus: Array) -> Callable[[Array], Array]:
        def rank(rows: Array) -> Array:
            atoms = as_tensor(take(self.table, rows))
            return working(self.family.log_predictive(atoms, as_tensor(blocks))) + bonus

        return rank

    def first(self, num_atoms: int) -> Self:
        return replace(self, num_atoms=num_atoms)

    def refit(self, statistics: Array, labels: Array, blocks: Array) -> tuple[Self, Array]:
        return replace(self, family=self.learner.fit(self.family, as_tensor(blocks))), statistics

    def finish(
        self, statistics: Array, labels: Array, blocks: Array
    ) -> tuple[Family, Tensor, float]:
        sums = as_tensor(blocks)
        family = self.learner.finish(self.family, sums)
        return family, sums, float(family.log_marginal(sums).sum())

    def adopt(self, blocks: Tensor) -> Array:
        return working(blocks)

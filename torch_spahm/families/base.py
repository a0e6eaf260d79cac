"""What the search needs to know about a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families._likelihood import Likelihood, PlainLikelihood
from torch_spahm.families._support import Violation

_CHUNK_VALUES = 2**21


class Family(ABC):
    """An exponential family with a conjugate prior on its parameter, the global atom.

    A block of local atoms is known by the sum of their statistics, S float64 numbers of which the
    first is the count. An empty block is all zeros.
    """

    @abstractmethod
    def statistics(self, atoms: Tensor) -> Tensor:
        """Map atoms, (N, D), to additive statistics, (N, S), whose first column is 1."""

    @abstractmethod
    def log_marginal(self, blocks: Tensor) -> Tensor:
        """Return log ∫ p(θ) Π p(v | θ) dθ over each block's atoms v: (..., S) to (...)."""

    @abstractmethod
    def estimate(self, blocks: Tensor) -> Tensor:
        """Return each block's global atom, the posterior mean: (L, S) to (L, D)."""

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        """Return log p(atom | block) from statistics: (..., n, S) and (..., L, S) to (..., n, L).

        This follows from `log_marginal`. Override it where a matrix product is faster.
        """
        rows = max(1, _CHUNK_VALUES // max(1, blocks.numel()))
        joined = [
            self.log_marginal(part.unsqueeze(-2) + blocks.unsqueeze(-3))
            for part in atoms.split(rows, dim=-2)
        ]
        return torch.cat(joined, dim=-2) - self.log_marginal(blocks).unsqueeze(-2)

    def _violation(self, atoms: Tensor) -> Violation | None:
        """Find the first of the finite atoms, (N, D), that lies outside the family's support."""
        return None

    def _alone(self, atoms: Tensor) -> Tensor:
        """Return the global atoms that stand for outliers, (N, D), unmoved by a learned prior."""
        return self.estimate(self.statistics(atoms))

    def _outliers(self, atoms: Tensor) -> Tensor:
        """Flag the atoms, (N, D) to (N,), that match nothing and would spoil what is learned."""
        return torch.zeros(len(atoms), dtype=torch.bool, device=atoms.device)

    def _far_clients(self, atoms: Tensor, sizes: np.ndarray) -> np.ndarray:
        """Flag the consecutive clients of these sizes, (J,), that would spoil what is learned."""
        return np.zeros(len(sizes), dtype=bool)

    def _likelihood(self, atoms: Tensor, sizes: np.ndarray) -> Likelihood:
        """Apply this complete family to the atoms, (N, D), of consecutive clients, (J,)."""
        return PlainLikelihood(self, None, self.statistics(atoms), len(atoms))

    def _learner(self, atoms: Tensor, owners: Tensor) -> "Learner":
        """Prepare to learn the unset hyperparameters from atoms, (N, D), of clients `owners`."""
        return Learner([self])


class Learner:
    """Learns a family's hyperparameters on one data set. This base class keeps them as given.

    Attributes:
        starts: Complete families to search from. All have the same statistics.
        num_noise_parameters: How many learned values say how far copies may scatter. They can
            make chance neighbours look like copies, so sharing has to pay for each.
        num_prior_parameters: How many are known to be learned from the global atoms alone.
        may_use_autograd: If not, the search runs in inference mode.
    """

    num_prior_parameters = 0
    may_use_autograd = True

    def __init__(self, starts: Sequence[Family], num_noise_parameters: int = 0) -> None:
        self.starts = starts
        self.num_noise_parameters = num_noise_parameters

    def fit(self, family: Family, blocks: Tensor) -> Family:
        """Fit the blocks, (L, S), from `family`. The search keeps the better of the two."""
        return family

    def likelihood(self, start: Family, atoms: Tensor, sizes: np.ndarray) -> Likelihood:
        """Apply one of `starts` to the atoms, (N, D), of consecutive clients, (J,), to learn on."""
        return PlainLikelihood(start, self, start.statistics(atoms), len(atoms))

    def finish(self, family: Family, blocks: Tensor) -> Family:
        """Return the family to report for the final blocks, (L, S)."""
        return family

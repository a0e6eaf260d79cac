"""The maths that defines a likelihood."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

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

    def violation(self, atoms: Tensor) -> Violation | None:
        """Find the first of the finite atoms, (N, D), that lies outside the family's support."""
        return None

"""A family applied to one table of atoms: all that the matcher's search sees of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from torch_spahm.families.base import Family, Learner

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]


def chunk_rows(device: torch.device, values_per_row: int) -> int:
    """Return how many rows to work on at once: a CPU cache's worth, or enough to fill a GPU."""
    budget = 2**26 if device.type == "cuda" else 2**17
    return max(1, budget // max(1, values_per_row))


class Likelihood(ABC):
    """The likelihood of N atoms, which are known by their rows, at one setting of hyperparameters.

    As in a `Family`, a block is the sum of its atoms' statistics. But an atom may also have latent
    variables of its own, such as a noise scale. Its statistics then depend on the block that it is
    in, so the search holds them, and asks for new ones when the atom moves.
    """

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where statistics and blocks are."""

    @property
    @abstractmethod
    def working_device(self) -> torch.device:
        """Where the atoms are, and so the results of `ranking` and `finish`."""

    @abstractmethod
    def statistics(self) -> Tensor:
        """Return the statistics, (N, S), of atoms about whose blocks nothing is known."""

    @abstractmethod
    def joining(self, rows: Indices, hosts: Tensor) -> Tensor:
        """Return the statistics, (n, S), with which atoms, (n,), would each join a host, (n, S)."""

    @abstractmethod
    def log_marginal(self, blocks: Tensor) -> Floats:
        """Return each block's term in the log joint: (L, S) to (L,)."""

    @property
    def log_constant(self) -> float:
        """The term in the log joint that belongs to no block."""
        return 0.0

    @abstractmethod
    def ranking(self, blocks: Tensor, bonus: Floats) -> Callable[[Indices], Tensor]:
        """Return a fast function from rows, (n,), to their rough gains at all blocks, (n, L).

        They include each block's `bonus`, (L,), and may be off by a constant for each atom.
        """

    @abstractmethod
    def gains(
        self, rows: Indices, blocks: Tensor, pairs: Indices, statistics: Tensor, without: Indices
    ) -> Floats:
        """Return the rise in `log_marginal`, (n, k), for a few blocks an atom.

        Atom ``rows[a]`` joins ``blocks[pairs[a, b]]``, after ``statistics[without[a, b]]`` has left
        that block. Nothing leaves where `without` is -1.
        """

    @property
    def num_dimensions(self) -> int | None:
        """The d of `positions`, or None if they are of no use."""
        return None

    def positions(self, rows: Indices, blocks: Tensor) -> tuple[Floats, Floats]:
        """Place atoms, (n, d), and blocks, (L, d), so that near means likely."""
        raise NotImplementedError

    @abstractmethod
    def first(self, num_atoms: int) -> Self:
        """Return the likelihood of the table's first atoms, as of clients yet to be placed."""

    def simpler(self) -> Self | None:
        """Return one that learns no correlation, if atoms are too few to tell it from sharing."""
        return None

    @abstractmethod
    def refit(self, statistics: Tensor, labels: Indices, blocks: Tensor) -> tuple[Self, Tensor]:
        """Fit what is free to a partition. Return the new likelihood and the atoms' statistics."""

    @abstractmethod
    def finish(
        self, statistics: Tensor, labels: Indices, blocks: Tensor
    ) -> tuple["Family", Tensor, float]:
        """Return the family to report, the blocks in its statistics, and the log likelihood."""

    def adopt(self, blocks: Tensor) -> Tensor:
        """Convert blocks that `finish` returned, (L, ·), into ones to score atoms at, (L, S)."""
        return blocks


@dataclass(frozen=True, eq=False)
class PlainLikelihood(Likelihood):
    """The likelihood of any family, with the fixed statistics `table` and no latent variables."""

    family: "Family"
    learner: "Learner | None"
    table: Tensor
    num_atoms: int

    @property
    def device(self) -> torch.device:
        return self.table.device

    working_device = device

    def statistics(self) -> Tensor:
        return self.table[: self.num_atoms]

    def joining(self, rows: Indices, hosts: Tensor) -> Tensor:
        return self.table[self._send(rows)]

    def log_marginal(self, blocks: Tensor) -> Floats:
        return self.family.log_marginal(blocks).cpu().numpy()

    def ranking(self, blocks: Tensor, bonus: Floats) -> Callable[[Indices], Tensor]:
        extra = self._send(bonus)
        return lambda rows: self.family.log_predictive(self.table[self._send(rows)], blocks) + extra

    def gains(
        self, rows: Indices, blocks: Tensor, pairs: Indices, statistics: Tensor, without: Indices
    ) -> Floats:
        span, size = len(statistics) + 1, chunk_rows(self.device, blocks.shape[1])
        keys, inverse = np.unique((pairs * span + without + 1).ravel(), return_inverse=True)
        sources, leavers = self._send(np.stack(np.divmod(keys, span)))
        hosts = blocks[sources] - statistics[leavers - 1] * (leavers > 0).unsqueeze(1)
        before = torch.cat([self.family.log_marginal(part) for part in hosts.split(size)])
        indices = self._send(np.stack([rows.repeat(pairs.shape[1]), inverse]))
        found = [
            self.family.log_marginal(self.table[own] + hosts[host]) - before[host]
            for own, host in indices.split(size, dim=1)
        ]
        return torch.cat(found).cpu().numpy().reshape(pairs.shape)

    def first(self, num_atoms: int) -> Self:
        return replace(self, num_atoms=num_atoms)

    def refit(self, statistics: Tensor, labels: Indices, blocks: Tensor) -> tuple[Self, Tensor]:
        if self.learner is None:
            return self, statistics
        return replace(self, family=self.learner.fit(self.family, blocks)), statistics

    def finish(
        self, statistics: Tensor, labels: Indices, blocks: Tensor
    ) -> tuple["Family", Tensor, float]:
        family = self.learner.finish(self.family, blocks) if self.learner else self.family
        return family, blocks, float(family.log_marginal(blocks).sum())

    def _send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

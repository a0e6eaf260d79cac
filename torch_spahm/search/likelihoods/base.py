"""A family applied to one table of atoms: all that the matcher's search sees of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

from torch import Tensor

from torch_spahm.families import Family
from torch_spahm.search.arrays import Array, Floats, Indices, full


class Pairs(NamedTuple):
    """Atom ``rows[p]`` joins ``blocks[hosts[p]]``, after ``statistics[without[p]]`` has left it.

    Attributes:
        rows: (P,).
        hosts: (P,) with -1 for an empty block.
        without: (P,) with -1 where nothing leaves.
        blocks: (L, S).
        statistics: (N, S).
    """

    rows: Array
    hosts: Array
    without: Array
    blocks: Array
    statistics: Array

    @classmethod
    def of(cls, rows: Array, hosts: Array, blocks: Array) -> Self:
        """Pair atoms with blocks that nothing leaves."""
        return cls(rows, hosts, full(len(rows), -1, rows), blocks, blocks)


class Likelihood(ABC):
    """The likelihood of N atoms, which are known by their rows, at one setting of hyperparameters.

    As in a `Family`, a block is the sum of its atoms' statistics. But an atom may also have latent
    variables of its own, such as a noise scale. Its statistics then depend on the block that it is
    in, so the search holds them, and asks for new ones when the atom moves.

    Attributes:
        is_thread_safe: Whether several threads may call a `ranking` at once.
    """

    is_thread_safe = False

    @property
    def has_latents(self) -> bool:
        """Whether the atoms have latent variables, so that one `refit` leaves work for the next."""
        return True

    @abstractmethod
    def statistics(self) -> Array:
        """Return the statistics, (N, S), of atoms about whose blocks nothing is known."""

    @abstractmethod
    def joining(self, pairs: Pairs) -> Array:
        """Return the statistics, (P, S), with which the atoms would join their hosts."""

    @abstractmethod
    def gains(self, pairs: Pairs) -> Array:
        """Return the rise in each host's `log_marginal`: (P,)."""

    @abstractmethod
    def log_marginal(self, blocks: Array) -> Array:
        """Return each block's term in the log joint: (L, S) to (L,)."""

    @property
    def log_constant(self) -> float:
        """The term in the log joint that belongs to no block."""
        return 0.0

    @abstractmethod
    def ranking(self, blocks: Array, bonus: Array) -> Callable[[Array], Array]:
        """Return a fast function from rows, (n,), to their rough gains at all blocks, (n, L).

        They include each block's `bonus`, (L,), and may be off by a constant for each atom.
        """

    @property
    def num_dimensions(self) -> int | None:
        """The d of `positions`, or None if they are of no use."""
        return None

    def positions(self, rows: Indices, blocks: Floats) -> tuple[Floats, Floats]:
        """Place atoms, (n, d), and blocks, (L, d), so that near means likely."""
        raise NotImplementedError

    @abstractmethod
    def first(self, num_atoms: int) -> Self:
        """Return the likelihood of the table's first atoms, as of clients yet to be placed."""

    def simpler(self) -> Self | None:
        """Return one that learns no correlation, if atoms are too few to tell it from sharing."""
        return None

    @abstractmethod
    def refit(self, statistics: Array, labels: Array, blocks: Array) -> tuple[Self, Array]:
        """Fit what is free to a partition. Return the new likelihood and the atoms' statistics."""

    @abstractmethod
    def finish(
        self, statistics: Array, labels: Array, blocks: Array
    ) -> tuple[Family, Tensor, float]:
        """Return the family to report, the blocks in its statistics, and the log likelihood."""

    @abstractmethod
    def adopt(self, blocks: Tensor) -> Array:
        """Convert blocks that `finish` returned, (L, ·), into ones to score atoms at, (L, S)."""

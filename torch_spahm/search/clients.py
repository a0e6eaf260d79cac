"""Which rows of the table of atoms belong to which client."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from torch_spahm.search.arrays import Array, Flags, Indices, on_host, send


@dataclass(frozen=True)
class Clients:
    """The sizes, (J,), of clients whose atoms follow one another in a table."""

    sizes: Indices

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def offsets(self) -> Indices:
        """(J + 1,) where each client's rows start."""
        return np.append(0, self.sizes.cumsum())

    @cached_property
    def owners(self) -> Indices:
        """(N,) each atom's client."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def owners_beside(self, like: Array) -> Array:
        """Return `owners` where `like` is. They are sent there only once."""
        if on_host(like):
            return self.owners
        if like.device not in self._sent:
            self._sent[like.device] = send(self.owners, like)
        return self._sent[like.device]

    @cached_property
    def _sent(self) -> dict[object, Array]:
        return {}

    @cached_property
    def log_orderings(self) -> float:
        """Σ_j log L_j!"""
        return float(gammaln(self.sizes + 1).sum())

    @property
    def num_atoms(self) -> int:
        return int(self.offsets[-1])

    def first(self, count: int) -> "Clients":
        return Clients(self.sizes[:count])

    def only(self, flags: Flags) -> "Clients":
        """Return the clients that have flagged atoms, (N,), with those atoms alone."""
        sizes = np.bincount(self.owners[flags])
        return Clients(sizes[sizes > 0])

    def rows_of(self, chosen: Indices) -> Indices:
        """Return the rows of the `chosen` clients, client after client."""
        sizes = self.sizes[chosen]
        shifts = self.offsets[chosen] - (sizes.cumsum() - sizes)
        return np.arange(sizes.sum()) + np.repeat(shifts, sizes)

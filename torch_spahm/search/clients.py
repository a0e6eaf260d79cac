"""Which rows of the table of atoms belong to which client."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import gammaln
from torch import Tensor

from torch_spahm.families._likelihood import Floats as Floats
from torch_spahm.families._likelihood import Indices as Indices

Flags = NDArray[np.bool_]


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


def send(values: np.ndarray, like: Tensor) -> Tensor:
    """Put host values on the device of `like`."""
    return torch.from_numpy(values).to(like.device)


def take(table: Tensor, rows: Indices) -> Tensor:
    """Return ``table[rows]`` for rows (n,), by the operation that is fastest at it."""
    return table.index_select(0, send(rows, table))


def select(table: Tensor, flags: Flags) -> Tensor:
    """Return the flagged rows, without a copy if that is all of them."""
    return table if flags.all() else take(table, np.flatnonzero(flags))


def to_host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()

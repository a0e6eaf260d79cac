"""All clients' atoms in one table, cut into padded batches of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import gammaln
from torch import Tensor

from torch_spahm.errors import InputError

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]

MAX_GAINS = 2**28
"""The most gains that one client may need: its atoms times the global atoms."""

# A CPU is fastest on what fits its cache, and a GPU on few, large products.
_BATCH_VALUES = {"cpu": 2**19, "cuda": 2**26}


@dataclass(frozen=True)
class Batch:
    """Some groups of atoms, such as clients, padded to the size n of the largest.

    Attributes:
        rows: (c, n) each atom's row in the table. Padding repeats a real row.
        real: (c, n) false on padding.
        statistics: (c, n, S).
    """

    rows: Indices
    real: NDArray[np.bool_]
    statistics: Tensor


@dataclass(frozen=True)
class Clients:
    """The statistics, (N, S), of all atoms, client after client, and the clients' sizes, (J,)."""

    statistics: Tensor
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

    def between(self, start: int, stop: int) -> "Clients":
        """View the clients from `start` up to `stop`."""
        rows = slice(self.offsets[start], self.offsets[stop])
        return Clients(self.statistics[rows], self.sizes[start:stop])

    def rows_of(self, chosen: Indices) -> Indices:
        """Return the rows of the `chosen` clients, client after client."""
        return consecutive(self.offsets[chosen], self.sizes[chosen])

    def batches(self, num_columns: int) -> Iterator[Batch]:
        """Batch the non-empty clients, for scoring against `num_columns` blocks."""
        if (largest := int(self.sizes.max())) * num_columns > MAX_GAINS:
            raise InputError(
                f"Matching a client of {largest:,} atoms against {num_columns:,} global atoms "
                f"needs more than the limit of {MAX_GAINS:,} gains. Fuse fewer atoms at once."
            )
        return self.padded(np.arange(self.offsets[-1]), self.sizes, num_columns)

    def padded(self, rows: Indices, sizes: Indices, num_columns: int) -> Iterator[Batch]:
        """Batch consecutive groups of `rows` that have the given `sizes`, the largest first."""
        starts = sizes.cumsum() - sizes
        waiting = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        budget = _BATCH_VALUES[self.statistics.device.type]
        width = max(num_columns, self.statistics.shape[1])
        while len(waiting):
            slots = np.arange(sizes[waiting[0]])
            count = max(1, budget // (len(slots) * width))
            groups, waiting = waiting[:count, None], waiting[count:]
            real = slots < sizes[groups]
            chosen = rows[starts[groups] + slots * real]
            yield Batch(chosen, real, take(self.statistics, chosen))


def consecutive(starts: Indices, sizes: Indices) -> Indices:
    """Concatenate the ranges with these starts and sizes."""
    return np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)


def send(values: np.ndarray, like: Tensor) -> Tensor:
    """Put host values on the device of `like`."""
    return torch.from_numpy(values).to(like.device)


def take(table: Tensor, rows: Indices) -> Tensor:
    """Return ``table[rows]`` for a matrix, by the operation that is fastest at it."""
    return table.index_select(0, send(rows.ravel(), table)).view(*rows.shape, table.shape[1])


def to_host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()

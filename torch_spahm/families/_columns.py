"""The moments of real-valued atoms' columns."""

from dataclasses import dataclass

import torch
from torch import Tensor

NEGLIGIBLE = 1e-12
"""The smallest share of a column's variance that sums of squares still resolve."""


@dataclass(frozen=True)
class Columns:
    """Each column's moments, all (D,). One that never `varies` has variance 1."""

    mean: Tensor
    variance: Tensor
    varies: Tensor

    @classmethod
    def of(cls, atoms: Tensor) -> "Columns":
        # Measured from a real atom, a constant column is exactly zero.
        x = atoms - atoms[0]
        offset = x.mean(0)
        squares = x.sub_(offset).square_()
        variance, mean = squares.mean(0), atoms[0] + offset
        varies = variance > (1e-15 * mean).square() + 1e-130
        variance = torch.where(varies, variance, 1.0)
        varies |= ~varies.any()  # atoms that are all the same are copies, whatever their scale
        return cls(mean, variance, varies)

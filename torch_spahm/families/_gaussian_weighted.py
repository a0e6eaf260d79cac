"""The Gaussian family's formulas when each atom has a weight w: v ~ N(θ, noise_variance / w)."""

import math

import torch
from torch import Tensor

from torch_spahm.families._gaussian_maths import MIN_WEIGHT, CentredGaussian
from torch_spahm.families.base import Family


class WeightedGaussian(CentredGaussian):
    """Statistics [1, log w, w, w·x, w·x²], of atoms whose last column is w.

    From the third on, they are those of w copies of an unweighted atom.
    """

    def statistics(self, atoms: Tensor) -> Tensor:
        weight = atoms[:, -1:]
        copies = super().statistics(atoms[:, :-1]).mul_(weight)
        return torch.cat([torch.ones_like(weight), weight.log(), copies], dim=1)

    def log_marginal(self, blocks: Tensor) -> Tensor:
        weight, average, scatter = self.moments(blocks)
        spread = torch.addcmul(self.noise_variance, weight, self.prior_variance)
        by_column = weight * (average - self.offset).square_() / spread
        by_column += spread.log_() + scatter / self.noise_variance
        count, log_weight = blocks[..., 0], blocks[..., 1]
        constant = len(self.origin) * (count * math.log(2 * math.pi) - log_weight)
        return -0.5 * (by_column.sum(-1) + constant + (count - 1) * self.noise_variance.log().sum())

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        # The variance depends on the atom and the block together, so no matrix product serves.
        return Family.log_predictive(self, atoms, blocks)

    def posterior(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        return super().posterior(blocks[..., 2:])

    def moments(self, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        width = len(self.origin)
        weight, total, squares = blocks[..., 2:].split([1, width, width], dim=-1)
        average = total / weight.clamp(min=MIN_WEIGHT)
        return weight, average, squares - total * average

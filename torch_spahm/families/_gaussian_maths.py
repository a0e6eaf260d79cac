"""The Gaussian family's formulas."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_spahm.families.base import Family

MIN_WEIGHT, MAX_WEIGHT = 1e-30, 1e30

_LOG_2PI = math.log(2 * math.pi)


@dataclass(frozen=True, eq=False)
class CentredGaussian(Family):
    """A Gaussian family with statistics [1, x, x²], where x = v - origin. All fields are (D,).

    An origin amid the data keeps the sums of squares from cancelling. It stays put while the mean,
    ``origin + offset``, is learned, so the statistics are computed only once.
    """

    origin: Tensor
    offset: Tensor
    prior_variance: Tensor
    noise_variance: Tensor

    def statistics(self, atoms: Tensor) -> Tensor:
        x = atoms - self.origin
        return torch.cat([x.new_ones(len(x), 1), x, x * x], dim=1)

    def log_marginal(self, blocks: Tensor) -> Tensor:
        count, average, scatter = self.moments(blocks)
        spread = torch.addcmul(self.noise_variance, count, self.prior_variance)
        by_column = count * (average - self.offset).square_() / spread
        by_column += spread.log_() + scatter / self.noise_variance
        count, log_noise = count.squeeze(-1), self.noise_variance.log().sum()
        constant = count * (len(self.origin) * _LOG_2PI + log_noise) - log_noise
        return -0.5 * (by_column.sum(-1) + constant)

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        # log N(x; θ, variance) is linear in [1, x, x²], so all pairs take one matrix product.
        theta, uncertainty = self.posterior(blocks)
        precision = uncertainty.add_(self.noise_variance).reciprocal_()
        linear = theta * precision
        constant = theta.mul_(linear).sub_(precision.log()).sum(-1, keepdim=True)
        constant.add_(len(self.origin) * _LOG_2PI).mul_(-0.5)
        return atoms @ torch.cat([constant, linear, precision.mul_(-0.5)], dim=-1).mT

    def estimate(self, blocks: Tensor) -> Tensor:
        return self.origin + self.posterior(blocks)[0]

    def posterior(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean, from the origin, and the variance of each block's θ: both (..., D)."""
        count, total = blocks[..., :1], blocks[..., 1 : 1 + len(self.origin)]
        ratio = self.noise_variance / self.prior_variance
        weight = (count + ratio).reciprocal_()
        return (total + ratio * self.offset).mul_(weight), weight.mul_(self.noise_variance)

    def moments(self, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each block's weight, (..., 1), its average and its scatter, both (..., D)."""
        width = len(self.origin)
        count, total, squares = blocks.split([1, width, width], dim=-1)
        average = total / count.clamp(min=MIN_WEIGHT)
        return count, average, squares - total * average

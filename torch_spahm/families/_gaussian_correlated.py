"""The Gaussian family's formulas when columns are correlated: whiten, and they are independent."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_spahm.families._covariance import Spread, Whitening
from torch_spahm.families._gaussian_maths import CentredGaussian
from torch_spahm.families.base import Family


@dataclass(frozen=True, eq=False)
class CorrelatedGaussian(Family):
    """The statistics of `white`, but with the sums left in the atoms' own coordinates.

    Saved blocks then do not depend on the signs that an eigensolver chose. Only the total of the
    squares matters, and that is the same for any of its choices.
    """

    mean: Tensor
    whitening: Whitening
    white: CentredGaussian

    @classmethod
    def of(cls, plain: CentredGaussian, spread: Spread) -> "CorrelatedGaussian":
        """Replace the variances of `plain`, whose origin is its mean, by those of `spread`."""
        zeros = torch.zeros_like(plain.origin)
        variance = torch.as_tensor(spread.whitening.prior_variance, device=zeros.device)
        return cls(plain.origin, spread.whitening, type(plain)(zeros, zeros, variance, zeros + 1))

    def statistics(self, atoms: Tensor) -> Tensor:
        width = len(self.mean)
        points = self.whitening.apply(atoms[:, :width] - self.mean)
        table = self.white.statistics(torch.cat([points, atoms[:, width:]], dim=1))
        table[:, self._sums] = self.whitening.undo(table[:, self._sums])
        return table

    def log_marginal(self, blocks: Tensor) -> Tensor:
        jacobian = blocks[..., 0] * self.whitening.log_det
        return self.white.log_marginal(self._whitened(blocks)) + jacobian

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        gains = self.white.log_predictive(self._whitened(atoms), self._whitened(blocks))
        return gains + self.whitening.log_det

    def estimate(self, blocks: Tensor) -> Tensor:
        return self.mean + self.whitening.undo(self.white.estimate(self._whitened(blocks)))

    @property
    def _sums(self) -> slice:
        return slice(-2 * len(self.mean), -len(self.mean))

    def _whitened(self, blocks: Tensor) -> Tensor:
        whitened = blocks.clone()
        whitened[..., self._sums] = self.whitening.apply(blocks[..., self._sums])
        return whitened

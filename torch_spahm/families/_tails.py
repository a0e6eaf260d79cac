"""How much further real copies stray than a Gaussian with independent columns predicts."""

import math

import torch
from torch import Tensor

from torch_spahm.families._gaussian_maths import CentredGaussian

_STANDARD_ERRORS = 3
_LEAST_SHARE = 1e-9


def noise_factor(
    family: CentredGaussian, statistics: Tensor, blocks: Tensor, labels: Tensor
) -> float:
    """Return the factor, 1 or more, by which the noise variance should grow.

    Heavy tails and correlated columns both spread the copies' squared distances wider than a
    chi-square's, and every gain of the search with them. The factor undoes that.

    The atoms' `statistics`, (N, S), were summed into `blocks`, (L, S), by `labels`, (N,).
    """
    squares = _squared_residuals(family, statistics, blocks, labels)
    independent = min(len(squares), len(labels) - len(blocks))  # a block's residuals sum to zero
    if independent < 3:
        return 1.0
    precision = family.noise_variance.reciprocal()
    shares = squares.mean(0) * precision
    gaussian_variance = 2 * float(shares.square().sum())
    if gaussian_variance == 0:
        return 1.0
    excess = float((squares @ precision).var()) / gaussian_variance
    freedom = 2 * float(shares.sum()) ** 2 / gaussian_variance
    standard_error = math.sqrt((2 + 12 / freedom) / independent)  # by a chi-square's kurtosis
    if excess <= 1 + _STANDARD_ERRORS * standard_error:
        return 1.0
    # Noise as wide as all the atoms would join strangers, so stop halfway there on a log scale.
    room = 1 + float((family.prior_variance * precision).mean())
    return math.sqrt(min(excess, room))


def _squared_residuals(
    family: CentredGaussian, statistics: Tensor, blocks: Tensor, labels: Tensor
) -> Tensor:
    """Return an unbiased estimate of the noise variance from each of M shared atoms, (M, D)."""
    weight, values = family.unpack(statistics)
    total, average, _ = family.moments(blocks)
    share_of_others = 1 - weight / total[labels]
    # An atom that is alone, or that outweighs its company past rounding, is its block's average.
    shared = torch.nonzero(share_of_others[:, 0] > _LEAST_SHARE)[:, 0]
    residuals = average[labels[shared]].sub_(values[shared])
    return residuals.square_().mul_((weight / share_of_others)[shared])

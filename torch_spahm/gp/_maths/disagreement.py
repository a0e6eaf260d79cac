"""How much the clients' own fits differ from the fused one, beyond what their noise explains."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm.gp._maths.factors import Factor
from torch_spahm.gp._maths.linalg import times
from torch_spahm.gp._maths.posterior import Posterior

_CHANCE = 3.0  # standard deviations of a chi-squared


def disagreement(fused: Posterior, factors: Sequence[Factor], means: Sequence[Tensor]) -> Tensor:
    """Return the variance between clients, of shape `tasks`, in units of the factors' noise.

    A factor's precision weighs differences at its points as its rows would. So it gives the sum,
    over those rows, of the squared gap between the client's own `means` (*tasks, M) and the fused
    ones. Noise alone puts up to 1 into that for each point, and the fused variance covers more.
    """
    excess, rows = [], []
    for factor, own in zip(factors, means, strict=True):
        gap = times(factor.root.mT, own - fused.mean_at(factor.points)).square().sum(-1)
        covered = (factor.precision * fused.covariance_at(factor.points)).sum((-2, -1))
        excess.append(gap - covered - own.shape[-1])
        rows.append(factor.root.sum(-2).square().sum(-1))  # what it knows of a constant
    total, count = torch.stack(excess).sum(0), sum(own.shape[-1] for own in means)
    return total * (total > _CHANCE * (2 * count) ** 0.5) / torch.stack(rows).sum(0).clamp_min(1)

"""How far apart two inputs are, to a kernel."""

import math

import torch
from torch import Tensor

from torch_spahm.gp._maths.hyperparameters import split
from torch_spahm.gp._maths.linalg import diagonal
from torch_spahm.gp._maths.prior import Prior

_PROBES = 8
_LONGEST = 2.0  # standard deviations of the points
_NOTICEABLE = 0.1  # of the prior variance


def lengthscales(prior: Prior, points: Tensor) -> Tensor:
    """Measure each feature's lengthscale around `points` (L, D), whatever the kernel. Return (D,).

    It is read off the semivariogram, which is h²/2ℓ² of an RBF kernel's variance at a short step h.
    It is never more than two standard deviations of the points, and so 0 for a constant feature.
    """
    longest = _LONGEST * points.std(0, correction=0)
    probes = points[:: -(-len(points) // _PROBES)]
    steps = 2.0 ** torch.arange(-10, 1, dtype=points.dtype, device=points.device)
    variance, found = prior.variance(probes), []
    for shift in torch.diag(longest):
        moved = (probes + steps[:, None, None] * shift).flatten(0, 1)
        shape = (len(steps), len(probes))
        cross = diagonal(prior.covariance(moved, probes).unflatten(-2, shape))
        level = (prior.variance(moved).unflatten(-1, shape) + variance[..., None, :]) / 2
        lost = (1 - cross.sum(-1) / level.sum(-1)).reshape(-1, len(steps)).amax(0).nan_to_num()
        first = min(int((lost.cummax(0).values < _NOTICEABLE).sum()), len(steps) - 1)
        found.append(steps[first] / (2 * lost[first].clamp_min(1e-12)).sqrt())
    return torch.stack(found).clamp_max(1) * longest


def shortened(prior: Prior, points: Tensor, most: float) -> Tensor:
    """Return the hyperparameters, with no lengthscale over `most` deviations of `points` (L, D)."""
    cap = log_spreads(prior, points) + math.log(most)
    return torch.where(cap.isfinite(), prior.hyperparameters.minimum(cap), prior.hyperparameters)


def log_spreads(prior: Prior, points: Tensor) -> Tensor:
    """Lay out the logarithms of the features' standard deviations as hyperparameters, (P,).

    Each goes where its feature's lengthscale is, and the rest are NaN. So are all of a custom
    prior's, since its kernel may not act on the inputs themselves.
    """
    found = torch.full_like(prior.hyperparameters, torch.nan)
    if "custom" in prior.blueprint:
        return found
    inputs = prior.units.inward(points)
    spread = inputs.std(0, correction=0)
    spread = spread * (spread > 1e-10 * inputs.abs().amax(0))  # a constant, but for rounding
    for slot, value in split(found, prior.slots):
        if slot.name == "raw_lengthscale" and not hasattr(slot.module, "raw_period_length"):
            own = spread if slot.module.active_dims is None else spread[slot.module.active_dims]
            value.copy_((own if value.shape[-1] > 1 else own.norm()).log())
    return found

"""The posterior of a linear model's weights, and the prior variances that its evidence favours."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_spahm.gp._layers.features import Groups
from torch_spahm.gp._maths.linalg import cholesky, diagonal, root_of_inverse, times

# On six small tables, neither mattered much: the first from 1 to 16, the second from 0.001 to 0.1.
_KINSHIP = 1.0  # the degrees of freedom of a group's variance about its kind's
_ANCHOR = 0.01  # and about the usual one: enough to keep it from 0, whence it could not return
# An optional kind is fitted as if one more weight had been seen to be 0, or its variance would
# follow the noise. On twelve tables, 1 ties with 0 overall and is better where the signal is weak,
# and 3 loses real bends.
_DOUBT = 1.0
_SETTLED = 0.05  # the change in any group's number of well-determined weights
LEAST_NOISE = 1e-6


class Weights(NamedTuple):
    """For T outputs: N(mean, root·rootᵀ), (T, P) and (T, P, P), given (T, G) and a noise, (T,)."""

    mean: Tensor
    root: Tensor
    variances: Tensor
    noise: Tensor


def posterior(gram: Tensor, prior: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and root, given weights' variances (T, P).

    `gram`, (T, P + 1, P + 1), is that of the features with the target last.
    """
    gram = gram / noise[:, None, None]
    root = root_of_inverse(gram[:, :-1, :-1] + torch.diag_embed(1 / prior))
    return times(root, times(root.mT, gram[:, :-1, -1])), root


def squared_error(gram: Tensor, mean: Tensor) -> Tensor:
    contrast = torch.cat([mean, -torch.ones_like(mean[:, :1])], 1)
    return (contrast * times(gram, contrast)).sum(1).clamp_min(0)


def learn_weights(
    gram: Tensor,
    groups: Groups,
    variances: Tensor,
    noise: Tensor,
    rows: float | None,
    steps: int = 20,
) -> Weights:
    """Climb the evidence by MacKay's fixed point. Without a count of `rows`, the noise is known.

    Outputs with a known noise are classes, which are alike enough to share their variances.
    """
    before = torch.zeros_like(variances)
    for _ in range(steps):
        prior, scaled = variances[:, groups.of], gram / noise[:, None, None]
        lower = cholesky(scaled[:, :-1, :-1] + torch.diag_embed(1 / prior))
        covariance = torch.cholesky_inverse(lower)
        mean = times(covariance, scaled[:, :-1, -1])
        each = torch.stack([mean.square(), 1 - diagonal(covariance) / prior])
        squares, known = each.new_zeros(2, *variances.shape).index_add_(2, groups.of, each)
        variances = updated(variances, squares, known, groups, tied=rows is None)
        if rows is not None:  # one row's worth of the last noise serves a handful of rows
            spare = (rows - known.sum(1)).clamp_min(0)
            noise = ((squared_error(gram, mean) + noise) / (spare + 1)).clamp_min(LEAST_NOISE)
        if (known - before).abs().max() < _SETTLED:
            break
        before = known
    return Weights(*posterior(gram, variances[:, groups.of], noise), variances, noise)


def updated(
    variances: Tensor, squares: Tensor, known: Tensor, groups: Groups, tied: bool
) -> Tensor:
    """Return new variances, (T, G), from the groups' squared means and well-determined weights."""
    if tied:
        squares, known = (each.sum(0).expand_as(each) for each in (squares, known))
    squares, known = squares + _ANCHOR * groups.usual, known.clamp_min(0) + _ANCHOR
    kin = (groups.kinds[:, None] == groups.kinds).to(squares)
    known = known + _DOUBT * groups.is_optional / kin.sum(0)
    for _ in range(5):  # the likeliest scale of an inverse-χ² prior is the harmonic mean
        scale = kin.sum(0) / ((1 / variances) @ kin)
        variances = (squares + _KINSHIP * scale) / (known + _KINSHIP)
    return variances

"""Special functions that PyTorch lacks, in the forms that the families need."""

import math
from typing import TypeVar

import numpy as np
import torch
from scipy.special import gammaln
from torch import Tensor

Values = TypeVar("Values", Tensor, np.ndarray)

_CHUNK_VALUES = {"cpu": 2**16, "cuda": 2**24}

_SERIES_LIMIT = 50.0
_SERIES_TERMS = 64
# Debye's polynomials u_k(t) / t^k in powers of t², each with its denominator.
_DEBYE = (
    ((3, -5), 24),
    ((81, -462, 385), 1152),
    ((30375, -369603, 765765, -425425), 414720),
    ((4465125, -94121676, 349922430, -446185740, 185910725), 39813120),
)


def log_rising_factorials(bases: Tensor, counts: Tensor) -> Tensor:
    """Return Σ_k lnΓ(base_k + count_k) - lnΓ(base_k) for all pairs.

    Shapes: bases (..., L, K) and counts (..., n, K) give (..., n, L). Counts of 0 cost nothing and
    counts of 1 take a matrix product. Only the others need a log-gamma for each pair.
    """
    once = counts == 1
    others = (counts > 0) & ~once
    result = -(others.to(bases.dtype) @ bases.lgamma().mT)
    if once.any():
        result += once.to(bases.dtype) @ bases.log().mT

    (num_bases, width), batch = bases.shape[-2:], result.shape[:-2]
    table = bases.mT.reshape(-1, num_bases).contiguous()
    groups = torch.arange(len(table) // width, device=bases.device).view(*bases.shape[:-2], 1)
    groups = groups.expand(result.shape[:-1]).flatten()
    rows, columns = others.expand(*batch, -1, -1).reshape(-1, width).nonzero().T
    values = counts.expand(*batch, -1, -1).reshape(-1, width)[rows, columns].unsqueeze(1)
    places, flat = groups[rows] * width + columns, result.view(-1, num_bases)
    size = max(1, _CHUNK_VALUES[bases.device.type] // num_bases)
    for row, place, value in zip(*(x.split(size) for x in (rows, places, values)), strict=True):
        flat.index_add_(0, row, table.index_select(0, place).add_(value).lgamma_())
    return result


def log_wishart_normalizer(freedom: Values, half_log_det: Values, width: int) -> Values:
    """Return Σ_i lnΓ((ν - i) / 2) - ν·½ log|Ψ|, over i below D = `width`: all of shape (...).

    That is the log normaliser of InverseWishart(Ψ, ν), less ½ νD log 2 and a constant. The evidence
    for a Gaussian's covariance is its rise from the prior to the posterior.
    """
    if isinstance(freedom, Tensor):
        gammas = ((freedom[..., None] - torch.arange(width, device=freedom.device)) / 2).lgamma()
    else:  # the HMMs call this in their inner loop, where PyTorch's overhead would tell
        gammas = gammaln((freedom[..., None] - np.arange(width)) / 2)
    return gammas.sum(-1) - freedom * half_log_det


def log_bessel_over_power(order: float, squared: Tensor) -> Tensor:
    """Return log(I_order(x) / x^order) from x², differentiably, to about 1e-9 for any order ≥ 0."""
    radius = (squared + order**2).clamp(min=_SERIES_LIMIT**2).sqrt()
    t_squared, correction = (order / radius).square(), torch.zeros_like(radius)
    for coefficients, denominator in reversed(_DEBYE):
        term = coefficients[-1] / denominator
        for coefficient in coefficients[-2::-1]:
            term = term * t_squared + coefficient / denominator  # type: ignore[assignment]
        correction = (correction + term) / radius
    result = radius - order * (order + radius).log() - (2 * math.pi * radius).log() / 2
    result = result + correction.log1p()

    small = radius <= _SERIES_LIMIT
    if not small.any():
        return result
    k = torch.arange(_SERIES_TERMS, dtype=squared.dtype, device=squared.device)
    log_quarter = (squared[small] / 4).clamp(min=1e-300).log().unsqueeze(-1)
    series = (k * log_quarter - (k + 1).lgamma() - (k + order + 1).lgamma()).logsumexp(-1)
    return result.masked_scatter(small, series - order * math.log(2))

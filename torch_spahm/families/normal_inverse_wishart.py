"""The Gaussian family in which every global atom has a full covariance of its own."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from torch_spahm.errors import InputError
from torch_spahm.families._columns import Columns
from torch_spahm.families._hyperparameters import Declaration
from torch_spahm.families._special import log_wishart_normalizer
from torch_spahm.families.exponential import ExponentialFamily, unpack

_LOG_PI = math.log(math.pi)
_MAX_STATISTICS = 2**28


class Posterior(NamedTuple):
    """Each block's updated values: (..., D), (...), (...) and (..., D, D)."""

    mean: Tensor
    mean_precision: Tensor
    degrees_of_freedom: Tensor
    scale: Tensor


class NormalInverseWishart(ExponentialFamily):
    """Σ ~ InverseWishart(scale, ν), θ ~ N(mean, Σ / mean_precision) and v ~ N(θ, Σ).

    For copies whose scatter is correlated, or differs from one global atom to the next. A block
    takes D² / 2 numbers, so it suits up to some tens of columns, and many clients. Atoms times
    D(D + 3) / 2 may be at most 2²⁸. Values left as None are learned. For one atom's copies in
    float64, ``posterior(statistics(copies).sum(0))`` gives its mean's and covariance's posterior.

    Attributes:
        mean: μ0, a number or (D,). If unset, the average of the atoms.
        mean_precision: κ0, the ratio of the noise's variance to that of the global atoms.
        degrees_of_freedom: ν, above D - 1. The larger it is, the more alike the covariances.
        scale: Ψ, a number, a diagonal, (D,), or a matrix, (D, D). A learned one is a diagonal.
    """

    mean: Tensor = Declaration(constraints.real, refit="never").field()
    mean_precision: Tensor = Declaration(ndim=0, noise=True).field()
    degrees_of_freedom: Tensor = Declaration(ndim=0, noise=True).field()
    scale: Tensor = Declaration(ndim=2, noise=True).field()

    def __post_init__(self) -> None:
        super().__post_init__()
        scale = self.scale
        if scale is None or scale.ndim < 2:
            return
        if len(scale) != len(scale.T) or not constraints.positive_definite.check(scale):
            raise InputError(
                "NormalInverseWishart: expected scale to be a symmetric, positive definite "
                f"matrix, got {scale!r}."
            )

    def guess(self, atoms: Tensor) -> Mapping[str, Tensor | float]:
        num_atoms, width = atoms.shape
        if num_atoms * width * (width + 3) // 2 > _MAX_STATISTICS:
            raise InputError(
                f"NormalInverseWishart: the covariances of {num_atoms:,} atoms of width {width:,} "
                f"need more than the limit of {_MAX_STATISTICS:,} values. Use Gaussian."
            )
        columns = Columns.of(atoms)
        freedom = 2.0 * width + 2 if self.degrees_of_freedom is None else self.degrees_of_freedom
        if freedom <= width - 1:
            raise InputError(
                f"NormalInverseWishart: expected degrees_of_freedom above {width - 1} for atoms "
                f"of width {width}, got {float(freedom):g}."
            )
        return {
            "mean": columns.mean,
            "mean_precision": 0.1,
            "degrees_of_freedom": freedom,
            "scale": 0.1 * freedom * columns.variance,
        }

    def sufficient_statistics(self, atoms: Tensor) -> Tensor:
        """Return x and the upper triangle of xxᵀ, where x = v - mean so that little cancels."""
        x = atoms - self._complete(atoms).mean
        return torch.cat([x, *(x[:, i : i + 1] * x[:, i:] for i in range(x.shape[1]))], dim=1)

    def log_normalizer(self, count: Tensor, total: Tensor) -> Tensor:
        offset, precision, freedom, scale = self._update(count, total)
        width = offset.shape[-1]
        gaussian = width / 2 * (precision.log() + count.squeeze(-1) * _LOG_PI)
        return log_wishart_normalizer(freedom, _half_log_det(_cholesky(scale)), width) - gaussian

    def posterior_mean(self, count: Tensor, total: Tensor) -> Tensor:
        return self.mean + self._update(count, total).mean

    def posterior(self, blocks: Tensor) -> Posterior:
        """Return the Normal-inverse-Wishart posterior of each block, (..., S)."""
        family, (count, _, total) = self._complete(blocks), unpack(blocks)
        updated = family._update(count, total)
        return updated._replace(mean=family.mean + updated.mean)

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        # A Student's t, whose squared distance is linear in the statistics: one matrix product.
        count, _, total = unpack(blocks)
        offset, precision, freedom, scale = self._complete(blocks)._update(count, total)
        width, factor, shrink = offset.shape[-1], _cholesky(scale), precision / (precision + 1)
        inverse = torch.cholesky_inverse(factor) * shrink[..., None, None]
        linear = (inverse @ offset.unsqueeze(-1)).squeeze(-1)
        rows, columns = torch.triu_indices(width, width, device=blocks.device)
        quadratic = inverse[..., rows, columns] * (1 + (rows != columns))
        at_origin = (linear * offset).sum(-1, keepdim=True)
        weights = torch.cat([at_origin, torch.zeros_like(count), -2 * linear, quadratic], dim=-1)
        power = (freedom + 1) / 2
        constant = power.lgamma() - (power - width / 2).lgamma() - _half_log_det(factor)
        constant += width / 2 * (shrink.log() - _LOG_PI)
        log_kernel = (atoms @ weights.mT).clamp_(min=0).log1p_()
        return log_kernel.mul_(-power.unsqueeze(-2)).add_(constant.unsqueeze(-2))

    def _update(self, count: Tensor, total: Tensor) -> Posterior:
        """Return the posterior, with its mean measured from the prior's."""
        width = (math.isqrt(9 + 8 * total.shape[-1]) - 3) // 2
        rows, columns = torch.triu_indices(width, width, device=total.device)
        places = rows.new_empty(width, width)
        numbers = torch.arange(width, width + len(rows), device=total.device)
        places[rows, columns] = places[columns, rows] = numbers
        prior = self.scale if self.scale.ndim == 2 else self.scale.expand(width).diag()
        precision, first = self.mean_precision + count, total[..., :width]
        offset = first / precision
        scale = prior + (total[..., places] - first.unsqueeze(-1) * offset.unsqueeze(-2))
        freedom = self.degrees_of_freedom + count
        return Posterior(offset, precision.squeeze(-1), freedom.squeeze(-1), scale)


def _cholesky(scale: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(scale)
    if failed.any():
        # Rounding in a far-off block's scatter can outweigh a small Ψ.
        jitter = 1e-10 * scale.diagonal(dim1=-2, dim2=-1).abs() * (failed > 0).unsqueeze(-1)
        factor, failed = torch.linalg.cholesky_ex(scale + jitter.diag_embed())
    if failed.any():
        raise InputError(
            "NormalInverseWishart: the scale is lost in rounding beside the atoms' distance from "
            "the mean. Leave `mean` and `scale` as None to learn them."
        )
    return factor


def _half_log_det(factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

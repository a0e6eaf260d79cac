"""The one form to which every sparse GP here is reduced: a prior, points and a whitened q."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_spahm.gp._maths.linalg import cholesky, diagonal, eye_like, solve_lower, times
from torch_spahm.gp._maths.prior import Prior

CHUNK = 2048
"""Rows handled at a time, which bounds memory at a few (M, CHUNK) matrices."""

_RELATIVE_JITTER = 1e-10


class Basis:
    """Whitened coordinates v ~ N(0, I) for a prior: f(Z) = μ(Z) + L·v, L·Lᵀ = K_zz + jitter·I.

    Args:
        points: Z, as (M, D) or (*tasks, M, D).
        jitter: Of shape `tasks`. By default, as little as float64 allows.
    """

    def __init__(self, prior: Prior, points: Tensor, jitter: Tensor | None = None) -> None:
        covariance = prior.covariance(points)
        self.prior, self.points = prior, points
        self.jitter = _RELATIVE_JITTER * diagonal(covariance).mean(-1) if jitter is None else jitter
        self.lower = cholesky(covariance, self.jitter)

    def features(self, x: Tensor) -> Tensor:
        """Return L⁻¹·K_zx, (..., *tasks, M, N), so that E[f(x) | v] = μ(x) + featuresᵀ·v."""
        if x.ndim > self.lower.ndim:  # a batch goes in as more rows, or L would be copied for each
            rows = x.movedim(0, -3).flatten(-3, -2)
            return self.features(rows).unflatten(-1, (len(x), -1)).movedim(-2, 0)
        return solve_lower(self.lower, self.prior.covariance(self.points, x))


@dataclass(frozen=True)
class Posterior:
    """q(v) = N(mean, root·rootᵀ), with `mean` (*tasks, M) and lower-triangular `root`."""

    basis: Basis
    mean: Tensor
    root: Tensor

    @cached_property
    def _weights(self) -> Tensor:
        return torch.linalg.solve_triangular(self.basis.lower.mT, self.mean[..., None], upper=True)

    def mean_at(self, x: Tensor) -> Tensor:
        """(..., N, D) to (*tasks, N)."""
        prior, points = self.basis.prior, self.basis.points
        parts = [
            prior.mean(rows) + (self._weights.mT @ prior.covariance(points, rows))[..., 0, :]
            for rows in x.split(CHUNK, dim=-2)
        ]
        return torch.cat(parts, dim=-1)

    def variance_at(self, x: Tensor) -> Tensor:
        """(..., N, D) to (*tasks, N)."""
        parts = []
        for rows in x.split(CHUNK, dim=-2):
            features = self.basis.features(rows)
            unexplained = self.basis.prior.variance(rows) - features.square().sum(-2)
            parts.append(unexplained.clamp_min(0) + (self.root.mT @ features).square().sum(-2))
        return torch.cat(parts, dim=-1)

    def covariance_at(self, x: Tensor) -> Tensor:
        """(..., N, D) to (*tasks, N, N)."""
        features = self.basis.features(x)
        spread = self.root.mT @ features
        return self.basis.prior.covariance(x) - features.mT @ features + spread.mT @ spread

    def moved(self, points: Tensor, jitter: Tensor | None = None) -> "Posterior":
        """Return q(f) at other points, whitened there. Nothing is lost if they include the old."""
        old, new = self.basis, Basis(self.basis.prior, points, jitter)
        # Jitter acts as noise on f(Z), which a point that stays where it was must keep.
        stays = _coincide(points, old.points)
        cross = old.prior.covariance(points, old.points)
        nugget = torch.minimum(old.jitter, new.jitter)[..., None, None] * stays
        carry = solve_lower(new.lower, solve_lower(old.lower, (cross + nugget).mT).mT)
        spread = carry @ self.root
        covariance = eye_like(new.lower) - carry @ carry.mT + spread @ spread.mT
        values = (cross + new.jitter[..., None, None] * stays) @ self._weights
        return Posterior(new, solve_lower(new.lower, values)[..., 0], cholesky(covariance, 1e-12))

    def unwhitened(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the Cholesky factor of q(f(Z))."""
        basis = self.basis
        mean = basis.prior.mean(basis.points) + times(basis.lower, self.mean)
        return mean, basis.lower @ self.root


def _coincide(new: Tensor, old: Tensor) -> Tensor:
    """Pair off equal points, each at most once: (..., A, B) booleans."""
    same = torch.ones((), dtype=torch.bool, device=new.device)
    for a, b in zip(new.unbind(-1), old.unbind(-1), strict=True):
        same = same & torch.isclose(a[..., :, None], b[..., None, :], rtol=3e-7, atol=1e-12)
    return same & (same.cumsum(-1) == same.cumsum(-2))

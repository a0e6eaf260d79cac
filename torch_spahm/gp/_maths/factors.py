"""What a trained model has learned from its rows, in a form that any prior can be given."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_spahm.gp._maths.linalg import (
    block_diagonal,
    cholesky,
    diagonal,
    eye_like,
    solve_lower,
    times,
)
from torch_spahm.gp._maths.posterior import Basis, Posterior
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.sums import Sums, total

_STACK = 256
_NEGLIGIBLE = 1e-14
_MOST_CLIENTS = 64
_DRAWS = 400
# Of Scott's rule. On four simulated federations, 0.5 left one's intervals far too narrow and 1
# made the others' too wide. NOAA's are calibrated at either.
_BANDWIDTH = 0.7


@dataclass(frozen=True)
class Factor:
    """A Gaussian likelihood on f(points): N(targets | rootᵀ·f(points), I).

    `points` is (M, D) or (*tasks, M, D), `targets` (*tasks, M), and `root` (*tasks, M, M) is a
    square root of the likelihood's precision. On the wire it is the lower Cholesky factor.
    """

    points: Tensor
    root: Tensor
    targets: Tensor

    @classmethod
    def of_posterior(cls, posterior: Posterior) -> "Factor":
        """Divide q by its prior."""
        basis = posterior.basis
        centre = basis.prior.mean(basis.points)
        return cls.of_whitened(basis.points, centre, basis.lower, posterior.mean, posterior.root)

    @classmethod
    def of_whitened(
        cls, points: Tensor, centre: Tensor, lower: Tensor, mean: Tensor, root: Tensor
    ) -> "Factor":
        """Divide q(v) = N(mean, root·rootᵀ) by N(0, I), where f(points) = centre + lower·v."""
        directions, deviations, _ = torch.linalg.svd(root)
        mean = times(directions.mT, mean)
        # A q that is not fully trained can be as wide as the prior, or wider, along a direction in
        # which its mean has moved. No likelihood does that, so give it the least precision that
        # makes the move a five-sigma event. The mean is kept whatever the precision.
        least = (mean.square().clamp_max(1) / 25).clamp_min(1e-12)
        precision = (deviations.clamp_min(1e-8) ** -2 - 1).maximum(least)
        design = (directions * precision.sqrt()[..., None, :]).mT
        design = design @ solve_lower(lower, eye_like(design))
        targets = mean * (1 + precision) / precision.sqrt()
        targets = targets + times(design, centre)
        rotation, upper = torch.linalg.qr(design)
        signs = torch.ones_like(targets).copysign(diagonal(upper))
        return cls(points, upper.mT * signs[..., None, :], times(rotation.mT, targets) * signs)

    @classmethod
    def of_sums(cls, basis: Basis, sums: Sums) -> "Factor":
        """Free sums from the prior under which they were taken."""
        precision, directions = torch.linalg.eigh(sums.gram)
        is_seen = precision > _NEGLIGIBLE * precision[..., -1:].clamp_min(0)
        weight = torch.where(is_seen, precision, 1.0).sqrt()
        root = directions * (weight * is_seen)[..., None, :]
        root = torch.linalg.solve_triangular(basis.lower.mT, root, upper=True)
        targets = times(directions.mT, sums.projection) * is_seen / weight
        return cls(basis.points, root, targets + times(root.mT, basis.prior.mean(basis.points)))

    @classmethod
    def of_values(cls, points: Tensor, values: Tensor, variance: Tensor) -> "Factor":
        """Treat `values` (*tasks, M) as observations with independent noise of this variance."""
        weight = variance.rsqrt().expand_as(values)
        return cls(points, torch.diag_embed(weight), values * weight)

    def weighted(self, weight: Tensor | float) -> "Factor":
        """Raise the likelihood to a power, which may be one for each task."""
        scale = torch.as_tensor(weight).to(self.root).sqrt()[..., None]
        return Factor(self.points, self.root * scale[..., None], self.targets * scale)

    @cached_property
    def precision(self) -> Tensor:
        return self.root @ self.root.mT

    def sums(self, basis: Basis) -> Sums:
        prior, root = basis.prior, self.root
        residual = self.targets - times(root.mT, prior.mean(self.points))
        variance = (self.precision * prior.covariance(self.points)).sum((-2, -1))
        return Sums.of(basis.features(self.points) @ root, residual, variance)


def condition(basis: Basis, factors: Sequence[Factor]) -> tuple[Posterior, Tensor]:
    """Return the posterior given all the factors, and the bound on their evidence."""
    sums = total(factor.sums(basis) for factor in factors)
    unit = torch.ones_like(sums.misfit)
    with torch.no_grad():
        posterior = sums.posterior(basis, unit)
    return posterior, sums.bound(posterior.mean, posterior.root, unit)


def widened(posterior: Posterior, factors: Sequence[Factor]) -> Posterior:
    """Add to q's covariance the error that does not average out over many clients.

    A client with few points fits to them whatever lies between them too. If P projects v onto
    what its points can express, and its rows have the Gram matrix G, that adds P·G·(I − P)·v to
    its sums. Clients with like points make the same mistake. The rows are unknown, so G is that of
    draws from around the client's points, with as much precision as its factor has.
    """
    basis, eye = posterior.basis, eye_like(posterior.root)
    whole, kept = torch.zeros_like(posterior.root), torch.zeros_like(posterior.root)
    sample, random = factors[:: -(-len(factors) // _MOST_CLIENTS)], torch.Generator().manual_seed(0)
    for factor in sample:
        own = Basis(basis.prior, factor.points)
        span = solve_lower(own.lower, basis.features(factor.points).mT)  # P = spanᵀ·span
        rows = _around(factor.points, random)
        features = basis.features(rows)
        precision = _squares(factor.root.mT @ own.lower) / _squares(own.features(rows))
        seen = len(factors) / len(sample) * precision * (span @ features) @ features.mT
        whole += span.mT @ seen
        kept += span.mT @ (seen @ span.mT @ span)
    error = torch.linalg.solve(eye + kept, whole - kept)
    root = cholesky(posterior.root @ posterior.root.mT + error @ error.mT)
    return Posterior(basis, posterior.mean, root)


def _around(points: Tensor, random: torch.Generator) -> Tensor:
    """Draw rows, (..., N, D), from a kernel density estimate of points, (..., M, D)."""
    count, width = points.shape[-2:]
    centres, offsets = torch.randint(count, (2, max(_DRAWS, 2 * count)), generator=random)
    spread = points[..., offsets, :] - points.mean(-2, keepdim=True)
    return points[..., centres, :] + _BANDWIDTH * count ** (-1 / (width + 4)) * spread


def _squares(matrix: Tensor) -> Tensor:
    return matrix.square().sum((-2, -1), keepdim=True).clamp_min(1e-300)


def merged(basis: Basis, factors: Sequence[Factor]) -> Factor:
    """Return one factor with all that these say about the function at the points of `basis`."""
    return Factor.of_sums(basis, total(factor.sums(basis) for factor in factors))


def stacked(factors: Sequence[Factor]) -> list[Factor]:
    """Join small factors, for which calling the kernel costs more than computing it."""
    groups: list[list[Factor]] = []
    size = _STACK
    for factor in factors:
        if (size := size + factor.targets.shape[-1]) > _STACK:
            groups.append([])
            size = factor.targets.shape[-1]
        groups[-1].append(factor)

    def join(group: list[Factor]) -> Factor:
        points, roots, targets = zip(*((f.points, f.root, f.targets) for f in group), strict=True)
        batch = torch.broadcast_shapes(*(each.shape[:-2] for each in points))
        listed = torch.cat([each.expand(*batch, -1, -1) for each in points], dim=-2)
        return Factor(listed, block_diagonal(roots), torch.cat(targets, dim=-1))

    return [*map(join, groups)]


def value_noise(prior: Prior, points: Tensor, noise: Tensor | None) -> Tensor:
    """Trust a bare function value as one observation, or else to a tenth of the prior sd."""
    return 0.01 * prior.variance(points).mean(-1) if noise is None else noise


def median(values: Tensor, counts: Tensor | None = None) -> Tensor:
    """Return the median along the first dimension, halfway between the middle two if even.

    Each of the J values is taken `counts`, (J,), times.
    """
    ordered, order = values.sort(dim=0)
    up_to = (torch.ones_like(order) if counts is None else counts[order]).cumsum(0)
    middle = torch.stack([(2 * up_to < up_to[-1]).sum(0), (2 * up_to <= up_to[-1]).sum(0)])
    return ordered.gather(0, middle).sum(0) / 2

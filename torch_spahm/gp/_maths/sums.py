"""The additive statistics from which a sparse GP's posterior and bound follow (Gal et al. 2014)."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_spahm.gp._maths.linalg import diagonal, eye_like, root_of_inverse, times
from torch_spahm.gp._maths.posterior import CHUNK, Basis, Posterior
from torch_spahm.gp._maths.prior import Prior

_NOISE_STEPS = 5


class Sums(NamedTuple):
    """Sums over observations r = aᵀ·v + noise, where a is a row's whitened features."""

    gram: Tensor  # Σ a·aᵀ, (*tasks, M, M)
    projection: Tensor  # Σ a·r, (*tasks, M)
    misfit: Tensor  # Σ r² plus the prior variance that the points leave unexplained, (*tasks,)
    num_rows: Tensor  # (), the number of observations

    @classmethod
    def of(cls, features: Tensor, residual: Tensor, prior_variance: Tensor) -> "Sums":
        """Sum over N observations, given (*tasks, M, N), (*tasks, N) and their total variance."""
        gram = features @ features.mT
        misfit = residual.square().sum(-1) + prior_variance - diagonal(gram).sum(-1)
        return cls(gram, times(features, residual), misfit, gram.new_tensor(residual.shape[-1]))

    def scaled(self, weight: Tensor) -> "Sums":
        """Multiply each observation's precision by `weight`, of shape `tasks`."""
        gram, projection = self.gram * weight[..., None, None], self.projection * weight[..., None]
        return Sums(gram, projection, self.misfit * weight, self.num_rows)

    def posterior(self, basis: Basis, noise: Tensor) -> Posterior:
        return Posterior(basis, *self.best_q(noise))

    def best_q(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and root of the best q(v), for a noise variance of shape `tasks`."""
        root = root_of_inverse(eye_like(self.gram) + self.gram / noise[..., None, None])
        return times(root, times(root.mT, self.projection)) / noise[..., None], root

    def best_noise(self, noise: Tensor, given: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Raise the bound by EM from `noise`, where `given(squared_error, rows)` is the M-step."""
        floor = 1e-6 * noise
        for _ in range(_NOISE_STEPS):
            error = self._squared_error(*self.best_q(noise))
            noise = given(error.maximum(floor * self.num_rows), self.num_rows)
        return noise

    def _squared_error(self, mean: Tensor, root: Tensor) -> Tensor:
        moment = root @ root.mT + mean[..., :, None] * mean[..., None, :]
        error = self.misfit - 2 * (mean * self.projection).sum(-1)
        return error + (moment * self.gram).sum((-2, -1))

    def expected_log_likelihood(self, mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
        error = self._squared_error(mean, root)
        return -0.5 * (error / noise + self.num_rows * (2 * math.pi * noise).log()).sum()

    def bound(self, mean: Tensor, root: Tensor, noise: Tensor) -> Tensor:
        """Return the evidence lower bound: Titsias' collapsed one, if q is the best.

        q is held fixed. At the best q that leaves the gradient exact, by the envelope theorem.
        """
        mean, root = mean.detach(), root.detach()
        divergence = 0.5 * (mean.square().sum() + root.square().sum() - mean.numel())
        divergence = divergence - diagonal(root).log().sum()
        return self.expected_log_likelihood(mean, root, noise) - divergence


def total(parts: Iterable[Sums]) -> Sums:
    """Add up one or more `Sums`, holding two at a time."""
    iterator = iter(parts)
    result = next(iterator)
    for part in iterator:
        result = Sums(*(a + b for a, b in zip(result, part, strict=True)))
    return result


def row_sums(basis: Basis, x: Tensor, y: Tensor, precision: Tensor | None = None) -> Sums:
    """Stream over inputs (..., N, D) and targets (*tasks, N), each with a `precision` (..., N)."""

    def chunks() -> Iterator[Sums]:
        for first in range(0, x.shape[-2], CHUNK):
            rows = slice(first, first + CHUNK)
            features = basis.features(x[..., rows, :])
            residual = y[..., rows] - basis.prior.mean(x[..., rows, :])
            variance = basis.prior.variance(x[..., rows, :])
            if precision is not None:
                weight = precision[..., rows].sqrt()
                features, residual = features * weight[..., None, :], residual * weight
                variance = variance * weight**2
            yield Sums.of(features, residual, variance.sum(-1))

    return total(chunks())


def row_gradient(posterior: Posterior, x: Tensor, y: Tensor, precision: Tensor) -> Tensor:
    """Return these rows' share of the bound's gradient, which is exact at the best q for all rows.

    The arguments are those of `row_sums`. The entries are for the hyperparameters, then the points.
    """
    prior = posterior.basis.prior.tracking_gradient()
    points = posterior.basis.points.clone().requires_grad_()
    mean, root = posterior.mean, posterior.root
    excess = root @ root.mT + mean[..., :, None] * mean[..., None, :] - eye_like(root)
    with torch.enable_grad():
        chunks = x.split(CHUNK), y.split(CHUNK, dim=-1), precision.split(CHUNK, dim=-1)
        for inputs, targets, weights in zip(*chunks, strict=True):
            features, residual = Basis(prior, points).features(inputs), targets - prior.mean(inputs)
            # The squared error is quadratic in the features. Its slope, written out, spares
            # autograd the Gram matrix.
            with torch.no_grad():
                slope = (excess @ features).sub_(mean[..., :, None] * residual[..., None, :])
                error = residual - times(features.mT, mean)
            half = (slope * features).sum(-2) + error * residual + prior.variance(inputs) / 2
            (-half * weights).sum().backward()
    return gradient_of(prior, points)


def gradient_of(prior: Prior, points: Tensor) -> Tensor:
    """Collect what `backward` left in a tracking prior and in its points, as one vector."""
    moves = torch.zeros_like(points) if points.grad is None else points.grad
    return torch.cat([prior.gradient, moves.reshape(-1)])

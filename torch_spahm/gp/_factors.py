"""What a trained model has learned from its rows, in a form that any prior can be given."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_spahm._optimize import minimize
from torch_spahm.gp._linalg import diagonal, eye_like, solve_lower, times
from torch_spahm.gp._posterior import Basis, Posterior
from torch_spahm.gp._prior import Prior
from torch_spahm.gp._sums import Sums, total

_SEARCH_CLIENTS = 64
_SEARCH_STARTS = 4
_SEARCH_EVALUATIONS = 25


class Factor(NamedTuple):
    """A Gaussian likelihood on f(points): N(targets | rootᵀ·f(points), I).

    `points` is (M, D) or (*tasks, M, D), `targets` (*tasks, M), and `root` (*tasks, M, M) is the
    lower Cholesky factor of the likelihood's precision.
    """

    points: Tensor
    root: Tensor
    targets: Tensor

    @classmethod
    def of_posterior(cls, posterior: Posterior) -> "Factor":
        """Divide q by its prior."""
        basis = posterior.basis
        directions, deviations, _ = torch.linalg.svd(posterior.root)
        mean = times(directions.mT, posterior.mean)
        # A q that is not fully trained can be as wide as the prior, or wider, along a direction in
        # which its mean has moved. No likelihood does that, so give it the least precision that
        # makes the move a five-sigma event. The mean is kept whatever the precision.
        least = (mean.square().clamp_max(1) / 25).clamp_min(1e-12)
        precision = (deviations.clamp_min(1e-8) ** -2 - 1).maximum(least)
        design = (directions * precision.sqrt()[..., None, :]).mT
        design = design @ solve_lower(basis.lower, eye_like(design))
        targets = mean * (1 + precision) / precision.sqrt()
        targets = targets + times(design, basis.prior.mean(basis.points))
        rotation, upper = torch.linalg.qr(design)
        signs = torch.ones_like(targets).copysign(diagonal(upper))
        return cls(
            basis.points, upper.mT * signs[..., None, :], times(rotation.mT, targets) * signs
        )

    @classmethod
    def of_values(cls, points: Tensor, values: Tensor, variance: Tensor) -> "Factor":
        """Treat `values` (*tasks, M) as observations with independent noise of this variance."""
        weight = variance.rsqrt().expand_as(values)
        return cls(points, torch.diag_embed(weight), values * weight)

    def sums(self, basis: Basis) -> Sums:
        prior, root = basis.prior, self.root
        residual = self.targets - times(root.mT, prior.mean(self.points))
        variance = (root * (prior.covariance(self.points) @ root)).sum((-2, -1))
        return Sums.of(basis.features(self.points) @ root, residual, variance)


def condition(basis: Basis, factors: Sequence[Factor]) -> tuple[Posterior, Tensor]:
    """Return the posterior given all the factors, and the bound on their evidence."""
    sums = total(factor.sums(basis) for factor in factors)
    unit = torch.ones_like(sums.misfit)
    with torch.no_grad():
        posterior = sums.posterior(basis, unit)
    return posterior, sums.bound(posterior, unit)


def choose_prior(
    prior: Prior, points: Tensor, factors: Sequence[Factor], hyperparameters: Tensor
) -> Prior:
    """Find the hyperparameters under which the factors are likeliest.

    The search stays within the range of the clients' own `hyperparameters` (J, P). So it respects
    the constraints that they have in common, and leaves alone whatever they agree on.
    """
    low, high = hyperparameters.aminmax(dim=0)
    if torch.equal(low, high):
        return prior.at(low)
    factors = factors[:: -(-len(factors) // _SEARCH_CLIENTS)]
    count = sum(factor.targets.numel() for factor in factors)
    scale = search_scale(prior, hyperparameters)

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray] | None:
        trial = prior.at(scale.new_tensor(vector) * scale).tracking_gradient()
        try:
            with torch.enable_grad():
                value = -condition(Basis(trial, points), factors)[1] / count
                value.backward()
        except torch.linalg.LinAlgError:
            return None
        return value.item(), (trial.gradient * scale).cpu().numpy()

    # A median of unaligned parameters, such as a network's weights, is poor: try clients' own too.
    own = hyperparameters[:: -(-len(hyperparameters) // _SEARCH_STARTS)]
    starts = (torch.cat([median(hyperparameters)[None], own]) / scale).cpu().numpy()
    bounds = (torch.stack([low, high]) / scale).cpu().numpy()
    best, _ = minimize(loss, list(starts), *bounds, maxfun=_SEARCH_EVALUATIONS, ftol=1e-5)
    return prior.at(scale.new_tensor(best) * scale)


def search_scale(prior: Prior, hyperparameters: Tensor) -> Tensor:
    """Give each hyperparameter a natural step: 1 for a logarithm, else the clients' spread."""
    spread = median((hyperparameters - median(hyperparameters)).abs())
    return torch.where(prior.is_logarithm | (spread == 0), 1.0, spread)


def median(values: Tensor) -> Tensor:
    """Return the median along the first dimension, halfway between the middle two if even."""
    ordered = values.sort(dim=0).values
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2

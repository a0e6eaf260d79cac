"""Learning the kernel and the points on the server, with the clients' factors as pseudo-data."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_spahm._optimize import minimize
from torch_spahm.gp._factors import Factor, condition, median, stacked
from torch_spahm.gp._metric import lengthscales, shortened
from torch_spahm.gp._posterior import Basis
from torch_spahm.gp._prior import Prior
from torch_spahm.gp._sums import gradient_of

_MOST_STARTS = 4
_EVALUATIONS = 60
_LEAST_EVALUATIONS = 10
_WORK = 2e10  # of one search, in (inducing points)² × pseudo-observations × evaluations


def position_of(basis: Basis) -> Tensor:
    """Return one vector: the hyperparameters, then the points."""
    return torch.cat([basis.prior.hyperparameters, basis.points.reshape(-1)])


def basis_at(prior: Prior, position: Tensor) -> Basis:
    hyperparameters, points = position.tensor_split([len(prior.hyperparameters)])
    return Basis(prior.at(hyperparameters), points.reshape(-1, prior.width))


def hyperparameter_scale(prior: Prior, hyperparameters: Tensor) -> Tensor:
    """Give each hyperparameter a natural step: 1 for a logarithm, else the clients' spread."""
    spread = median((hyperparameters - median(hyperparameters)).abs())
    return torch.where(prior.is_logarithm | (spread == 0), 1.0, spread)


def point_scale(basis: Basis) -> Tensor:
    """Give each coordinate of the points a natural step, (L·D,): its feature's lengthscale."""
    return lengthscales(basis.prior, basis.points).repeat(len(basis.points))


def ascend(
    prior: Prior,
    starts: Sequence[Tensor],
    factors: Sequence[Factor],
    scale: Tensor,
    box: Tensor,
    slope: Tensor | None = None,
) -> Basis:
    """Raise the collapsed bound on the factors' evidence, from the best of these positions.

    Args:
        scale: Each coordinate's natural step, (P + L·D,).
        box: The least and the greatest position, (2, P + L·D).
        slope: The gradient of a linear term to add to the bound.
    """
    if torch.equal(*box):
        return basis_at(prior, box[0])
    factors, size = stacked(factors), len(prior.hyperparameters)
    count = sum(factor.targets.numel() for factor in factors)
    num_points = (len(scale) - size) // prior.width
    # Every observation bears on a hyperparameter and few on a point, so their curvatures differ.
    scale = torch.where(scale > 0, scale, 1.0)
    scale = torch.cat([scale[:size], scale[size:] * num_points**0.5])
    origin, tracked = starts[0], prior.tracking_gradient()
    slope = torch.zeros_like(scale) if slope is None else slope

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray] | None:
        move = scale.new_tensor(vector) * scale
        hyperparameters, flat = (origin + move).tensor_split([size])
        tracked.assign(hyperparameters)
        points = flat.reshape(num_points, -1).requires_grad_()
        try:
            with torch.enable_grad():
                bound = condition(Basis(tracked, points), factors)[1]
                bound.backward()
        except torch.linalg.LinAlgError:
            return None
        gradient = gradient_of(tracked, points) + slope
        return -(bound + slope @ move).item() / count, (-gradient * scale / count).cpu().numpy()

    def scaled(positions: Tensor) -> np.ndarray:
        return ((positions - origin) / scale).cpu().numpy()

    budget = int(np.clip(_WORK / (num_points**2 * count), _LEAST_EVALUATIONS, _EVALUATIONS))
    inside = torch.stack(list(starts)).clamp(*box)
    best, _ = minimize(loss, list(scaled(inside)), *scaled(box), maxfun=budget, ftol=1e-6)
    return basis_at(prior, (origin + scale.new_tensor(best) * scale).clamp(*box))


def likely_starts(prior: Prior, points: Tensor, hyperparameters: Tensor) -> Tensor:
    """Propose hyperparameters (S, P) for all the rows, given the clients' own (J, P)."""
    middle = prior.at(median(hyperparameters))
    # A feature that hardly varies within a client gets a long lengthscale there, which is a trap.
    short = [shortened(middle, points, most) for most in (3.0, 1.0)]
    # A median of unaligned parameters, such as a network's weights, is poor: try clients' own too.
    own = hyperparameters[:: -(-len(hyperparameters) // _MOST_STARTS)]
    return torch.stack([*short, middle.hyperparameters, *own])

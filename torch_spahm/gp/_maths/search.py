"""Learning the kernel and the points on the server, with the clients' factors as pseudo-data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_spahm.gp._maths.factors import Factor, condition, median, stacked
from torch_spahm.gp._maths.hyperprior import Hyperprior
from torch_spahm.gp._maths.metric import lengthscales
from torch_spahm.gp._maths.posterior import Basis
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.sums import gradient_of

_MOST_STARTS = 4
_FLAT = 1e-4  # nats a natural step
_TOLERANCE = 0.05  # nats that a whole step could gain
_LEAST_EVALUATIONS = 10
_WORK = 4e10  # of one search, in (inducing points)² × pseudo-observations × evaluations
_FIRST_STEP, _LONGEST_STEP = 0.1, 0.5
_STEPS_A_MOVE = 10
_GROW, _SHRINK = 1.2, 0.7  # the usual 0.5 slows the points down too soon


class Rprop(NamedTuple):
    """Each coordinate's step length and last direction (Riedmiller and Braun 1993).

    The curvatures differ widely, from one point to the next and between points and kernel. Rprop
    finds each coordinate's own step, and needs no line search.
    """

    step: Tensor
    direction: Tensor

    @classmethod
    def begin(cls, like: Tensor) -> "Rprop":
        return cls(torch.full_like(like, _FIRST_STEP), torch.zeros_like(like))

    def after(self, gradient: Tensor) -> "Rprop":
        """A coordinate that has overshot rests, and then moves by less."""
        agreement = gradient.sign() * self.direction
        step = torch.where(agreement > 0, self.step * _GROW, self.step)
        step = torch.where(agreement < 0, step * _SHRINK, step).clamp_max(_LONGEST_STEP)
        return Rprop(step, gradient.sign() * (agreement >= 0))

    @property
    def move(self) -> Tensor:
        return self.step * self.direction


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
    slope: Tensor | None,
    evaluations: int,
    hyperprior: Hyperprior | None,
    last_move: Tensor | None = None,
) -> Basis:
    """Raise the collapsed bound on the factors' evidence, from the best of these positions.

    Args:
        scale: Each coordinate's natural step, (P + L·D,).
        box: The least and the greatest position, (2, P + L·D).
        slope: The gradient of a linear term to add to the bound.
        evaluations: The most evaluations of the bound. A large problem gets fewer.
        hyperprior: Its log density is added too.
        last_move: How far the last such search went. Near the top, long first steps would spend
            every evaluation on getting back.
    """
    if torch.equal(*box):
        return basis_at(prior, box[0])
    factors, size = stacked(factors), len(prior.hyperparameters)
    tracked = prior.tracking_gradient()
    slope = torch.zeros_like(scale) if slope is None else slope

    def evaluate(position: Tensor) -> tuple[float, Tensor]:
        tracked.assign(position[:size])
        points = position[size:].reshape(-1, prior.width).requires_grad_()
        try:
            with torch.enable_grad():
                bound = condition(Basis(tracked, points), factors)[1]
                bound.backward()
        except torch.linalg.LinAlgError:
            return -math.inf, torch.zeros_like(position)
        value = bound + slope @ (position - starts[0])
        gradient = gradient_of(tracked, points) + slope
        if hyperprior is not None:
            density, pull = hyperprior.at(position[:size])
            value, gradient[:size] = value + density, gradient[:size] + pull
        # Rprop goes by signs, and would follow the rounding in a gradient that should be zero.
        gradient = torch.where((gradient * scale).abs() > _FLAT, gradient, 0.0)
        return value.nan_to_num(-math.inf).item(), gradient

    inside = [start.clamp(*box) for start in starts]
    position = best = max(inside, key=lambda s: evaluate(s)[0]) if len(inside) > 1 else inside[0]
    work = ((len(scale) - size) / prior.width) ** 2 * sum(f.targets.numel() for f in factors)
    highest, steps = -math.inf, Rprop.begin(scale)
    if last_move is not None:
        length = (last_move / scale).abs().nan_to_num() / _STEPS_A_MOVE
        steps = steps._replace(step=length.clamp(_FIRST_STEP / 30, _FIRST_STEP))
    for _ in range(min(evaluations, max(int(_WORK / work), _LEAST_EVALUATIONS))):
        value, gradient = evaluate(position)
        if value > highest:
            highest, best = value, position
        steps = steps.after(gradient)
        reachable = (position + steps.step * gradient.sign() * scale).clamp(*box)
        if gradient @ (reachable - position) < _TOLERANCE:
            break
        position = (position + steps.move * scale).clamp(*box)
    return basis_at(prior, best)


def likely_starts(hyperparameters: Tensor) -> Tensor:
    """Propose hyperparameters (S, P) for all the rows, given the clients' own (J, P)."""
    # A median of unaligned parameters, such as a network's weights, is poor: try clients' own too.
    own = hyperparameters[:: -(-len(hyperparameters) // _MOST_STARTS)]
    return torch.cat([median(hyperparameters)[None], own])

"""L-BFGS turned inside out, since each value and each gradient costs a round of messages.

The libraries' optimisers call the objective themselves, and cannot be stored between calls.
"""

import torch
from torch import Tensor

_FIRST_STEP = 0.3
_LONGEST_STEP = 1.0
_BACKTRACK = 0.3
_MEMORY = 20


def propose(positions: Tensor, gradients: Tensor) -> Tensor:
    """Return the next position to try, given the accepted ones and their gradients, both (K, P).

    Coordinates should be scaled so that a change of 1 is large.
    """
    steps, changes = positions.diff(dim=0)[-_MEMORY:], -gradients.diff(dim=0)[-_MEMORY:]
    pairs = [
        (s, y) for s, y in zip(steps, changes, strict=True) if s @ y > 1e-8 * s.norm() * y.norm()
    ]
    direction, weights = gradients[-1], []
    for s, y in reversed(pairs):
        weights.append(s @ direction / (s @ y))
        direction = direction - weights[-1] * y
    if pairs:
        s, y = pairs[-1]
        direction = direction * (s @ y) / (y @ y)
    else:
        direction = direction * _FIRST_STEP / direction.abs().max().clamp_min(1e-300)
    for (s, y), weight in zip(pairs, reversed(weights), strict=True):
        direction = direction + (weight - y @ direction / (s @ y)) * s
    return positions[-1] + direction / (direction.abs().max() / _LONGEST_STEP).clamp_min(1)


def backtrack(accepted: Tensor, rejected: Tensor) -> Tensor:
    return torch.lerp(accepted, rejected, _BACKTRACK)

"""How a target depends on the latent functions: through a warp, or as classes."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

POWERS = (1.0, 0.5, 0.0)
_SHIFT = 0.1  # of the mean, so that 0 has a logarithm
_STRAIGHT = 4.0  # standard deviations above the mean, past which a warp goes on as a line
_LEAST_WEIGHT = 1e-4
_LEAST_CHANCE = 0.1  # the share of a probability that a correction must leave


@dataclass(frozen=True, eq=False)
class Warp:
    """Gaussian noise on Box and Cox's power of a standardised target, with an output a power.

    Each warp is 0 at the mean, with slope 1. It is straight below zero and far above the mean,
    so that no prediction can grow exponentially.

    Attributes:
        powers: (T,).
        zero: () where the target is 0 in its own units, or -inf if it may be negative.
    """

    powers: Tensor
    zero: Tensor

    has_noise = True

    @classmethod
    def candidates(cls, zero: float) -> "Warp":
        powers, least = (POWERS, zero) if -math.inf < zero < 0 else (POWERS[:1], -math.inf)
        return cls(*(torch.tensor(each, dtype=torch.float64) for each in (powers, least)))

    def __len__(self) -> int:
        return len(self.powers)

    def only(self, output: int) -> "Warp":
        return replace(self, powers=self.powers[output, None])

    def targets(self, y: Tensor) -> Tensor:
        """(N,) to (T, N)."""
        if self.zero.isinf():
            return y[None]
        inside, powers = y.clamp(float(self.zero), _STRAIGHT), self._powers
        bent = self._reach * (powers * (inside / self._reach).log1p()).expm1() / powers
        return bent + (y - inside) * self.log_slopes(y).exp()

    def log_slopes(self, y: Tensor) -> Tensor:
        """(N,) to (T, N)."""
        return (self._powers - 1) * (y.clamp(float(self.zero), _STRAIGHT) / self._reach).log1p()

    def inverse(self, latent: Tensor) -> Tensor:
        """Undo the only warp, for any shape."""
        if self.zero.isinf():
            return latent
        ends = torch.stack([self.zero, self.zero.new_tensor(_STRAIGHT)])
        inside, power = latent.clamp(*self.targets(ends)[0]), self._powers[0, 0]
        bent = self._reach * ((power * inside / self._reach).log1p() / power).expm1()
        slopes = self.log_slopes(ends)[0].exp()
        return bent + (latent - inside) / torch.where(latent < inside, slopes[0], slopes[1])

    def mean(self, latent: Tensor, variance: Tensor) -> Tensor:
        """Average the only warp's inverse over Gaussians, (N,), and stop at zero."""
        nodes, weights = map(latent.new_tensor, np.polynomial.hermite_e.hermegauss(12))
        values = self.inverse(latent[:, None] + variance.sqrt()[:, None] * nodes)
        return (values @ (weights / weights.sum())).maximum(self.zero)

    def linearised(self, latent: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows' weights, (1 or T, N), and the working targets of a Newton step."""
        return torch.ones_like(targets[:1]), targets

    def losses(self, latent: Tensor, targets: Tensor) -> Tensor:
        return (targets - latent).square()

    def response(self, latent: Tensor) -> Tensor:
        return latent

    def corrected(self, latent: Tensor, residual: Tensor) -> Tensor:
        """Return the latent value whose `response` is greater by `residual`."""
        return latent + residual

    @property
    def _reach(self) -> Tensor:
        return -(1 + _SHIFT) * self.zero

    @property
    def _powers(self) -> Tensor:
        return self.powers.clamp_min(1e-9)[:, None]  # the logarithm, to nine digits


@dataclass(frozen=True, eq=False)
class Classes:
    """The log odds of each class against the rest, or of the second of two.

    Unlike a softmax's, these outputs have separate sums, whose size grows only as the classes do.
    """

    count: Tensor

    has_noise = False

    def __len__(self) -> int:
        return int(self.count) if self.count > 2 else 1

    def targets(self, y: Tensor) -> Tensor:
        return (y == torch.arange(int(self.count))[-len(self) :, None]).double()

    def linearised(self, latent: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        chance = latent.sigmoid()
        weights = (chance * (1 - chance)).clamp_min(_LEAST_WEIGHT)
        return weights, latent + (targets - chance) / weights

    def losses(self, latent: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.softplus(latent) - targets * latent

    def response(self, latent: Tensor) -> Tensor:
        return latent.sigmoid()

    def corrected(self, latent: Tensor, residual: Tensor) -> Tensor:
        chance = latent.sigmoid()
        ends = _LEAST_CHANCE * chance, 1 - _LEAST_CHANCE * (1 - chance)
        return (chance + residual).clamp(*ends).logit(1e-12)

    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Average over latent values, (T, N), by MacKay's approximation, into (N, C)."""
        odds = mean / (1 + math.pi * variance / 8).sqrt()
        chances = (odds if len(self) > 1 else torch.cat([-odds, odds])).sigmoid().T
        return chances / chances.sum(1, keepdim=True)


Link = Warp | Classes

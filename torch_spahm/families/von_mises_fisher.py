"""The family for directions."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import constraints

from torch_spahm.errors import InputError
from torch_spahm.families._hyperparameters import Declaration, hyperparameter
from torch_spahm.families._special import log_bessel_over_power
from torch_spahm.families._support import Violation, first_violation
from torch_spahm.families.exponential import ExponentialFamily, unpack

_LENGTH_TOLERANCE = 0.01


class VonMisesFisher(ExponentialFamily):
    """θ ~ vMF(mean_direction, prior_concentration) and v ~ vMF(θ, concentration).

    Atoms have length 1, to within 1%, and v differs from -v, so fix eigenvectors' signs first.
    Global atoms are the posterior mean directions.

    Attributes:
        mean_direction: (D,), of any length but 0. If unset, that of the atoms' sum.
        prior_concentration: κ0, near 0 if global atoms point every way. Learned if None.
        concentration: κ. Copies stray about 1 / √κ in each dimension. Learned if None.
    """

    mean_direction: Tensor = Declaration(constraints.real, refit="never").field()
    prior_concentration: Tensor = Declaration(ndim=0).field()
    concentration: Tensor = hyperparameter(per_column=False, noise=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mean_direction is not None and not self.mean_direction.any():
            raise InputError("VonMisesFisher: expected a mean_direction, got a vector of zeros.")

    def guess(self, atoms: Tensor) -> Mapping[str, Tensor | float]:
        mean, width = atoms.mean(0), atoms.shape[1]
        length = float(mean.norm().clamp(0.01, 0.999))
        prior_concentration = length * (width - length**2) / (1 - length**2)
        return {
            "mean_direction": _unit(mean if mean.any() else atoms[0]),
            "prior_concentration": prior_concentration,
            "concentration": width + prior_concentration,
        }

    def sufficient_statistics(self, atoms: Tensor) -> Tensor:
        return _unit(atoms)

    def log_normalizer(self, count: Tensor, total: Tensor) -> Tensor:
        width, kappa = total.shape[-1], self.concentration
        squared = self._resultant(total).square().sum(-1)
        # One call for both: on a few blocks, the cost is in the number of operations.
        both = _log_integral(torch.cat([kappa.square().view(1), squared.flatten()]), width)
        return both[1:].view_as(squared) - count.squeeze(-1) * both[0]

    def posterior_mean(self, count: Tensor, total: Tensor) -> Tensor:
        return _unit(self._resultant(total))

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        family, directions = self._complete(blocks), unpack(atoms)[2]
        width, kappa = directions.shape[-1], family.concentration
        step, resultant = kappa * directions, family._resultant(unpack(blocks)[2])
        before = resultant.square().sum(-1).unsqueeze(-2)
        after = before + 2 * step @ resultant.mT + step.square().sum(-1, keepdim=True)
        constant = _log_integral(before, width) + _log_integral(kappa.square().view(1), width)
        return _log_integral(after.clamp_(min=0), width) - constant

    def _resultant(self, total: Tensor) -> Tensor:
        direction = _unit(self.mean_direction.expand(total.shape[-1]))
        return self.prior_concentration * direction + self.concentration * total

    def violation(self, atoms: Tensor) -> Violation | None:
        if atoms.shape[1] < 2:
            hint = "Give an angle as its cosine and sine."
            return Violation(0, None, f"VonMisesFisher expected 2 columns or more, got 1. {hint}")
        lengths = atoms.norm(dim=1)
        return first_violation(
            (lengths - 1).abs() <= _LENGTH_TOLERANCE,
            lengths,
            "VonMisesFisher expected a vector of length 1",
            "Divide each atom by its length.",
        )


def _log_integral(squared_length: Tensor, width: int) -> Tensor:
    """Return log ∫ exp(r·θ) dθ over the unit sphere, from |r|²."""
    return log_bessel_over_power(width / 2 - 1, squared_length) + width / 2 * math.log(2 * math.pi)


def _unit(vectors: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vectors, dim=-1, eps=1e-300)

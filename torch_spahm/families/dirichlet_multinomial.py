"""The family for word counts and probability vectors."""

from collections.abc import Mapping
from numbers import Real

from torch import Tensor
from torch.distributions import constraints

from torch_spahm.errors import InputError
from torch_spahm.families._hyperparameters import Declaration
from torch_spahm.families._special import log_rising_factorials
from torch_spahm.families._support import Violation, first_violation
from torch_spahm.families.exponential import ExponentialFamily, unpack

_SUM_TOLERANCE = 0.02
MAX_DRAWS = 1e9


class DirichletMultinomial(ExponentialFamily):
    """θ ~ Dirichlet(concentration), and an atom counts draws from θ. Global atoms sum to 1.

    Counts may be fractional, and zeros cost nothing. Atoms that all sum to 1, to within 2%, are
    taken for probability vectors. `log_joint` compares only fusions with the same `draws`.

    Attributes:
        concentration: α, a number or (D,). A learned one is proportional to the average atom.
            Fractional counts would push it up without limit, so for them it is held within 16
            times its moment estimate. If it is too low, topics that share a background merge.
        draws: If given, each atom is rescaled to this total: the fewer, the more that copies may
            differ. For probability vectors it is otherwise estimated from near neighbours.
    """

    support = constraints.nonnegative
    concentration: Tensor = Declaration(refit="together").field()
    draws: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draws is None:
            return
        if not isinstance(self.draws, Real) or not 0 < float(self.draws) <= MAX_DRAWS:
            raise InputError(
                f"DirichletMultinomial: expected draws above 0 and at most {MAX_DRAWS:g}, "
                f"got {self.draws!r}."
            )
        object.__setattr__(self, "draws", float(self.draws))

    def guess(self, atoms: Tensor) -> Mapping[str, Tensor | float]:
        # Under a Dirichlet, Σ_k (θ_k - mean_k)² / mean_k averages (D - 1) / (Σα + 1).
        shares, width = _shares(atoms), atoms.shape[1]
        mean = (shares.sum(0) + 0.01 / width) / (shares.sum() + 0.01)
        spread = ((shares - mean).square_().mean(0) / mean).sum().clamp(min=1e-3)
        return {"concentration": mean * ((width - 1) / spread - 1).clamp(min=0.1)}

    def sufficient_statistics(self, atoms: Tensor) -> Tensor:
        return atoms if self.draws is None else _shares(atoms).mul_(self.draws)

    def log_base_measure(self, atoms: Tensor) -> Tensor:
        counts = self.sufficient_statistics(atoms)
        return (counts.sum(1) + 1).lgamma() - (counts + 1).lgamma_().sum(1)

    def log_normalizer(self, count: Tensor, total: Tensor) -> Tensor:
        posterior = self._posterior(total)
        return posterior.lgamma().sum(-1) - posterior.sum(-1).lgamma()

    def posterior_mean(self, count: Tensor, total: Tensor) -> Tensor:
        return _shares(self._posterior(total))

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        _, log_h, counts = unpack(atoms)
        posterior = self._complete(blocks)._posterior(unpack(blocks)[2])
        before = posterior.sum(-1).unsqueeze(-2)
        after = before + counts.sum(-1, keepdim=True)
        return log_rising_factorials(posterior, counts) + before.lgamma() - after.lgamma() + log_h

    def _posterior(self, total: Tensor) -> Tensor:
        return self.concentration + total.clamp(min=0)  # taking an atom out can leave -1e-16

    def violation(self, atoms: Tensor) -> Violation | None:
        if violation := super().violation(atoms):
            return violation
        sums = atoms.sum(1)
        if self.draws is not None:
            return first_violation(sums > 0, sums, "DirichletMultinomial expected a positive sum")
        unit = sum_to_one(atoms)
        fractions = unit & (atoms.amax(1) < 1)
        if unit.all() or not fractions.any():
            return None
        hint = "To mix counts with probability vectors, give `draws`."
        if 2 * unit.sum() >= len(atoms):
            expected = "DirichletMultinomial expected a sum of 1, as other atoms have"
            return first_violation(unit, sums, expected, hint)
        if (atoms[~unit] % 1).any():
            return None  # among fractional counts, a sum near 1 is just a rare topic
        expected = "DirichletMultinomial expected counts, as other atoms are, not shares of a sum"
        return first_violation(~fractions, sums, expected, hint)


def _shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(-1, keepdim=True).clamp(min=1e-300)


def sum_to_one(atoms: Tensor) -> Tensor:
    return (atoms.sum(1) - 1).abs() <= _SUM_TOLERANCE

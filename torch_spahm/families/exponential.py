"""The short way to define a family: its statistics and its log-normaliser."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, dataclass_transform

import torch
from torch import Tensor
from torch.distributions import constraints

from torch_spahm.errors import InputError
from torch_spahm.families._hyperparameters import declarations, with_values
from torch_spahm.families._support import Violation, first_violation, in_words
from torch_spahm.families.base import Family


@dataclass_transform(kw_only_default=True, eq_default=False)
class ExponentialFamily(Family):
    """A family with p(v | θ) = h(v) exp(η(θ)·T(v) - A(θ)), and any prior p(θ).

    A subclass becomes a frozen, keyword-only dataclass. It declares each hyperparameter as
    ``name: Tensor = hyperparameter()`` and defines `log_normalizer`. Those that the user leaves
    unset are fitted by autograd. All tensors are float64.

    A block is passed as `count`, (..., 1), its number of atoms, and `total`, (..., T), the sum of
    their sufficient statistics.

    Attributes:
        support: The values that atoms may hold, from `torch.distributions.constraints`.
    """

    support: ClassVar[constraints.Constraint] = constraints.real

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        dataclass(frozen=True, eq=False, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, declared in declarations(self).items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, declared.checked(value, type(self).__name__, name))

    @abstractmethod
    def log_normalizer(self, count: Tensor, total: Tensor) -> Tensor:
        """Return log ∫ p(θ) exp(η(θ)·total - count·A(θ)) dθ, (...), up to a constant."""

    def sufficient_statistics(self, atoms: Tensor) -> Tensor:
        """Return T(v), (N, D) to (N, T), which no hyperparameter may affect. By default v."""
        return atoms

    def log_base_measure(self, atoms: Tensor) -> Tensor:
        """Return log h(v), (N, D) to (N,). It shifts the log joint, and changes no match."""
        return atoms.new_zeros(len(atoms))

    def posterior_mean(self, count: Tensor, total: Tensor) -> Tensor:
        """Return the global atoms to report, one row a block. By default, the average of T(v)."""
        return total / count

    def guess(self, atoms: Tensor) -> Mapping[str, Tensor | float]:
        """Return first guesses by name, from all atoms, (N, D). The rest start at 1, or 0 if real.

        A positive hyperparameter stays within seven orders of magnitude of its guess.
        """
        return {}

    def statistics(self, atoms: Tensor) -> Tensor:
        ones, log_h = atoms.new_ones(len(atoms), 1), self.log_base_measure(atoms).unsqueeze(1)
        return torch.cat([ones, log_h, self.sufficient_statistics(atoms)], dim=1)

    def log_marginal(self, blocks: Tensor) -> Tensor:
        family, (count, log_h, total) = self._complete(blocks), unpack(blocks)
        no_count, _, no_total = unpack(blocks.new_zeros(1, blocks.shape[-1]))
        empty = family.log_normalizer(no_count, no_total).squeeze(0)
        return log_h.squeeze(-1) + family.log_normalizer(count, total) - empty

    def estimate(self, blocks: Tensor) -> Tensor:
        count, _, total = unpack(blocks)
        return self._complete(blocks).posterior_mean(count, total)

    def violation(self, atoms: Tensor) -> Violation | None:
        expected = f"{type(self).__name__} expected {in_words(self.support)}"
        return first_violation(self.support.check(atoms), atoms, expected)

    def _complete(self, like: Tensor) -> Self:
        """Return this family on the device of `like`, or refuse if it has values yet to learn."""
        values = {name: getattr(self, name) for name in declarations(self)}
        if any(value is None for value in values.values()):
            raise InputError(
                f"This {type(self).__name__} has values yet to learn. Use a fusion's `family`."
            )
        return with_values(self, {name: value.to(like.device) for name, value in values.items()})


def unpack(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split statistics, (..., S), into the count and Σ log h, both (..., 1), and Σ T."""
    return blocks[..., :1], blocks[..., 1:2], blocks[..., 2:]

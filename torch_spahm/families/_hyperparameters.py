"""Declaring a family's hyperparameters, and checking the values that a user gives them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.distributions import constraints, transform_to
from torch.distributions.constraints import Constraint

from torch_spahm.errors import InputError
from torch_spahm.families._support import in_words

Declared = TypeVar("Declared")


@dataclass(frozen=True)
class Declaration:
    """What a hyperparameter may be, and how it is learned.

    Attributes:
        ndim: 0 for a number, 1 for one number a column, 2 if a matrix may be given as well.
        refit: Whether each value moves from its first guess, or all by one step, or none.
    """

    constraint: Constraint = constraints.positive
    ndim: int = 1
    noise: bool = False
    refit: Literal["each", "together", "never"] = "each"

    def field(self) -> Any:
        return field(default=None, metadata={Declaration: self})

    def neutral(self, atoms: Tensor) -> Tensor:
        """Return a first guess that knows nothing: 0 if real, 1 if positive."""
        return transform_to(self.constraint)(atoms.new_zeros(()))

    def checked(self, value: Any, owner: str, name: str) -> Tensor:
        device = value.device if isinstance(value, Tensor) else "cpu"
        try:
            tensor = torch.as_tensor(value, dtype=torch.float64, device=device).detach().clone()
        except (TypeError, ValueError) as error:
            raise InputError(f"{owner}: expected {name} to be numbers, got {value!r}.") from error
        if tensor.ndim > self.ndim:
            shapes = ", or of shape ".join(("a number", "(D,)", "(D, D)")[: self.ndim + 1])
            raise InputError(
                f"{owner}: expected {name} to be {shapes}, got shape {tuple(tensor.shape)}."
            )
        entries = tensor.diagonal() if tensor.ndim == 2 else tensor
        if not (tensor.isfinite().all() and self.constraint.check(entries).all()):
            raise InputError(
                f"{owner}: expected {name} to hold {in_words(self.constraint)}, got {value!r}. "
                "Leave it as None to learn it."
            )
        return tensor


def hyperparameter(
    constraint: Constraint = constraints.positive, *, per_column: bool = True, noise: bool = False
) -> Any:
    """Declare a field of an `ExponentialFamily` that is learned unless the user gives it.

    Args:
        constraint: Its range, from `torch.distributions.constraints`.
        per_column: Whether it has one value for each column of the atoms, (D,), or just one.
        noise: Whether it sets how far copies scatter around their global atom. The search then
            starts from a fit to near neighbours, and guards against matches made by chance.
    """
    return Declaration(constraint, int(per_column), noise).field()


def declarations(family: Any) -> dict[str, Declaration]:
    """Return the hyperparameters of a family, or of its class, by name."""
    return {f.name: f.metadata[Declaration] for f in fields(family) if Declaration in f.metadata}


def with_values(family: Declared, values: Mapping[str, Any]) -> Declared:
    """Replace fields without the constructor's checks, which would cut the gradient."""
    changed = copy.copy(family)
    vars(changed).update(values)
    return changed

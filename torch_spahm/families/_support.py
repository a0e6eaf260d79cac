"""Finding, and putting into words, a value that a family cannot have produced."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.distributions.constraints import Constraint


class Violation(NamedTuple):
    """Where in a table of atoms, and what is wrong there. `column` is None for a whole row."""

    row: int
    column: int | None
    reason: str


def first_violation(
    allowed: Tensor, values: Tensor, expected: str, hint: str = ""
) -> Violation | None:
    """Report the first false entry of `allowed`, (N,) or (N, D), and what `values` holds there."""
    if allowed.all():
        return None
    row, *column = place = (~allowed).nonzero()[0].tolist()
    found = values[tuple(place)]
    got = f"{found.item():.10g}" if found.ndim == 0 else "another"
    return Violation(row, column[0] if column else None, f"{expected}, got {got}. {hint}".strip())


def in_words(constraint: Constraint) -> str:
    """Describe the values that meet a constraint."""
    low = getattr(constraint, "lower_bound", -math.inf)
    high = getattr(constraint, "upper_bound", math.inf)
    kind = "whole numbers" if constraint.is_discrete else "numbers"
    name = type(constraint).__name__.lstrip("_")
    if name == "Boolean":
        return "0 or 1"
    if name == "GreaterThan":
        return f"{kind} above {low:g}"
    if math.isfinite(low):
        return f"{kind} from {low:g} " + (f"to {high:g}" if math.isfinite(high) else "up")
    return "finite numbers" if name == "Real" else f"values that meet the constraint {constraint}"

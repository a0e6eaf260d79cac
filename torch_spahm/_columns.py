"""The names of columns, which travel with atoms and rows so that none is taken for another."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_spahm._arrays import Arrays, pack_words, unpack_words
from torch_spahm.errors import InputError

NAMES = "feature_names"
"""The array that holds them, in any reply, result or file."""


def column_names(values: Any) -> list[str] | None:
    """Return a data frame's column names. As in scikit-learn, they count only if all are text."""
    names = list(getattr(values, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def by_name(values: Any, names: Sequence[str] | None, who: str) -> Any:
    """Pick these columns of a data frame, in this order. An array is taken as it comes."""
    found = column_names(values)
    if not (names and found) or found == list(names):
        return values
    if any(found.count(name) != 1 for name in names):
        raise InputError(f"{who}: expected the columns {list(names)}, got {found}.")
    return values[list(names)]


def write_names(names: Sequence[str] | None) -> dict[str, Tensor]:
    return {NAMES: pack_words(names)} if names else {}


def read_names(*sent: Arrays) -> list[str] | None:
    """Return the first names among replies. A round has checked that any others are the same."""
    return next((unpack_words(arrays, NAMES) for arrays in sent if NAMES in arrays), None)

"""Checks of counts, ranges, arrays and shapes, whose errors name the argument."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm.errors import InputError

MAX_MAGNITUDE = 1e60
"""The largest number accepted, so that its fourth power is still finite."""

T = TypeVar("T")


def require_count(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name}: expected an integer of at least {least}, got {value!r}.")
    if most is not None and int(value) > most:
        raise InputError(f"{name}: expected at most {most:,}, got {value:,}.")
    return int(value)


def require_shapes(arrays: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise `InputError` unless each named array is there, finite and of its shape."""
    for name, shape in shapes.items():
        if name not in arrays:
            raise InputError(f"expected an array {name!r}, got only {sorted(arrays)}")
        if arrays[name].shape != shape:
            raise InputError(f"{name}: expected shape {shape}, got {tuple(arrays[name].shape)}")
        if not arrays[name].isfinite().all():
            raise InputError(f"{name}: expected finite numbers, got NaN or infinity")


def convert_array(values: Any, name: str, convert: Callable[[Any], T], expected: str) -> T:
    """Return ``convert(values)``, or else say what was `expected`, with the cause at its ``{}``."""
    if np.ma.is_masked(values):  # converting would expose whatever lies under the mask
        raise InputError(f"{name}: expected numbers, got masked values.")
    try:
        return convert(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}: expected {expected.format(error)}") from error


def as_array(values: Any) -> np.ndarray:
    """Like `np.asarray`, which makes objects of a data frame with boolean or nullable columns."""
    array = np.asarray(values)
    if array.dtype == object and hasattr(values, "iloc"):
        dtypes = values.dtypes if array.ndim == 2 else [values.dtype]
        if all(dtype.kind in "biuf" for dtype in dtypes):
            return values.astype(np.float64).to_numpy()
    return array


def require_real(values: Any, name: str) -> None:
    """Refuse a tensor, an array or a sparse matrix whose dtype is not of real numbers."""
    if values.is_complex() if isinstance(values, Tensor) else values.dtype.kind not in "biuf":
        got = f"dtype {values.dtype}" if isinstance(values, np.ndarray) else values.dtype
        raise InputError(f"{name}: expected real numbers, got {got}.")


def first_unbounded(table: Tensor) -> list[int] | None:
    """Return the row and column of the first entry of (N, D) that is NaN or beyond the limit."""
    if not table.numel() or table.amax().maximum(-table.amin()) <= MAX_MAGNITUDE:
        return None
    return (~(table.abs() <= MAX_MAGNITUDE)).nonzero()[0].tolist()

"""Checks of counts, ranges, arrays and shapes, whose errors name the argument."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from torch_spahm._arrays import Arrays
from torch_spahm.errors import InputError


def require_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name}: expected an integer of at least {least}, got {value!r}.")


def require_shapes(arrays: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise `InputError` unless each named array is there, finite and of its shape."""
    for name, shape in shapes.items():
        if name not in arrays:
            raise InputError(f"expected an array {name!r}, got only {sorted(arrays)}")
        if arrays[name].shape != shape:
            raise InputError(f"{name}: expected shape {shape}, got {tuple(arrays[name].shape)}")
        if not arrays[name].isfinite().all():
            raise InputError(f"{name}: expected finite numbers, got NaN or infinity")

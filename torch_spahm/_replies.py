"""Checks on settings and replies, and words as arrays: what several kinds of model need."""

import json
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError


def require_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name}: expected an integer of at least {least}, got {value!r}.")


def as_tensors(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    """Read tensors by name, or Flower's `ArrayRecord` of them."""
    return {
        name: value if isinstance(value, Tensor) else torch.tensor(value.numpy())
        for name, value in arrays.items()
    }


def require_shapes(arrays: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise `InputError` unless each named array is there, finite and of its shape."""
    for name, shape in shapes.items():
        if name not in arrays:
            raise InputError(f"expected an array {name!r}, got only {sorted(arrays)}")
        if arrays[name].shape != shape:
            raise InputError(f"{name}: expected shape {shape}, got {tuple(arrays[name].shape)}")
        if not arrays[name].isfinite().all():
            raise InputError(f"{name}: expected finite numbers, got NaN or infinity")


def pack_words(words: Iterable[str]) -> Tensor:
    """Return the bytes of a JSON list of the words, (n,) uint8."""
    return torch.tensor(list(json.dumps(list(words)).encode()), dtype=torch.uint8)


def unpack_words(arrays: Arrays, name: str) -> list[str]:
    """Read the words that `pack_words` made into ``arrays[name]``."""
    if name not in arrays:
        raise InputError(f"expected an array {name!r}, got only {sorted(arrays)}")
    try:
        words = json.loads(bytes(arrays[name].reshape(-1).tolist()))
    except (ValueError, TypeError, RecursionError):
        words = None
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise InputError(f"{name}: expected the bytes of a JSON list of strings")
    return words

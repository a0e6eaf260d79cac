"""Tensors by name, which is all that clients and the server exchange or store."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_spahm.errors import InputError

Arrays = Mapping[str, Tensor]


def as_tensors(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    """Read tensors, arrays or nested lists by name, or Flower's `ArrayRecord` of them."""
    return {
        name: value if isinstance(value, Tensor) else torch.tensor(as_numpy(value, name))
        for name, value in arrays.items()
    }


def as_numpy(value: Any, name: str) -> np.ndarray:
    """Read a tensor on any device, a NumPy or Flower array, or nested lists."""
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, list | tuple):
        value = [as_numpy(row, name) if isinstance(row, Tensor) else row for row in value]
    try:
        array = value.numpy() if hasattr(value, "numpy") else np.asarray(value)
    except ValueError:
        array = None
    if array is None or array.dtype == object:
        raise InputError(
            f"Expected {name!r} to be a tensor, an array or equally long rows of numbers, "
            f"got a {type(value).__name__} that is none of those."
        )
    return array if array.flags.c_contiguous else array.copy()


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

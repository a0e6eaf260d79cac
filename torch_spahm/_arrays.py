"""Tensors by name, which is all that clients and the server exchange or store."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_spahm.errors import InputError

Arrays = Mapping[str, Tensor]


def as_tensors(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    """Read tensors by name, or Flower's `ArrayRecord` of them."""
    return {
        name: value if isinstance(value, Tensor) else torch.tensor(value.numpy())
        for name, value in arrays.items()
    }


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

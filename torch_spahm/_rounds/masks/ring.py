"""Real numbers as integers modulo 2^128, in which masks cancel exactly.

A vector of N is held as (2, N) uint64: the low words, and then the high ones.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_WHOLE_BITS = 56  # which leaves 72 for the fraction: every bit of a float64 from 1e-6 up
LARGEST = 2.0 ** (_WHOLE_BITS - 1)
_UNIT = 2.0 ** (64 - _WHOLE_BITS)


def encode(values: np.ndarray) -> np.ndarray:
    scaled, words = np.abs(values) * _UNIT, np.empty((2, len(values)), np.uint64)
    words[1] = whole = np.floor(scaled)
    words[0] = np.rint((scaled - whole) * 2.0**64)
    return _negated(words, values < 0)


def decode(words: np.ndarray) -> np.ndarray:
    is_negative = words[1].view(np.int64) < 0
    low, high = _negated(words, is_negative)
    return (high + low / 2.0**64) / np.where(is_negative, -_UNIT, _UNIT)


def add(total: np.ndarray, words: np.ndarray) -> None:
    total += words
    total[1] += total[0] < words[0]


def subtract(total: np.ndarray, words: np.ndarray) -> None:
    total[1] -= total[0] < words[0]
    total -= words


def streams(keys: Iterable[bytes], size: int) -> Iterator[np.ndarray]:
    """Expand keys, which must serve nothing else, into masks by AES-CTR. Each replaces the last."""
    zeros, mask = bytes(16 * size), bytearray(16 * size + 15)
    for key in keys:
        Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update_into(zeros, mask)
        yield np.frombuffer(mask, "<u8", 2 * size).reshape(2, size)


def _negated(words: np.ndarray, where: np.ndarray) -> np.ndarray:
    negative = np.zeros_like(words)
    subtract(negative, words)
    return np.where(where, negative, words)

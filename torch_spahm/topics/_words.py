"""From text to the words that topics are made of."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.preprocessing import normalize

from torch_spahm._checks import require_count
from torch_spahm.errors import InputError

_LETTER = r"[^\W\d_]"
_SOFT_HYPHEN = "\u00ad"
_LEAST_LETTERS = 3


def tokenize(text: str) -> list[str]:
    """Return the text's runs of letters, with their accents and vowel signs, in lower case."""
    if not isinstance(text, str):
        raise InputError(f"Expected the text as one string, got {type(text).__name__}.")
    text = unicodedata.normalize("NFC", text).lower().replace(_SOFT_HYPHEN, "")
    # `re` has no class for combining marks, so the text's own are listed.
    marks = "".join(sorted(c for c in set(text) if unicodedata.category(c).startswith("M")))
    return re.findall(f"{_LETTER}(?:{_LETTER}|[{marks}])*" if marks else f"{_LETTER}+", text)


def select_vectors(
    texts: Iterable[Iterable[str]],
    vectors: Mapping[str, Any],
    size: int = 15_000,
    *,
    stop_words: Container[str] = ENGLISH_STOP_WORDS,
    unit_length: bool = True,
) -> dict[str, np.ndarray]:
    """Return the vectors of the texts' commonest words of three letters or more.

    Args:
        texts: Each text's words. Those without a vector are passed over.
        vectors: Each word's vector, (D,).
        size: The most words to keep.
        stop_words: Words to leave out.
        unit_length: Whether to scale each vector to length 1. A topic is an average, and so shorter
            than its words. Unscaled, its nearest words tend to be the rare ones with short vectors.
    """
    require_count(size, "size")
    if isinstance(stop_words, str) or not isinstance(stop_words, Container):
        raise InputError(f"stop_words: expected a set of words, or (); got {stop_words!r}.")
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(count_words(text))
    words = [w for w in counts if len(w) >= _LEAST_LETTERS and w in vectors and w not in stop_words]
    if not words:
        raise InputError(
            "Expected words that have a vector and are not stop words, got none. "
            "Check that the vectors are for lower-case words of the texts' language."
        )
    words = sorted(words, key=lambda word: (-counts[word], word))[:size]
    table = stack_vectors(vectors, words)
    return dict(zip(words, normalize(table) if unit_length else table, strict=True))


def count_words(words: Iterable[str]) -> Counter[str]:
    if isinstance(words, str):
        raise InputError("Expected a list of words, got one string. Split it with tokenize().")
    try:
        return Counter(words)
    except TypeError as error:
        raise InputError(f"Expected one flat list of words ({error}).") from error


def stack_vectors(vectors: Mapping[str, Any], words: list[str]) -> np.ndarray:
    """Return these words' vectors as one checked table, (N, D)."""
    if not words:
        raise InputError("vectors: expected at least one word vector, got none.")
    rows = [np.asarray(vectors[word], dtype=np.float64) for word in words]
    for word, row in zip(words, rows, strict=True):
        if row.ndim != 1 or row.shape != rows[0].shape:
            raise InputError(
                f"vectors: expected shape ({rows[0].size},) for {word!r}, got {row.shape}."
            )
    table = np.stack(rows)
    if not (is_finite := np.isfinite(table).all(1)).all():
        raise InputError(f"vectors: expected finite numbers for {words[is_finite.argmin()]!r}.")
    return table

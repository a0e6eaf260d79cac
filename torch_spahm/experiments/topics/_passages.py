"""The books as bags of words, a passage each."""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from torch_spahm.datasets import read_books
from torch_spahm.errors import InputError
from torch_spahm.topics import tokenize

_VOCABULARY, _LEAST_LETTERS = 5000, 3
_PASSAGE = 100  # words of the vocabulary
_HELD_OUT_EVERY = 10


@dataclass(frozen=True)
class Passages:
    """The books that have words of the vocabulary.

    Attributes:
        texts: All of each one's words.
        train: Each one's word counts, (passages, W), without those in `test`.
        test: Every tenth passage of each.
    """

    names: list[str]
    titles: list[str]
    texts: list[list[str]]
    vocabulary: list[str]
    train: list[csr_array]
    test: list[csr_array]
    source: dict[str, object]

    def __str__(self) -> str:
        passages = sum(own.shape[0] for own in self.train + self.test)
        return (
            f"{len(self.texts)} books of {sum(map(len, self.texts)):,} words in all. Topics use "
            f"{len(self.vocabulary):,} distinct words, in {passages:,} passages."
        )


def read_passages(folder: Path) -> Passages:
    """Read the books and cut them up, and warn of each book that can have no topics."""
    books = [(book, [*map(sys.intern, tokenize(book.text))]) for book in read_books(folder)]
    counts = Counter(chain.from_iterable(text for _, text in books))
    words = [w for w in counts if len(w) >= _LEAST_LETTERS and w not in ENGLISH_STOP_WORDS]
    if len(words) < 2:
        raise InputError(
            f"Expected at least 2 distinct words in {folder} that have {_LEAST_LETTERS} letters or "
            f"more and are not stop words, got {len(words)}."
        )
    words = sorted(words, key=lambda word: (-counts[word], word))[:_VOCABULARY]
    column_of = {word: column for column, word in enumerate(words)}
    passages = Passages([], [], [], words, [], [], {"data": folder})
    for book, text in books:
        if not (columns := [column_of[word] for word in text if word in column_of]):
            cause = "has no word in the vocabulary" if text else "is empty"
            warnings.warn(f"The book {book.name} {cause}, so it has no topics.", stacklevel=2)
            continue
        rows = np.arange(len(columns)) // _PASSAGE
        table = csr_array((np.ones(len(rows)), (rows, columns)), (rows[-1] + 1, len(words)))
        is_test = np.arange(1, table.shape[0] + 1) % _HELD_OUT_EVERY == 0
        passages.names.append(book.name)
        passages.titles.append(book.title)
        passages.texts.append(text)
        passages.train.append(table[~is_test])
        passages.test.append(table[is_test])
    return passages

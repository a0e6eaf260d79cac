"""The books as words, and the vectors of the words that count."""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torch_spahm.datasets import read_books, read_word_vectors
from torch_spahm.topics import select_vectors, tokenize


@dataclass(frozen=True)
class Corpus:
    """Each book's name, title and words (all of them), and the vocabulary's vectors."""

    names: list[str]
    titles: list[str]
    texts: list[list[str]]
    vectors: dict[str, np.ndarray]
    source: dict[str, object]

    def __str__(self) -> str:
        width = len(next(iter(self.vectors.values())))
        return (
            f"{len(self.texts)} books of {sum(map(len, self.texts)):,} words in all. Topics use "
            f"{len(self.vectors):,} distinct words, with vectors of width {width}."
        )


def read_corpus(folder: Path, vectors_file: Path, *, unit_length: bool = True) -> Corpus:
    """Read the books and the vectors, and warn of each book that can have no topics."""
    books = read_books(folder)
    texts = [list(map(sys.intern, tokenize(book.text))) for book in books]
    known = read_word_vectors(vectors_file, set().union(*texts))
    vectors = select_vectors(texts, known, unit_length=unit_length)
    for book, text in zip(books, texts, strict=True):
        if vectors.keys().isdisjoint(text):
            cause = "has no word in the vocabulary" if text else "is empty"
            warnings.warn(f"The book {book.name} {cause}, so it has no topics.", stacklevel=2)
    source = {"data": folder, "vectors": vectors_file, "unit_length": unit_length}
    return Corpus([b.name for b in books], [b.title for b in books], texts, vectors, source)

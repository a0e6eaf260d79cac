"""Bags of words under fixed topics: their expected counts, and how well they are predicted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.utils import check_array

from torch_spahm._columns import column_names
from torch_spahm._compiled import compiled
from torch_spahm.errors import InputError

_ITERATIONS = 30
_TOLERANCE = 1e-3  # of a document's tokens
_HELD_OUT = 0.2
_LEAST_DOCUMENTS = 5  # fewer do not show how much documents scatter
_MOST_STRAY = 4.0  # times the squared distance that sampling would give
_LEAST_LIKENESS = 0.4  # a correlation, which is near 0 if the columns are shifted


def read_counts(counts: Any, width: int | None = None) -> csr_array:
    """Return a checked copy of the counts of words in documents, (J, W)."""
    try:
        table = csr_array(check_array(counts, "csr", dtype=np.float64, copy=True))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Expected a matrix of counts, (documents, words), as a CountVectorizer gives: {error}"
        ) from error
    if width not in (None, table.shape[1]):
        raise InputError(f"Expected counts of the model's {width} words, got {table.shape[1]}.")
    table.sum_duplicates()
    table.eliminate_zeros()
    for cell in np.flatnonzero((table.data < 0) | (table.data % 1 != 0))[:1]:
        raise InputError(
            f"Document {table.indptr.searchsorted(cell, 'right') - 1}, word {table.indices[cell]}: "
            f"expected a whole count of at least 0, got {table.data[cell]:g}."
            + " Pass counts, not TF-IDF."
            * bool(table.data[cell] > 0)
        )
    return table


def require_own(documents: csr_array, seen: np.ndarray) -> None:
    """Refuse documents, (J, W), that are not of the source of a model's words, `seen`, (W,).

    They may be some of its documents, or more of the same kind.
    """
    found = documents.sum(0)
    if not (found.any() and seen.sum() >= 1) or np.allclose(found, seen, rtol=1e-3, atol=0.1):
        return
    own, given = seen.clip(0) / seen.sum(), found / found.sum()
    weights, lengths = 1 / (own + given + 1 / len(own)), documents.sum(1)
    # Words come in bursts, so the noise is that between documents, and not between tokens.
    scatter = documents.power(2).sum(0) - 2 * given * (lengths @ documents)
    scatter = np.maximum(scatter + given**2 * (lengths @ lengths), found)
    noise = weights @ scatter / found.sum() * (1 / found.sum() + 1 / seen.sum())
    is_foreign = weights @ (own - given) ** 2 > _MOST_STRAY * noise
    is_foreign &= documents.shape[0] >= _LEAST_DOCUMENTS
    if np.allclose(seen, seen.round(), rtol=0, atol=0.05):
        is_foreign |= np.array_equal(np.sort(seen.round()), np.sort(found))
    else:  # an online fit, which remembers its last documents best
        roots = [np.sqrt(each) - np.sqrt(each).mean() for each in (own, given)]
        is_foreign &= roots[0] @ roots[1] < _LEAST_LIKENESS * np.linalg.norm(roots, axis=1).prod()
    if is_foreign:
        raise InputError(
            "Expected the documents that this model was fitted on, but their words' frequencies "
            "are not its own. Give the data in the models' order, each in its model's vocabulary."
        )


def expect(
    counts: csr_array, topics: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected tokens of each topic by document, (J, K), and by word, (K, W).

    Args:
        topics: (K, W) probabilities.
        prior: (K,) the Dirichlet prior of a document's topics.
    """
    by_word = np.ascontiguousarray(topics.T, dtype=np.float32)
    rows = counts.indptr.astype(np.int64), counts.indices.astype(np.int64)
    by_document, totals = _expect(*rows, counts.data.astype(np.float32), by_word, prior)
    return by_document, totals.T


def completion(
    seen: csr_array, held: csr_array, topics: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Return the log probability, (J,), of each document's `held` tokens given its `seen` ones."""
    shares = expect(seen, topics, prior)[0] + prior
    chances = mixed(held, shares / shares.sum(1, keepdims=True), topics)
    return csr_array((held.data * np.log(chances), held.indices, held.indptr), held.shape).sum(1)


def hold_out(counts: csr_array, share: float = _HELD_OUT) -> tuple[csr_array, csr_array]:
    """Split each document by its distinct words, so that no word is predicted from its repeats."""
    is_held = np.random.default_rng(0).random(counts.nnz) < share
    seen, held = counts.copy(), counts.copy()
    seen.data[is_held], held.data[~is_held] = 0, 0
    seen.eliminate_zeros()
    held.eliminate_zeros()
    return seen, held


def completion_score(counts: csr_array, weights: np.ndarray, concentration: float = 10) -> float:
    """Return the mean log probability of a held-out token, for any model's topics.

    Args:
        weights: (K, W) each topic's smoothed word counts. Their totals give the topics' shares.
    """
    seen, held = hold_out(counts)
    if not held.nnz:
        raise InputError("Expected enough words to hold a fifth of them out, got too few.")
    sizes = weights.sum(1)
    prior = concentration * sizes / sizes.sum()
    return float(completion(seen, held, weights / sizes[:, None], prior).sum() / held.sum())


def mixed(counts: csr_array, shares: np.ndarray, topics: np.ndarray) -> np.ndarray:
    """Return ``shares @ topics`` at the stored entries of `counts`."""
    rows = counts.indptr.astype(np.int64), counts.indices.astype(np.int64)
    return _mixed(*rows, np.ascontiguousarray(shares), np.ascontiguousarray(topics.T))


@compiled(fastmath=True)
def _mixed(
    bounds: np.ndarray, words: np.ndarray, shares: np.ndarray, by_word: np.ndarray
) -> np.ndarray:
    chances = np.zeros(len(words))
    for j in range(len(shares)):
        for cell in range(bounds[j], bounds[j + 1]):
            chances[cell] = shares[j] @ by_word[words[cell]]
    return chances


@compiled(fastmath=True, error_model="numpy")
def _expect(
    bounds: np.ndarray,
    words: np.ndarray,
    counts: np.ndarray,
    by_word: np.ndarray,
    prior: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The zero-order collapsed variational update: a topic weighs its expected count plus prior."""
    size = by_word.shape[1]
    by_document, totals = np.zeros((len(bounds) - 1, size)), np.zeros(by_word.shape)
    for j in np.flatnonzero(np.diff(bounds)):
        own, tokens = words[bounds[j] : bounds[j + 1]], counts[bounds[j] : bounds[j + 1]]
        rows, expected = by_word[own], np.full(size, tokens.sum() / size)
        for _ in range(_ITERATIONS):
            weights = (expected + prior).astype(np.float32)
            scales = tokens / (rows @ weights + np.float32(1e-30))
            before, expected = expected, (weights * (scales @ rows)).astype(np.float64)
            if np.abs(expected - before).sum() < _TOLERANCE * tokens.sum():
                break
        by_document[j] = expected
        for cell, word in enumerate(own):
            for k in range(size):
                totals[word, k] += scales[cell] * rows[cell, k] * weights[k]
    return by_document, totals


def in_words(documents: Any, words: Sequence[str]) -> Any:
    """Line a data frame's columns up with a model's words. A word that it lacks has no count."""
    names = column_names(documents)
    if not (words and names) or set(names).isdisjoint(words):
        return documents  # its names are not words, so it is taken by position
    if len(set(names)) < len(names):
        raise InputError("Expected documents with one column a word, got a word twice.")
    return documents.reindex(columns=list(words), fill_value=0).to_numpy()

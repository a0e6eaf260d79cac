"""UCI coherence: how much more often than chance a topic's words occur near each other."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from torch_spahm.errors import InputError

_WINDOW = 10
_EPSILON = 1e-12


def uci_coherence(topics: Sequence[Sequence[str]], texts: Sequence[Sequence[str]]) -> np.ndarray:
    """Return each topic's mean pointwise mutual information over its pairs of words, (L,).

    Probabilities are shares of the texts' sliding windows of ten words, counted as gensim's
    ``c_uci`` counts them, so that published figures compare.
    """
    index = {word: row for row, word in enumerate(dict.fromkeys(w for t in topics for w in t))}
    together, num_windows = sparse.csr_array((len(index), len(index))), 0
    for text in texts:
        holds = _windows(np.array([index.get(word, -1) for word in text], dtype=int), len(index))
        together += holds.T @ holds
        num_windows += holds.shape[0]
    alone = together.diagonal() / max(num_windows, 1)
    if not alone.all():
        raise InputError(f"Expected {list(index)[alone.argmin()]!r} to occur in the texts.")
    scores = []
    for topic in topics:
        if len(topic) < 2:
            raise InputError(f"Coherence needs two words or more in each topic, got {list(topic)}.")
        rows = [index[word] for word in topic]
        joint = together[rows][:, rows].toarray() / num_windows
        information = np.log((joint + _EPSILON) / np.outer(alone[rows], alone[rows]))
        scores.append(information[np.triu_indices(len(rows), 1)].mean())
    return np.array(scores)


def _windows(ids: np.ndarray, num_words: int) -> sparse.csr_array:
    """Flag the words, by their `ids` or -1, that each window of a text holds: (windows, words)."""
    count = max(1, len(ids) - _WINDOW + 1)
    (places,) = np.nonzero(ids >= 0)
    words, first = ids[places], np.maximum(places - _WINDOW + 1, 0)
    # gensim forgets a word as soon as any of its occurrences slides out, even if another remains.
    keys = np.sort(words * len(ids) + places)
    last = keys[np.searchsorted(keys, words * len(ids) + first)] - words * len(ids)
    windows = first[:, None] + np.arange(_WINDOW)
    is_held = windows <= np.minimum(last, count - 1)[:, None]
    where = windows[is_held], words.repeat(is_held.sum(1))
    return sparse.csr_array((np.ones(len(where[0])), where), shape=(count, num_words)).sign()

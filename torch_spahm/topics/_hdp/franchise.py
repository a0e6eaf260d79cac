"""The counts of a Chinese restaurant franchise, and their probability."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import gammaln

_MOST_TABLES = 64


class Priors(NamedTuple):
    """The concentrations α of a document and γ of the corpus, and λ, each word's in a topic."""

    alpha: float
    gamma: float
    smoothing: float


class Corpus(NamedTuple):
    """N tokens in C cells. A cell is all of one word's tokens in one document.

    Attributes:
        cells: (N,) each token's. A cell's tokens are consecutive, and so are a document's.
        starts: (C + 1,) each cell's first token.
        documents: (C,).
        words: (C,).
        stirling: (n + 2, M + 1) the log of the ways to seat n tokens at m tables.
        joining: The same shape: ``exp(stirling[n + 1, m] - stirling[n, m])``.
    """

    cells: np.ndarray
    starts: np.ndarray
    documents: np.ndarray
    words: np.ndarray
    stirling: np.ndarray
    joining: np.ndarray

    @classmethod
    def of(cls, counts: csr_array, alpha: float, random: np.random.Generator) -> "Corpus":
        documents = np.repeat(np.arange(counts.shape[0], dtype=np.int32), np.diff(counts.indptr))
        order = np.lexsort((random.random(len(documents)), documents))
        sizes = counts.data[order].astype(np.int64)
        longest = int(counts.sum(1).max())
        # More tables than a lone topic would fill are never the likeliest.
        stirling = log_stirling(longest + 1, min(int(alpha * np.log1p(longest)) + 2, _MOST_TABLES))
        with np.errstate(invalid="ignore"):
            joining = np.exp(np.diff(stirling, axis=0, append=0))
        cells = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        words = counts.indices[order].astype(np.int32)
        return cls(cells, np.append(0, sizes.cumsum()), documents, words, stirling, joining)


class Franchise(NamedTuple):
    """Each token's topic, and the counts that follow. Some of the K topics may be empty.

    Attributes:
        labels: (N,), with -1 during a move for a token that has none.
        by_word: (W, K) tokens.
        by_document: (J, K) tokens.
        tables: (J, K) how many tables of a document serve a topic.
        sizes: (K,) tokens.
        served: (K + 1,) each topic's tables, and then all of them.
    """

    labels: np.ndarray
    by_word: np.ndarray
    by_document: np.ndarray
    tables: np.ndarray
    sizes: np.ndarray
    served: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus, labels: np.ndarray, shape: tuple[int, int]) -> "Franchise":
        """Seat each document's tokens of one topic at one table. `shape` is (J, W)."""
        count = int(labels.max()) + 1

        def tally(rows: np.ndarray, size: int) -> np.ndarray:
            flat = rows[corpus.cells].astype(np.int64) * count + labels
            return np.bincount(flat, minlength=size * count).reshape(size, count).astype(np.int32)

        by_document, by_word = tally(corpus.documents, shape[0]), tally(corpus.words, shape[1])
        return cls._with_totals(labels, by_word, by_document, (by_document > 0).astype(np.int32))

    def packed(self, spare: int) -> "Franchise":
        """Return a copy with the topics in use first, the largest first, and `spare` empty ones."""
        order = np.argsort(-self.sizes, kind="stable")
        kept = order[: np.count_nonzero(self.sizes)]
        counts = (self.by_word, self.by_document, self.tables)
        padded = (
            np.ascontiguousarray(np.pad(own[:, kept], ((0, 0), (0, spare)))) for own in counts
        )
        return self._with_totals(np.argsort(order)[self.labels], *padded)

    @classmethod
    def _with_totals(cls, labels: np.ndarray, *counts: np.ndarray) -> "Franchise":
        by_word, by_document, tables = counts
        served = np.append(tables.sum(0), tables.sum())
        return cls(labels.astype(np.int32), by_word, by_document, tables, by_word.sum(0), served)


def log_joint(corpus: Corpus, state: Franchise, priors: Priors) -> float:
    """Return log p(x, n, m), which sums over the orders of each cell's tokens."""
    alpha, gamma, smoothing = priors
    used, total = state.sizes > 0, len(state.by_word) * smoothing
    topics = np.log(gamma) + gammaln(state.served[:-1][used])
    topics += gammaln(total) - gammaln(state.sizes[used] + total)
    words = gammaln(state.by_word[state.by_word > 0] + smoothing) - gammaln(smoothing)
    documents = gammaln(alpha) - gammaln(state.by_document.sum(1) + alpha)
    tables = corpus.stirling[state.by_document, state.tables].sum() + state.served[-1] * np.log(
        alpha
    )
    pairs = corpus.cells.astype(np.int64) * len(used) + state.labels
    repeats = np.unique(pairs, return_counts=True)[1]
    orders = gammaln(np.diff(corpus.starts) + 1).sum() - gammaln(repeats + 1).sum()
    menu = gammaln(gamma) - gammaln(state.served[-1] + gamma)
    return float(menu + topics.sum() + words.sum() + documents.sum() + tables + orders)


def log_stirling(tokens: int, tables: int) -> np.ndarray:
    """Return the logs of the unsigned Stirling numbers of the first kind, from 0 up to both."""
    # s(n, m) / (n − 1)! is a running sum of the column before, each term over its own n.
    scaled = np.full((tokens + 1, tables + 1), -np.inf)
    scaled[0, 0], scaled[1:, 1], n = 0, 0, np.arange(1, tokens + 1)
    for m in range(2, tables + 1):
        scaled[2:, m] = np.logaddexp.accumulate(scaled[1:-1, m - 1] - np.log(n[:-1]))
    scaled[1:] += gammaln(n)[:, None]
    return scaled

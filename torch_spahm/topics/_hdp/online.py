"""Stochastic variational inference with splits, merges and deletions, in bounded memory.

The state is `weights`, (K, W): each topic's expected word counts in the whole corpus. A move is
judged by document completion on a window of many minibatches, and a split only on documents that
did not shape it.
"""

import numpy as np
from scipy.sparse import csr_array

from torch_spahm.topics._documents import completion, expect, hold_out, mixed

_SPLIT_ITERATIONS = 8
_LEAST_TOKENS = 1.0  # of a topic in a document that takes part in its moves
_LEAST_SHARE = 0.02  # of a word's tokens there
_LEAST_DOCUMENTS = 10
_STANDARD_ERRORS = 2.0
_SMALL = 0.5  # of the mean topic


def local_step(
    counts: csr_array, weights: np.ndarray, alpha: float, smoothing: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return `expect`'s counts under the HDP, whose topics are as common as they have been."""
    return expect(counts, *parameters(weights, alpha, smoothing))


def parameters(
    weights: np.ndarray, alpha: float, smoothing: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the topics' probabilities, (K, W), and a document's prior over them, (K,)."""
    smoothed, sizes = weights + smoothing, weights.sum(1) + 1
    return smoothed / smoothed.sum(1, keepdims=True), alpha * sizes / sizes.sum()


class Window:
    """Recent documents, (J, W), under the present topics."""

    def __init__(
        self,
        counts: csr_array,
        weights: np.ndarray,
        alpha: float,
        smoothing: float,
        random: np.random.Generator,
    ) -> None:
        self.counts, self.weights, self.smoothing, self.random = counts, weights, smoothing, random
        self.topics, self.prior = parameters(weights, alpha, smoothing)
        self.shares = expect(counts, self.topics, self.prior)[0] + self.prior
        scales = 1 / mixed(counts, self.shares, self.topics)
        self.scales = csr_array((scales, counts.indices, counts.indptr), counts.shape)

    def moved(self) -> np.ndarray:
        """Return the weights after a deletion, merges with no clear loss, and splits that gain."""
        roots = np.sqrt(self.topics)
        likest = (roots @ roots.T - 2 * np.eye(len(roots))).argmax(1)
        left, rows = set(range(len(roots))) - {self._needless()}, []
        for k in np.argsort(self.weights.sum(1)):
            if k not in left:
                continue
            left.remove(k)
            pair = [k, likest[k]]
            if likest[k] in left and self._are_one(pair):
                left.remove(likest[k])
                rows.append(self.weights[pair].sum(0, keepdims=True))
            else:
                rows.append(self._split(k))
        return np.vstack(rows)

    def _needless(self) -> int | None:
        """Find a small topic that predicts no better than the rest, as a blend of two does."""
        sizes = self.weights.sum(1)
        if not len(small := np.argsort(sizes)[: (sizes < _SMALL * sizes.mean()).sum()]):
            return None
        seen, held = self._halved(self.counts)
        used = expect(seen, self.topics, self.prior)[0] >= _LEAST_TOKENS
        full = completion(seen, held, self.topics, self.prior)
        for k in small:
            if len(rows := np.flatnonzero(used[:, k])) >= _LEAST_DOCUMENTS:
                rest = np.delete(self.topics, k, 0), np.delete(self.prior, k)
                if completion(seen[rows], held[rows], *rest).sum() >= full[rows].sum():
                    return int(k)
        return None

    def _are_one(self, pair: list[int]) -> bool:
        """A split must predict other words, but to stay apart it is enough to predict repeats."""
        tokens = self._tokens(pair)
        if tokens.shape[0] < _LEAST_DOCUMENTS:
            return False  # the stream has moved on, and says nothing about these
        return not _is_clear(self._gains(self._halved(tokens), self.weights[pair]))

    def _halved(self, tokens: csr_array) -> tuple[csr_array, csr_array]:
        seen, whole = tokens.copy(), np.ceil(tokens.data).astype(np.int64)
        seen.data *= self.random.binomial(whole, 0.5) / whole
        return seen, tokens - seen

    def _split(self, k: int) -> np.ndarray:
        tokens, whole = self._tokens([k]), self.weights[[k]]
        if tokens.shape[0] < 2 * _LEAST_DOCUMENTS:
            return whole
        order = self.random.permutation(tokens.shape[0])
        shaping, judging = tokens[order[::2]], tokens[order[1::2]]
        sums = self.random.dirichlet([1, 1], shaping.shape[0]).T @ shaping
        for _ in range(_SPLIT_ITERATIONS):
            topics = parameters(_divided(whole, sums), 1, self.smoothing)[0]
            sums = expect(shaping, topics, np.full(2, 0.1))[1]
        halves = _divided(whole, sums)
        return halves if _is_clear(self._gains(hold_out(judging, 0.5), halves)) else whole

    def _tokens(self, group: list[int]) -> csr_array:
        """Return these topics' expected tokens in the documents that use them."""
        rows = np.flatnonzero(self.shares[:, group].sum(1) >= _LEAST_TOKENS)
        tokens = self.counts[rows]
        parts = mixed(tokens, self.shares[rows][:, group], self.topics[group])
        parts *= self.scales[rows].data
        tokens.data *= parts * (parts > _LEAST_SHARE)
        tokens.eliminate_zeros()
        return tokens

    def _gains(self, parts: tuple[csr_array, csr_array], pair: np.ndarray) -> np.ndarray:
        """Return how much better two topics, (2, W), complete each document than their sum."""
        seen, held = parts
        two, prior = parameters(pair, 1, self.smoothing / 2)
        one = parameters(pair.sum(0, keepdims=True), 1, self.smoothing)
        return completion(seen, held, two, prior) - completion(seen, held, *one)


def _is_clear(gains: np.ndarray) -> bool:
    return len(gains) > 1 and bool(gains.sum() > _STANDARD_ERRORS * gains.std() * len(gains) ** 0.5)


def _divided(whole: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Share out each word of a topic, (1, W), as the `sums`, (2, W), suggest."""
    shares = sums + 2 * sums.sum(1, keepdims=True) / max(sums.sum(), 1e-9) + 1e-9
    return whole * shares / shares.sum(0)
